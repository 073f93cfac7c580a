//! The order in which jobs get memory and provers.

use std::{
    cmp::Reverse,
    sync::atomic::{AtomicU64, Ordering},
};

use jiff::Timestamp;

use crate::filecoin::Priority;

/// The least rank goes first: the highest priority, then the earliest deadline, then the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<Priority>,
    deadline: Timestamp,
    arrival: u64,
    part: usize,
}

impl Rank {
    pub fn new(priority: Priority, deadline: Option<Timestamp>) -> Self {
        static ARRIVALS: AtomicU64 = AtomicU64::new(0);
        let arrival = ARRIVALS.fetch_add(1, Ordering::Relaxed);
        Self {
            priority: Reverse(priority),
            deadline: deadline.unwrap_or(Timestamp::MAX),
            arrival,
            part: 0,
        }
    }

    /// Ahead of every job.
    pub fn first() -> Self {
        Self::new(Priority::Critical, Some(Timestamp::MIN))
    }

    /// For one of several things that a job holds at once.
    pub fn of_part(self, part: usize) -> Self {
        Self { part, ..self }
    }

    pub fn priority(self) -> Priority {
        self.priority.0
    }
}
