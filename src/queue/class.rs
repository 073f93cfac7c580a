//! How the service treats each kind of job. A late PoSt costs a block or a penalty, and a WinningPoSt has
//! only seconds, so each class gets less patience and more room than the one before it.
//!
//! `rank.rs` has the order of jobs, and `provers/placement` the GPU memory that is kept for WinningPoSt.

use std::time::Duration;

use crate::filecoin::Kind;

/// The places in the queue that only WinningPoSts may take.
const WINNING_PLACES: usize = 64;

/// From the class whose jobs can wait longest.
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

impl Class {
    pub const ALL: [Self; 3] = [Self::Sealing, Self::Window, Self::Winning];
    pub const POSTS: [Self; 2] = [Self::Window, Self::Winning];

    pub fn is_post(self) -> bool {
        self != Self::Sealing
    }

    /// How many jobs may be waiting before one of this class is refused.
    pub fn max_waiting(self, max_queued: usize) -> usize {
        match self {
            Self::Sealing => max_queued - max_queued / 10,
            Self::Window => max_queued,
            Self::Winning => max_queued + WINNING_PLACES,
        }
    }

    /// How much of the jobs' host memory this class and those before it may hold together.
    pub fn share_of_job_memory(self, budget: u64) -> u64 {
        match self {
            Self::Sealing => budget / 2,
            Self::Window => budget - budget / 16,
            Self::Winning => budget,
        }
    }

    /// How full the bodies' memory may become by a body of this class.
    pub fn share_of_body_memory(self, budget: u64) -> u64 {
        match self {
            Self::Sealing => budget / 2,
            Self::Window => budget - budget / 8,
            Self::Winning => budget,
        }
    }

    /// How long a job's proving, or its proof, waits for the store.
    pub(super) fn store_patience(self) -> Duration {
        match self {
            Self::Sealing => Duration::MAX,
            Self::Window => Duration::from_secs(3),
            Self::Winning => Duration::from_millis(100),
        }
    }

    /// How long the answer to a submission waits for the store. Proving goes on meanwhile.
    pub(super) fn answer_patience(self) -> Duration {
        match self {
            Self::Sealing => Duration::MAX,
            Self::Window => Duration::from_secs(6),
            Self::Winning => Duration::from_secs(2),
        }
    }

    /// How long a job waits for its start to be stored.
    pub(super) fn start_patience(self) -> Duration {
        if self.is_post() { Duration::from_millis(20) } else { Duration::MAX }
    }

    /// How long the replica that accepted a job leaves it to the one that claimed it, before it proves the
    /// job too. The other replica may have died, and its lease outlasts a WinningPoSt's epoch.
    pub(super) fn replica_patience(self) -> Duration {
        if self == Self::Winning { Duration::from_secs(3) } else { Duration::MAX }
    }

    /// How long jobs leave the GPUs to one holder of bellperson's priority lock, which may be stuck.
    pub fn lock_patience(self) -> Duration {
        match self {
            // The holder's deadline has closed by then.
            Self::Sealing => Duration::from_mins(30),
            // Our own WindowPoSt has a deadline too.
            Self::Window => Duration::from_mins(5),
            // A WinningPoSt takes little time and memory.
            Self::Winning => Duration::ZERO,
        }
    }

    /// Whether a proof is verified on the threads that made its witness. Upstream's verifier otherwise uses
    /// the global pool, which may be busy verifying a WindowPoSt.
    pub fn verifies_on_witness_threads(self) -> bool {
        self == Self::Winning
    }
}
