//! Which prover does what next. It is a function of its arguments alone.
//!
//! Each prover keeps a reserve for WinningPoSt keys, and the other kinds share the rest. A key takes
//! as much of the free room as it can use, so one that comes later may be a guest: it streams most of
//! its points, and proves beside the resident key. Only if even that does not fit is a key evicted.
//! The room is what the prover's memory allows at that moment, beside other programs.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use crate::{
    backend::Memory,
    filecoin::Kind,
    keys::KeyId,
    worker::{Residency, Step},
};

/// How many of a prover's last tasks decide which key it is best spent on.
pub const RECENT_TASKS: usize = 32;
/// A guest that has this many of them is loaded again, with all the room.
const MAJORITY: usize = 28;

/// A key on a prover.
#[derive(Clone)]
pub struct Held {
    pub key: KeyId,
    /// While it loads, all the room that it was given.
    pub bytes: u64,
    /// `None` while it loads.
    pub residency: Option<Residency>,
    pub running: Vec<Step>,
    /// Whether the key takes no more tasks, and is to be evicted once it has none.
    pub leaving: bool,
}

/// What placement knows of a prover.
#[derive(Clone, Default)]
pub struct ProverView {
    pub in_service: bool,
    pub memory: Memory,
    /// The least recently used first.
    pub keys: Vec<Held>,
    /// The keys of its last tasks since it loaded one, WinningPoSts apart.
    pub recent: Vec<KeyId>,
    /// Whether it is working for a task that must run alone.
    pub is_exclusive: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Prove(Step),
    /// Load the key on this prover.
    Load(usize),
    /// Load the key on this prover, unless that would evict another.
    Preload(usize),
}

/// A task that waits.
#[derive(Clone)]
pub struct Want<'a> {
    pub goal: Goal,
    pub key: KeyId,
    /// The least memory that the key proves in, and the most that it can use.
    pub least: u64,
    pub most: u64,
    /// The provers that may take it only if no other can.
    pub avoid: &'a [usize],
    /// A worker was lost under the task. Run alone, the task shows whether it was the cause.
    pub alone: bool,
    /// Whether the key's file can be read. If not, only the provers that hold the key can serve.
    pub may_load: bool,
    /// Whether another program's PoSt has the GPUs, so that no prover can serve.
    pub is_kept_out: bool,
    /// How many jobs rank before its own.
    pub behind: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Move {
    /// The prover has the task's key, and a lane that is free for it.
    Run {
        task: usize,
        prover: usize,
    },
    Load {
        task: usize,
        prover: usize,
        room: u64,
    },
    /// `keys` are indices into the prover's list of keys.
    Evict {
        prover: usize,
        keys: Vec<usize>,
    },
    /// A task that is only to load a key has no room for it.
    Skip {
        task: usize,
    },
}

pub fn is_winning(key: KeyId) -> bool {
    key.circuit.kind == Kind::WinningPost
}

/// The memory that a prover keeps for WinningPoSt. The least reserve holds a 64 GiB WinningPoSt's key whole, with its working memory.
fn reserve(capacity: u64) -> u64 {
    (capacity / 50).max(320 << 20).min(capacity / 8)
}

/// The most that a key of this kind can have of a prover.
pub fn share(capacity: u64, kind: Kind) -> u64 {
    if kind == Kind::WinningPost { capacity } else { capacity - reserve(capacity) }
}

/// What a key that proves in `least` bytes would get now, with no other key of its size on the prover.
pub fn room_alone(memory: Memory, kind: Kind, least: u64) -> u64 {
    ProverView { memory, ..ProverView::default() }.room_for(kind, least, &[])
}

impl Held {
    fn has_lane_for(&self, goal: Goal) -> bool {
        match (self.residency, goal) {
            (None, _) => false,
            (Some(Residency { has_side_lane: true, .. }), Goal::Prove(step)) => {
                !self.running.contains(&step)
            }
            (Some(_), Goal::Prove(_)) => self.running.is_empty(),
            (Some(_), Goal::Load(_) | Goal::Preload(_)) => true,
        }
    }
}

impl ProverView {
    fn holding(&self, key: KeyId) -> Option<&Held> {
        self.keys.iter().find(|held| held.key == key && !held.leaving)
    }

    /// The keys other than WinningPoSts', with their places.
    fn large_keys(&self) -> impl Iterator<Item = (usize, &Held)> {
        self.keys.iter().enumerate().filter(|(_, held)| !is_winning(held.key))
    }

    fn calls(&self) -> usize {
        let calls = |held: &Held| held.running.len() + usize::from(held.residency.is_none());
        self.large_keys().map(|(_, held)| calls(held)).sum()
    }

    /// The memory that a task's key would get, without the keys that are leaving and those `evicted`.
    fn room(&self, want: &Want, evicted: &[usize]) -> u64 {
        self.room_for(want.key.circuit.kind, want.least, evicted).min(want.most.max(want.least))
    }

    fn room_for(&self, kind: Kind, least: u64, evicted: &[usize]) -> u64 {
        let bytes = |winning: bool| {
            let staying = self.keys.iter().enumerate().filter(|(place, held)| {
                is_winning(held.key) == winning && !held.leaving && !evicted.contains(place)
            });
            staying.map(|(_, held)| held.bytes).sum::<u64>()
        };
        let (available, reserve) = (self.memory.available(), reserve(self.memory.available()));
        if kind == Kind::WinningPost {
            return available.saturating_sub(bytes(false) + bytes(true)).min(reserve.max(least));
        }
        let for_winning = bytes(true).max(reserve);
        self.memory.allowance(least + for_winning).saturating_sub(bytes(false) + for_winning)
    }

    /// Whether a load must wait for memory that is about to come free.
    fn is_clearing_for(&self, want: &Want) -> bool {
        let leaving = || self.keys.iter().filter(|held| held.leaving);
        let taken: u64 = self.keys.iter().map(|held| held.bytes).sum();
        match is_winning(want.key) {
            true => {
                leaving().any(|held| held.key == want.key)
                    || taken + self.room(want, &[]) > self.memory.available()
            }
            false => leaving().next().is_some(),
        }
    }

    /// Whether a key streams although it has most of the prover's tasks, and could be given more room.
    /// A reload is worth its time only if the key would get at least a seventh more.
    fn has_outgrown(&self, held: &Held) -> bool {
        let large: Vec<usize> = self.large_keys().map(|(place, _)| place).collect();
        let share = self.room_for(held.key.circuit.kind, 0, &large);
        held.residency
            .is_some_and(|residency| residency.streams && residency.bytes < share - share / 8)
            && self.recent.iter().filter(|&&key| key == held.key).count() >= MAJORITY
    }
}

/// One pass over the waiting tasks.
struct Round<'a> {
    views: &'a [ProverView],
    jobs: &'a [KeyId],
    /// For each prover, the key of an earlier task that waits for it to clear or to fall idle.
    reserved_for: Vec<Option<KeyId>>,
}

impl Round<'_> {
    fn holders(&self, key: KeyId) -> usize {
        self.views.iter().filter(|view| view.in_service && view.holding(key).is_some()).count()
    }

    fn demand(&self, key: KeyId) -> usize {
        self.jobs.iter().filter(|&&other| other == key).count()
    }

    /// Whether more provers hold a key than jobs want it.
    fn is_spare(&self, key: KeyId) -> bool {
        self.holders(key) > self.demand(key)
    }

    fn may_evict(&self, victim: KeyId, want: &Want) -> bool {
        self.is_spare(victim) || !self.jobs[..want.behind].contains(&victim)
    }

    fn eligible(&self, want: &Want) -> Vec<usize> {
        let capable = (0..self.views.len()).filter(|&prover| {
            let view = &self.views[prover];
            let is_meant = match want.goal {
                Goal::Prove(_) => true,
                Goal::Load(only) | Goal::Preload(only) => prover == only,
            };
            is_meant
                && view.in_service
                && !want.is_kept_out
                && (view.holding(want.key).is_some()
                    || (want.may_load
                        && share(view.memory.available(), want.key.circuit.kind) >= want.least))
        });
        let (avoided, preferred): (Vec<_>, Vec<_>) =
            capable.partition(|at| want.avoid.contains(at));
        if preferred.is_empty() { avoided } else { preferred }
    }

    /// Whether a task may start a call on a prover. Nothing keeps a WinningPoSt out.
    fn is_open(&self, prover: usize, want: &Want) -> bool {
        let view = &self.views[prover];
        is_winning(want.key)
            || (!view.is_exclusive
                && self.reserved_for[prover].is_none()
                && (!want.alone || view.calls() == 0))
    }

    /// The fewest keys that `allowed` lets go, and whose going makes room: those that fewest jobs
    /// want, and of those the least recently used. A key of another kind evicts WinningPoSts' keys
    /// last, and leaves the one that was used last.
    fn victims(
        &self,
        view: &ProverView,
        want: &Want,
        allowed: impl Fn(KeyId) -> bool,
    ) -> Option<Vec<usize>> {
        let mut places: Vec<usize> = (0..view.keys.len()).collect();
        let last_winning = view.keys.iter().rposition(|held| is_winning(held.key) && !held.leaving);
        places.retain(|&place| {
            let Held { key, leaving, .. } = view.keys[place];
            !leaving && allowed(key) && (is_winning(want.key) || Some(place) != last_winning)
        });
        places.sort_by_key(|&at| {
            (is_winning(view.keys[at].key) != is_winning(want.key), self.demand(view.keys[at].key))
        });
        let enough = |count: &usize| view.room(want, &places[..*count]) >= want.least;
        (0..=places.len()).find(enough).map(|count| places[..count].to_vec())
    }

    /// The keys that must go if this prover is to load the task's, or `None` if it is not to.
    fn evictions_to_load(&self, prover: usize, want: &Want, is_first: bool) -> Option<Vec<usize>> {
        let view = &self.views[prover];
        match want.goal {
            Goal::Preload(_) => self.victims(view, want, |_| false),
            _ if is_first => self.victims(view, want, |key| self.may_evict(key, want)),
            _ if is_winning(want.key) || want.alone => None,
            // One job spreads only to provers that have nothing to lose by it.
            _ if self.demand(want.key) <= self.holders(want.key) => {
                self.victims(view, want, |_| false).filter(|_| view.large_keys().next().is_none())
            }
            _ => self.victims(view, want, |key| self.is_spare(key)),
        }
    }

    /// `earlier` counts the tasks before it that wait for the same key.
    fn next_for(&mut self, task: usize, want: &Want, earlier: usize) -> Option<Move> {
        let (views, eligible) = (self.views, self.eligible(want));
        let held = |prover: usize| Some((prover, views[prover].holding(want.key)?));
        let holders: Vec<_> = eligible.iter().copied().filter_map(held).collect();

        let free = holders
            .iter()
            .filter(|(at, held)| held.has_lane_for(want.goal) && self.is_open(*at, want));
        if let Some(&(prover, held)) =
            free.min_by_key(|(at, held)| (views[*at].calls(), Reverse(held.bytes)))
        {
            let large = || views[prover].large_keys();
            let grows = matches!(want.goal, Goal::Prove(_))
                && want.may_load
                && views[prover].has_outgrown(held)
                && large()
                    .all(|(_, other)| other.key == want.key || self.may_evict(other.key, want));
            return Some(match grows {
                true => Move::Evict { prover, keys: large().map(|(place, _)| place).collect() },
                false => Move::Run { task, prover },
            });
        }
        if let (true, Some(&(prover, _))) = (want.alone, holders.first()) {
            self.reserved_for[prover].get_or_insert(want.key);
        }

        // Each load that is under way will take one of the tasks.
        let reserved =
            eligible.iter().filter(|&&prover| self.reserved_for[prover] == Some(want.key));
        let coming =
            reserved.count() + holders.iter().filter(|(_, at)| at.residency.is_none()).count();
        if earlier < coming || !want.may_load {
            return None;
        }
        let is_first = holders.is_empty() && coming == 0;
        let offers = eligible.iter().copied().filter(|&prover| {
            held(prover).is_none() && (is_winning(want.key) || self.reserved_for[prover].is_none())
        });
        let offers =
            offers.filter_map(|at| Some((at, self.evictions_to_load(at, want, is_first)?)));
        let best = offers.min_by_key(|(prover, victims)| {
            let view = &views[*prover];
            let wanted: usize = victims.iter().map(|&at| self.demand(view.keys[at].key)).sum();
            (wanted, victims.len(), Reverse(view.room(want, victims)), view.calls())
        });
        match (best, want.goal) {
            (Some((prover, keys)), _) if !keys.is_empty() => Some(Move::Evict { prover, keys }),
            (Some((prover, _)), _) => {
                if self.is_open(prover, want) && !views[prover].is_clearing_for(want) {
                    return Some(Move::Load { task, prover, room: views[prover].room(want, &[]) });
                }
                if !is_winning(want.key) {
                    self.reserved_for[prover] = Some(want.key);
                }
                None
            }
            (None, Goal::Prove(_)) => None,
            // A key that is loading may leave room when it is done.
            (None, Goal::Load(prover) | Goal::Preload(prover)) => {
                let view = &views[prover];
                let is_settled = view.in_service
                    && self.reserved_for[prover].is_none()
                    && view.keys.iter().all(|held| held.residency.is_some());
                (holders.is_empty() && is_settled).then_some(Move::Skip { task })
            }
        }
    }
}

/// The next move, if any can be made now. `waiting` is in order of rank, as is `jobs`, which has the
/// key of each job that has tasks or is making them.
pub fn place(views: &[ProverView], waiting: &[Want], jobs: &[KeyId]) -> Option<Move> {
    let mut round = Round { views, jobs, reserved_for: vec![None; views.len()] };
    waiting.iter().enumerate().find_map(|(task, want)| {
        let earlier = waiting[..task].iter().filter(|other| other.key == want.key).count();
        round.next_for(task, want, earlier)
    })
}
