//! A semaphore that counts bytes and holders, and serves its waiters in order of rank.

use parking_lot::Mutex;
use tokio::{sync::oneshot, task::block_in_place};

use super::heap;
use crate::{
    failure::Failure,
    queue::{Class, Rank},
};

/// A permit of at least this many bytes trims the heap when dropped, so that the freed memory is back
/// with the system before another holder takes it.
const TRIMMED_BYTES: u64 = 16 << 20;

/// A request for a permit.
struct Ticket {
    number: u64,
    rank: Rank,
    bytes: u64,
    is_job: bool,
}

#[derive(Default)]
struct Occupancy {
    waiting: Vec<(Ticket, oneshot::Sender<()>)>,
    held: Vec<Ticket>,
    tickets: u64,
}

impl Occupancy {
    /// The bytes held by jobs of `class` or a less urgent one.
    fn used(&self, class: Class) -> u64 {
        self.held.iter().filter(|held| held.rank.class() <= class).map(|held| held.bytes).sum()
    }
}

pub struct Gate {
    budget: u64,
    /// The most jobs that hold permits at once: more would take memory and finish no sooner. A job counts
    /// only the holders of its own class, that are at least as urgent. It overtakes the less urgent, and
    /// those of another class may be waiting for their key.
    most_running: usize,
    state: Mutex<Occupancy>,
}

pub struct Permit<'a> {
    gate: &'a Gate,
    ticket: u64,
    trims: bool,
}

/// A limit on how many jobs do something at once. It orders and counts them as a [`Gate`] does.
pub struct Places(Gate);

impl Places {
    pub fn new(most_running: usize) -> Self {
        Self(Gate::new(0, most_running))
    }

    pub async fn take(&self, rank: &Rank) -> Permit<'_> {
        self.0.wait(rank.clone(), 0, true).await
    }

    /// Orders the waiters again, after a job has been promoted.
    pub fn reconsider(&self) {
        self.0.reconsider();
    }
}

impl Gate {
    pub fn new(budget: u64, most_running: usize) -> Self {
        Self { budget, most_running, state: Mutex::default() }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn used(&self) -> u64 {
        self.state.lock().used(Class::Winning)
    }

    /// Fails if `bytes` exceeds the whole budget, and so could never be admitted.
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

    /// Waits for memory for a brief piece of work, which does not count against the limit on running jobs.
    pub async fn borrow(&self, rank: Rank, bytes: u64) -> Result<Permit<'_>, Failure> {
        self.check(bytes)?;
        Ok(self.wait(rank, bytes, false).await)
    }

    /// Waits for all of a job's memory at once, so that no job waits while it holds a part.
    pub async fn admit(&self, rank: &Rank, bytes: u64) -> Result<Permit<'_>, Failure> {
        self.check(bytes)?;
        Ok(self.wait(rank.clone(), bytes, true).await)
    }

    async fn wait(&self, rank: Rank, bytes: u64, is_job: bool) -> Permit<'_> {
        let (grant, granted) = oneshot::channel();
        let ticket = self.change(|state| {
            state.tickets += 1;
            state.waiting.push((Ticket { number: state.tickets, rank, bytes, is_job }, grant));
            state.tickets
        });
        // If this future is dropped, dropping the permit removes the ticket from the waiters.
        let mut permit = Permit { gate: self, ticket, trims: false };
        granted.await.expect("a ticket leaves only with its permit");
        permit.trims = bytes >= TRIMMED_BYTES;
        permit
    }

    /// Orders the waiters again, after a job has been promoted.
    pub fn reconsider(&self) {
        self.change(|_| ());
    }

    /// The most bytes that a job of `class` would be granted. `used` gives the bytes held, as
    /// [`Occupancy::used`] does.
    pub fn room(&self, class: Class, used: impl Fn(Class) -> u64) -> u64 {
        let left = |wider: Class| match used(wider) {
            0 => self.budget,
            used => wider.share_of_job_memory(self.budget).saturating_sub(used),
        };
        Class::ALL.into_iter().filter(|&wider| wider >= class).map(left).fold(self.budget, u64::min)
    }

    /// Changes the state, then grants in order of rank. A ticket that waits for memory holds up all
    /// behind it that could take that memory, so that small tickets cannot starve a large one. A lone ticket may
    /// exceed its class's share.
    fn change<T>(&self, change: impl FnOnce(&mut Occupancy) -> T) -> T {
        let state = &mut *self.state.lock();
        let value = change(state);
        state.waiting.sort_by_cached_key(|(ticket, _)| ticket.rank.order());
        let (mut index, mut held_up) = (0, None);
        while let Some((Ticket { rank, bytes, is_job, .. }, _)) = state.waiting.get(index) {
            let peers = state.held.iter().filter(|held| {
                held.is_job
                    && held.rank.class() == rank.class()
                    && held.rank.urgency() >= rank.urgency()
            });
            if Some(rank.class()) <= held_up || (*is_job && peers.count() >= self.most_running) {
                index += 1;
                continue;
            }
            let overflows = |&class: &Class| {
                let used = state.used(class);
                class >= rank.class()
                    && used > 0
                    && used + bytes > class.share_of_job_memory(self.budget)
            };
            match Class::ALL.into_iter().rfind(overflows) {
                Some(class) => held_up = Some(class),
                None => {
                    let (ticket, grant) = state.waiting.remove(index);
                    state.held.push(ticket);
                    let _ = grant.send(());
                }
            }
        }
        value
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if self.trims {
            block_in_place(heap::trim);
        }
        self.gate.change(|state| {
            state.waiting.retain(|(ticket, _)| ticket.number != self.ticket);
            state.held.retain(|ticket| ticket.number != self.ticket);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::{Class::*, *};
    use crate::filecoin::Priority::{self, Critical, High, Low, Normal};

    fn ask(
        gate: &Gate,
        class: Class,
        priority: Priority,
        bytes: u64,
    ) -> impl Future<Output = Permit<'_>> {
        gate.wait(Rank::new(class, priority, None, 0), bytes, true)
    }

    #[test]
    fn memory_goes_to_the_highest_priority_and_returns_on_drop() {
        let gate = Gate::new(100, 8);
        let first = ask(&gate, Window, Normal, 70).now_or_never().unwrap();
        let (mut normal, mut critical) =
            (pin!(ask(&gate, Window, Normal, 60)), pin!(ask(&gate, Window, Critical, 60)));
        assert!((&mut normal).now_or_never().is_none() && (&mut critical).now_or_never().is_none());
        assert!(ask(&gate, Window, Low, 1).now_or_never().is_none());
        drop(first);
        assert!((&mut normal).now_or_never().is_none());
        let second = critical.now_or_never().unwrap();
        assert_eq!(gate.used(), 60);
        drop(second);
        drop(normal.now_or_never().unwrap());
        assert_eq!(gate.used(), 0);
    }

    #[test]
    fn only_peers_count_against_the_running_limit_and_a_waiter_may_leave() {
        let gate = Gate::new(100, 1);
        let running = ask(&gate, Sealing, Normal, 1).now_or_never();
        assert!(ask(&gate, Sealing, Normal, 1).now_or_never().is_none());
        assert!(ask(&gate, Sealing, Critical, 1).now_or_never().is_some());
        assert!(ask(&gate, Window, Low, 1).now_or_never().is_some());
        assert!(gate.borrow(Rank::first(Window), 1).now_or_never().is_some());
        drop(running);
        assert!(ask(&gate, Sealing, Normal, 1).now_or_never().is_some());
    }

    #[test]
    fn each_class_leaves_memory_for_those_after_it() {
        let gate = Gate::new(160, 8);
        assert_eq!([0, 50].map(|used| gate.room(Sealing, |_| used)), [160, 30]);
        assert_eq!([Window, Winning].map(|class| gate.room(class, |_| 50)), [100, 110]);
        assert!(ask(&gate, Sealing, Normal, 160).now_or_never().is_some());
        let _sealing = ask(&gate, Sealing, Normal, 50).now_or_never().unwrap();
        let mut more = pin!(ask(&gate, Sealing, Critical, 50));
        assert!((&mut more).now_or_never().is_none());
        let _window = ask(&gate, Window, High, 100).now_or_never().unwrap();
        assert!(ask(&gate, Window, High, 1).now_or_never().is_none());
        assert!(ask(&gate, Winning, Critical, 10).now_or_never().is_some());
    }

    #[test]
    fn what_can_never_fit_is_refused_at_once() {
        let gate = Gate::new(100, 1);
        let refusal = gate
            .borrow(Rank::first(Window), 101)
            .now_or_never()
            .unwrap()
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains("101 bytes") && refusal.contains("100 bytes"), "{refusal}");
    }
}
