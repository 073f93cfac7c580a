//! Admission: host memory is a permit, taken before it is allocated and returned on drop.

use std::collections::BTreeSet;

use tokio::sync::watch;

use super::rank::Rank;
use crate::store::Failure;

#[derive(Default)]
struct State {
    used: u64,
    waiting: BTreeSet<Rank>,
    running: BTreeSet<Rank>,
}

pub struct Gate {
    budget: u64,
    /// More jobs than this at once would hold memory and finish no sooner. Jobs of a lower priority
    /// do not count against one that overtakes them.
    most_running: usize,
    state: watch::Sender<State>,
}

pub struct Permit<'a> {
    gate: &'a Gate,
    rank: Rank,
    bytes: u64,
}

impl Gate {
    pub fn new(budget: u64, most_running: usize) -> Self {
        Self { budget, most_running, state: watch::Sender::default() }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn used(&self) -> u64 {
        self.state.borrow().used
    }

    /// Refuses what could never be admitted.
    pub fn check(&self, bytes: u64) -> Result<(), Failure> {
        match bytes <= self.budget {
            true => Ok(()),
            false => Err(Failure::TooLarge {
                what: "the job".into(),
                memory: "host memory for jobs".into(),
                needed: bytes,
                available: self.budget,
            }),
        }
    }

    /// Memory for a moment's work, ahead of every job.
    pub async fn borrow(&self, bytes: u64) -> Result<Permit<'_>, Failure> {
        self.acquire(Rank::first(), bytes, false).await
    }

    /// A job's memory, all at once, so that no job waits while it holds some.
    pub async fn admit(&self, rank: Rank, bytes: u64) -> Result<Permit<'_>, Failure> {
        self.acquire(rank, bytes, true).await
    }

    async fn acquire(&self, rank: Rank, bytes: u64, is_job: bool) -> Result<Permit<'_>, Failure> {
        self.check(bytes)?;
        // If this future is dropped, the empty permit takes it out of the line.
        let mut permit = Permit { gate: self, rank, bytes: 0 };
        self.state.send_modify(|state| _ = state.waiting.insert(rank));
        let mut changes = self.state.subscribe();
        let enter = |state: &mut State| {
            let peers = state.running.iter().filter(|other| other.priority() >= rank.priority());
            let has_room =
                state.used + bytes <= self.budget && (!is_job || peers.count() < self.most_running);
            let enters = has_room && state.waiting.first() == Some(&rank);
            if enters {
                state.waiting.remove(&rank);
                state.running.extend(is_job.then_some(rank));
                state.used += bytes;
            }
            enters
        };
        while !self.state.send_if_modified(enter) {
            changes.changed().await.expect("the gate outlives its waiters");
        }
        permit.bytes = bytes;
        Ok(permit)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.gate.state.send_modify(|state| {
            state.used -= self.bytes;
            state.waiting.remove(&self.rank);
            state.running.remove(&self.rank);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;
    use crate::filecoin::Priority::{self, Critical, Normal};

    fn rank(priority: Priority) -> Rank {
        Rank::new(priority, None)
    }

    #[test]
    fn memory_goes_to_the_highest_priority_and_returns_on_drop() {
        let gate = Gate::new(100, 8);
        let first = gate.admit(rank(Normal), 70).now_or_never().unwrap().unwrap();
        let (mut normal, mut critical) =
            (pin!(gate.admit(rank(Normal), 60)), pin!(gate.admit(rank(Critical), 60)));
        assert!((&mut normal).now_or_never().is_none() && (&mut critical).now_or_never().is_none());
        drop(first);
        assert!((&mut normal).now_or_never().is_none());
        let second = critical.now_or_never().unwrap().unwrap();
        assert_eq!(gate.used(), 60);
        drop(second);
        drop(normal.now_or_never().unwrap().unwrap());
        assert_eq!(gate.used(), 0);
    }

    #[test]
    fn only_peers_count_against_the_running_limit_and_a_waiter_may_leave() {
        let gate = Gate::new(100, 1);
        let running = gate.admit(rank(Normal), 1).now_or_never().unwrap();
        assert!(gate.admit(rank(Normal), 1).now_or_never().is_none());
        assert!(gate.admit(rank(Critical), 1).now_or_never().is_some());
        assert!(gate.borrow(1).now_or_never().is_some());
        drop(running);
        assert!(gate.admit(rank(Normal), 1).now_or_never().is_some());
    }

    #[test]
    fn what_can_never_fit_is_refused_at_once() {
        let gate = Gate::new(100, 1);
        let refusal =
            gate.admit(rank(Normal), 101).now_or_never().unwrap().err().unwrap().to_string();
        assert!(refusal.contains("101 bytes") && refusal.contains("100 bytes"), "{refusal}");
    }
}
