//! The order in which jobs get memory and provers.

use std::{
    cmp::Reverse,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use jiff::Timestamp;

use crate::filecoin::{Kind, Priority};

/// How many later jobs may succeed before the oldest one.
const MOST_OVERTAKEN: u32 = 16;

/// Which part of the memory a job may use. Each class leaves some for those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Sealing,
    Window,
    Winning,
}

impl From<Kind> for Class {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Porep | Kind::Snap => Self::Sealing,
            Kind::WindowPost => Self::Window,
            Kind::WinningPost => Self::Winning,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Asked(Priority),
    Overdue,
    /// A critical WinningPoSt has seconds, and costs the others little.
    Winning,
}

impl Level {
    /// The same order, as workers know it.
    pub fn urgency(self) -> u8 {
        match self {
            Self::Asked(priority) => priority as u8,
            Self::Overdue => Priority::Critical as u8 + 1,
            Self::Winning => Priority::Critical as u8 + 2,
        }
    }
}

struct Standing {
    class: Class,
    priority: Priority,
    deadline: Timestamp,
    arrival: u64,
    overtaken: AtomicU32,
}

/// Its clones rise with it.
#[derive(Clone)]
pub struct Rank(Arc<Standing>);

impl Rank {
    pub fn new(class: Class, priority: Priority, deadline: Option<Timestamp>) -> Self {
        static ARRIVALS: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Standing {
            class,
            priority,
            deadline: deadline.unwrap_or(Timestamp::MAX),
            arrival: ARRIVALS.fetch_add(1, Relaxed),
            overtaken: AtomicU32::new(0),
        }))
    }

    /// Ahead of every job of this class, or of one before it.
    pub fn first(class: Class) -> Self {
        let rank = Self::new(class, Priority::Critical, Some(Timestamp::MIN));
        rank.0.overtaken.store(MOST_OVERTAKEN, Relaxed);
        rank
    }

    pub fn class(&self) -> Class {
        self.0.class
    }

    pub fn arrival(&self) -> u64 {
        self.0.arrival
    }

    pub fn level(&self) -> Level {
        match (self.0.class, self.0.priority) {
            (Class::Winning, Priority::Critical) => Level::Winning,
            _ if self.0.overtaken.load(Relaxed) >= MOST_OVERTAKEN => Level::Overdue,
            (_, priority) => Level::Asked(priority),
        }
    }

    /// The least goes first: the highest level, then the earliest deadline, then the oldest.
    pub fn order(&self) -> impl Ord + use<> {
        (Reverse(self.level()), self.0.deadline, self.0.arrival)
    }

    /// Notes that a later job has succeeded.
    pub fn overtake(&self) {
        self.0.overtaken.fetch_add(1, Relaxed);
    }
}
