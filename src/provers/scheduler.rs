//! Matches waiting tasks to provers. After every change, it makes the loads, evictions and starts that
//! are possible.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tracing::{Span, info};
use uuid::Uuid;

use super::{
    calls::{CallKind, WorkerCall},
    laps,
    placement::{Goal, Move, Want, place, share},
    priority_lock::PriorityLock,
    slot::Slot,
    task::{Done, Purpose, Task},
};
use crate::{
    failure::Failure,
    filecoin::Circuit,
    groth16::Need,
    health::Dependency,
    keys::KeyId,
    queue::Rank,
    worker::{Answer, CallError, Outcome},
};

/// How many workers may be lost in a row under a task before its job goes back to the queue.
const MOST_FAULTS: u32 = 3;
/// How many sound provers a job may kill before it fails.
const MOST_KILLS: u32 = 3;
/// How many times a task may find no memory before its job goes back to the queue.
const MOST_SHORTAGES: u32 = 3;

/// A job that has tasks, or is making them.
pub struct ActiveJob {
    pub job: Uuid,
    pub rank: Rank,
    pub key: KeyId,
}

pub struct Scheduler {
    pub slots: Vec<Slot>,
    pub priority_lock: Arc<PriorityLock>,
    /// A job has an entry for each of its batches.
    pub active_jobs: Vec<ActiveJob>,
    pub needs: HashMap<Circuit, Need>,
    /// The circuits whose keys cannot be read now.
    pub unloadable: Vec<Circuit>,
    /// Whether a PoSt waits that no prover in service can take.
    pub post_waits: bool,
    /// How many sound provers each job has killed. A job that went back to the queue for lost workers has
    /// an entry too, which may be zero.
    kills: HashMap<Uuid, u32>,
    /// How many times a worker was lost while it had a task of each job.
    losses: HashMap<Uuid, u32>,
    /// The tasks that wait for a prover, each with the span of its wait.
    waiting: Vec<(Task, Span)>,
}

impl Scheduler {
    pub fn new(slots: Vec<Slot>, priority_lock: Arc<PriorityLock>) -> Self {
        let (active_jobs, needs, unloadable, post_waits, kills, losses, waiting) =
            Default::default();
        Self {
            slots,
            priority_lock,
            active_jobs,
            needs,
            unloadable,
            post_waits,
            kills,
            losses,
            waiting,
        }
    }

    /// Forgets how many workers were lost under a job.
    pub fn forget(&mut self, job: Uuid) {
        self.kills.remove(&job);
        self.losses.remove(&job);
    }

    /// Fails if no prover could ever hold the circuit. A prover that has yet to start counts as large enough.
    pub fn check(&self, circuit: Circuit, need: Need) -> Result<(), Failure> {
        let capacity = |slot: &Slot| slot.largest_capacity.unwrap_or(u64::MAX);
        let largest =
            self.slots.iter().max_by_key(|slot| capacity(slot)).expect("there is a prover");
        let (needed, available) = (need.least_bytes(), share(capacity(largest), circuit.kind));
        if needed <= available {
            return Ok(());
        }
        let (what, memory) = (format!("a {circuit}"), format!("memory on {}", largest.status.name));
        Err(Failure::TooLarge { what, memory, needed, available })
    }

    /// The key of a job's task that waits for a prover, or seems to wait for the disk.
    pub fn awaited_key(&self, job: Uuid) -> Option<KeyId> {
        let waiting = self.waiting.iter().map(|(task, _)| task);
        let mut tasks = waiting.chain(self.slots.iter().flat_map(Slot::silent_streams));
        Some(tasks.find(|task| task.work().is_some_and(|work| work.job == job))?.key)
    }

    /// Whether a prover in service has this key loaded, and no job's task waits.
    pub fn lacks_work_for(&self, key: KeyId) -> bool {
        self.slots.iter().any(|slot| slot.in_service() && slot.residency(key).is_some())
            && self.waiting.iter().all(|(task, _)| task.work().is_none())
    }

    /// How long a prover must be set aside for its new strikes, if at all.
    pub fn take_rest(&mut self, prover: usize) -> Option<Duration> {
        let mut others = (0..).zip(&self.slots).filter(|&(index, _)| index != prover);
        let capacity = self.slots[prover].status.capacity_bytes;
        // A prover in service can stand in for this one if it has at least half its memory.
        let has_stand_in =
            others.any(|(_, slot)| slot.in_service() && 2 * slot.status.capacity_bytes >= capacity);
        self.slots[prover].strikes.take_rest(has_stand_in)
    }

    /// Queues a task. If its job has cost workers before, the task runs alone and gets one try.
    pub fn put(&mut self, mut task: Task) {
        if task.faults == 0 && task.work().is_some_and(|work| self.kills.contains_key(&work.job)) {
            task.faults = MOST_FAULTS - 1;
        }
        let wait = task.work().map_or_else(Span::none, |work| work.wait_span());
        self.waiting.push((task, wait));
    }

    fn take(&mut self, id: u64) -> Option<Task> {
        let place = self.waiting.iter().position(|(task, _)| task.id == id)?;
        Some(self.waiting.remove(place).0)
    }

    /// Takes the task that an unfinished call was made for.
    fn task_of(&mut self, call: CallKind) -> Option<Task> {
        match call {
            CallKind::Load { task, .. } => self.take(task),
            CallKind::Prove { task, .. } => Some(*task),
            CallKind::Evict => None,
        }
    }

    fn next_move(&self) -> Option<Move> {
        let mut jobs: Vec<&ActiveJob> = self.active_jobs.iter().collect();
        jobs.sort_by_cached_key(|job| job.rank.order());
        jobs.dedup_by_key(|job| job.job);
        let wants = self.waiting.iter().map(|(task, _)| Want {
            goal: task.goal(),
            key: task.key,
            least: task.need.least_bytes(),
            most: task.need.most_bytes(),
            avoid: task.work().map_or(&[], |work| &work.avoid),
            alone: task.runs_alone(),
            may_load: task.work().is_none() || !self.unloadable.contains(&task.key.circuit),
            is_kept_out: self.priority_lock.keeps_out(task.key.circuit.kind).is_some(),
            behind: task
                .work()
                .map_or(0, |work| jobs.iter().take_while(|other| other.job != work.job).count()),
        });
        let views: Vec<_> = self.slots.iter().map(Slot::view).collect();
        place(
            &views,
            &wants.collect::<Vec<_>>(),
            &jobs.iter().map(|job| job.key).collect::<Vec<_>>(),
        )
    }

    /// Orders the waiting tasks, and makes every load, eviction and start that is possible now.
    pub fn dispatch(&mut self) {
        self.waiting.retain(|(task, _)| !task.is_abandoned());
        // A job that kills its worker would otherwise be first again after every restart. No other job
        // could then show that the prover is sound, which is what allows the deadly job to be failed.
        let is_in_doubt = self
            .slots
            .iter()
            .filter(|slot| slot.in_service())
            .all(|slot| slot.strikes.is_in_doubt());
        let losses = |job: Uuid| self.losses.get(&job).filter(|_| is_in_doubt).unwrap_or(&0);
        self.waiting.sort_by_cached_key(|(task, _)| task.order(|job| losses(job) / MOST_FAULTS));
        while let Some(next) = self.next_move() {
            match next {
                Move::Load { task, prover, room } => {
                    self.slots[prover].load(&self.waiting[task].0, room)
                }
                Move::Evict { prover, keys } => {
                    self.slots[prover].mark_for_eviction(|place, _, _| keys.contains(&place));
                    self.slots[prover].rewarm.notify_one();
                }
                Move::Run { task, prover } => self.start(task, Some(prover)),
                Move::Skip { task } => self.start(task, None),
            }
        }
        self.slots.iter_mut().for_each(Slot::evict_marked);
        self.look_ahead();
    }

    /// Has each running task prefetch the witnesses of a waiting task, even one that was queued after it
    /// started. The task that started first is likely to end first, and so gets the first waiting task.
    fn look_ahead(&mut self) {
        let mut expected: Vec<u64> = self.slots.iter().flat_map(Slot::expected_tasks).collect();
        let slots = self.slots.iter().enumerate();
        let mut openings: Vec<_> =
            slots.flat_map(|(prover, slot)| slot.openings().map(move |at| (prover, at))).collect();
        openings.sort_by_key(|(_, opening)| opening.start);
        for (prover, opening) in openings {
            let mut tasks = self.waiting.iter().map(|(task, _)| task);
            let next = tasks.find(|task| opening.may_precede(task) && !expected.contains(&task.id));
            if let Some(next) = next {
                expected.push(next.id);
                self.slots[prover].give_ahead(opening.call, next);
            }
        }
    }

    fn start(&mut self, place: usize, prover: Option<usize>) {
        let (task, _) = self.waiting.remove(place);
        if let Purpose::Load(_, reply) = task.purpose {
            return drop(reply.send(Ok(())));
        }
        self.slots[prover.expect("no job's task is skipped")].prove(task);
    }

    /// Handles a call's outcome, and returns the key that the call has loaded, if any. An error means
    /// that the worker is broken.
    pub fn answer(
        &mut self,
        prover: usize,
        number: u64,
        outcome: Outcome,
    ) -> Result<Option<KeyId>, String> {
        let outcome = match outcome {
            Ok(answered) => Ok(answered),
            Err(CallError::Fault(fault)) => Err(fault),
            Err(CallError::NoRoom(why)) => {
                return self.note_shortage(prover, number, &why).map(|()| None);
            }
            Err(CallError::Broken(why)) => return Err(why),
        };
        let residency = match outcome {
            Ok((Answer::Loaded(residency), _)) => Some(residency),
            _ => None,
        };
        let call = self.slots[prover].close(number, residency);
        let WorkerCall { kind, key, span, clock, .. } =
            call.ok_or("the worker answered no call")?;
        match (kind, outcome) {
            (CallKind::Load { task: id, .. }, Ok(_)) => {
                let caused = self.waiting.iter_mut().filter(|(task, _)| task.id == id);
                caused.for_each(|(task, _)| task.loading += clock.start.elapsed());
            }
            (CallKind::Load { task: id, .. }, Err(fault)) => {
                self.take(id).into_iter().for_each(|task| task.give_up(fault.clone()))
            }
            (CallKind::Prove { task, .. }, Ok((answer, laps))) => {
                if let Purpose::Prove(work, reply) = task.purpose {
                    span.in_scope(|| {
                        laps.iter()
                            .filter(|_| !work.is_canary)
                            .for_each(|lap| laps::record(work.job, prover, lap))
                    });
                    drop(span);
                    let (loading, proving) = (task.loading, clock.start.elapsed());
                    // This fails only if the job has ended.
                    let _ = reply.send(Ok(Done { answer, prover, loading, proving }));
                }
            }
            (CallKind::Prove { task, .. }, Err(fault)) => {
                // The prover has the damaged file open, and would not see one that replaces it.
                if fault.dependency == Dependency::Key {
                    self.slots[prover].mark_for_eviction(|_, held, _| held == key);
                }
                task.give_up(fault)
            }
            (CallKind::Evict, _) => {}
        }
        Ok(residency.map(|_| key))
    }

    /// Handles a call that found no memory: evicts its key and requeues its task, so that the key is
    /// loaded again to fit the memory that is left.
    fn note_shortage(&mut self, prover: usize, number: u64, why: &str) -> Result<(), String> {
        let slot = &mut self.slots[prover];
        let WorkerCall { kind, key, .. } =
            slot.close(number, None).ok_or("the worker answered no call")?;
        let fault = Dependency::Prover.fault(format_args!(
            "{} is short of memory for the {key} key: {why}",
            slot.status.name
        ));
        info!("{fault}");
        slot.mark_for_eviction(|_, held, _| held == key);
        match self.task_of(kind) {
            Some(task) if task.shortages + 1 >= MOST_SHORTAGES => task.give_up(fault),
            Some(task) => self.put(Task { shortages: task.shortages + 1, ..task }),
            None => {}
        }
        Ok(())
    }

    /// Takes a prover out of service, and requeues its tasks. With a `fault`, any of them may have been
    /// the cause. Returns the job of the likeliest.
    pub fn withdraw(&mut self, prover: usize, fault: Option<&str>) -> Option<Uuid> {
        let calls = self.slots[prover].disconnect().into_iter();
        let mut tasks: Vec<Task> = calls.filter_map(|call| self.task_of(call.kind)).collect();
        tasks.sort_by_key(|task| task.faults);
        let suspect = tasks.iter().rev().find_map(|task| Some(task.work()?.job));
        let Some(fault) = fault else {
            tasks.into_iter().for_each(|task| self.put(task));
            return suspect;
        };
        // A bad GPU loses its worker under any job, so only a loss on a sound prover counts against the job.
        let was_alone =
            |job: &Uuid| tasks.iter().all(|task| task.work().is_some_and(|work| work.job == *job));
        let killer = suspect
            .filter(was_alone)
            .filter(|&job| self.slots[prover].strikes.is_sound_but_for(job));
        let kills = killer
            .map_or(0, |job| *self.kills.entry(job).and_modify(|kills| *kills += 1).or_insert(1));
        let jobs: HashSet<Uuid> = tasks.iter().filter_map(|task| Some(task.work()?.job)).collect();
        jobs.into_iter().for_each(|job| *self.losses.entry(job).or_default() += 1);
        for mut task in tasks {
            task.faults += 1;
            match task.purpose {
                Purpose::Prove(_, reply) if kills >= MOST_KILLS => {
                    let why =
                        format!("it has killed {kills} sound provers; the last time, {fault}");
                    drop(reply.send(Err(Failure::Deadly(why).into())));
                }
                Purpose::Prove(ref mut work, _) if task.faults < MOST_FAULTS => {
                    work.avoid.push(prover);
                    self.put(task);
                }
                _ => {
                    task.work().inspect(|work| _ = self.kills.entry(work.job).or_default());
                    task.give_up(
                        Dependency::Prover.fault(format_args!("a worker was lost: {fault}")),
                    );
                }
            }
        }
        suspect
    }

    /// Skips the requested key loads that wait for a prover which has gone out of service.
    pub fn skip_loads(&mut self, prover: usize) {
        while let Some(at) =
            self.waiting.iter().position(|(task, _)| task.goal() == Goal::Load(prover))
        {
            self.start(at, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use blstrs::{G1Projective, Scalar};
    use group::Group;
    use tokio::sync::oneshot;

    use super::*;
    use crate::{
        backend::Memory,
        filecoin::{Kind, Priority, SectorSize},
        provers::{SharedWitness, Work},
        queue::Class,
        r1cs::reference::pack,
        worker::{Call, Caller, Residency, State, Step},
    };

    const KEY: KeyId = KeyId {
        circuit: Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 },
        derived: false,
    };
    const NEED: Need =
        Need { size: 1 << 12, witness_bytes: 99, stored_bytes: 99, batch: 1, matrix_bytes: 0 };

    /// Queues a task, and returns its witness's id and what keeps it from being abandoned.
    fn push(scheduler: &mut Scheduler, arrival: i64) -> (u64, impl Sized + use<>) {
        push_for(scheduler, Uuid::new_v4(), arrival)
    }

    fn push_for(scheduler: &mut Scheduler, job: Uuid, arrival: i64) -> (u64, impl Sized + use<>) {
        let witness = SharedWitness::from(pack(&[Scalar::from(2)]));
        let (id, (reply, result)) = (witness.sent.id, oneshot::channel());
        let work = Work {
            job,
            is_canary: false,
            rank: Rank::new(Class::Window, Priority::High, None, arrival),
            span: Span::none(),
            step: Step::Quotient,
            partitions: 0..1,
            witnesses: vec![Arc::new(witness)],
            avoid: Vec::new(),
        };
        scheduler.put(Task::new(KEY, NEED, false, Purpose::Prove(work, reply)));
        scheduler.dispatch();
        (id, result)
    }

    #[test]
    fn a_job_that_has_cost_three_workers_lets_others_go_first_until_a_proof_is_verified() {
        let slot = Slot::new(0, Duration::from_secs(60), true);
        let scheduler = &mut Scheduler::new(vec![slot], Arc::default());
        // The witness that a new worker is first asked to prove.
        let restart = |scheduler: &mut Scheduler| {
            let (caller, calls) = Caller::recorded();
            let state = State { memory: Memory::private(1 << 30), ..State::default() };
            scheduler.slots[0].connect(0, caller, state);
            scheduler.dispatch();
            let residency = Residency { bytes: 1, streams: false, has_side_lane: false };
            scheduler.answer(0, calls()[0].0, Ok((Answer::Loaded(residency), Vec::new()))).unwrap();
            scheduler.dispatch();
            calls().into_iter().find_map(|(_, call)| match call {
                Call::Prove { witnesses, .. } => Some(witnesses[0].id),
                _ => None,
            })
        };
        let [deadly, other] = [0, 1].map(|arrival| push(scheduler, arrival));
        let job = scheduler.waiting[0].0.work().unwrap().job;
        for _ in 0..MOST_FAULTS {
            assert_eq!(restart(scheduler), Some(deadly.0));
            scheduler.withdraw(0, Some("it has crashed"));
            scheduler.slots[0].strikes.add(Some(job));
        }
        let deadly = push_for(scheduler, job, 0);
        assert_eq!(restart(scheduler), Some(other.0));

        scheduler.withdraw(0, None);
        scheduler.slots[0].strikes.credit();
        assert_eq!(restart(scheduler), Some(deadly.0));
    }

    #[test]
    fn a_task_that_comes_while_others_run_is_sent_ahead_to_the_first_of_them_alone() {
        let slots = [0, 1].map(|index| Slot::new(index, Duration::from_secs(60), true));
        let scheduler = &mut Scheduler::new(slots.into(), Arc::default());
        let workers = [0, 1].map(|prover| {
            let (caller, calls) = Caller::recorded();
            let state = State { memory: Memory::private(1 << 30), ..State::default() };
            scheduler.slots[prover].connect(0, caller, state);
            calls
        });
        let heard = |prover: usize| -> Vec<_> {
            let told = |(number, call): (u64, Call)| match call {
                Call::Prove { witnesses, .. } => Some((number, "prove", witnesses[0].id)),
                Call::Ahead(witnesses) => Some((number, "ahead", witnesses[0].id)),
                Call::Load { .. } | Call::Evict(_) => None,
            };
            workers[prover]().into_iter().filter_map(told).collect()
        };

        let running = [0, 1].map(|arrival| push(scheduler, arrival));
        let residency = Residency { bytes: 1, streams: false, has_side_lane: false };
        for prover in [0, 1] {
            scheduler.answer(prover, 1, Ok((Answer::Loaded(residency), Vec::new()))).unwrap();
        }
        scheduler.dispatch();
        assert_eq!([0, 1].map(heard), [0, 1].map(|at| vec![(2, "prove", running[at].0)]));
        let third = push(scheduler, 2);
        assert_eq!([0, 1].map(heard), [vec![(2, "ahead", third.0)], vec![]]);
        let later = [3, 4].map(|arrival| push(scheduler, arrival));
        assert_eq!([0, 1].map(heard), [vec![], vec![(2, "ahead", later[0].0)]]);
        let answer = Answer::Quotient(G1Projective::identity());
        scheduler.answer(0, 2, Ok((answer, Vec::new()))).unwrap();
        scheduler.dispatch();
        let next = vec![(3, "prove", third.0), (3, "ahead", later[1].0)];
        assert_eq!([0, 1].map(heard), [next, vec![]]);
    }
}
