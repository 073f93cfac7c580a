//! What jobs ask of provers, and what they get back.

use std::{
    fs::File,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::oneshot;
use tracing::{Span, debug_span};
use uuid::Uuid;

use super::placement::{Goal, is_winning};
use crate::{
    failure::JobError,
    groth16::Need,
    health::Fault,
    keys::KeyId,
    queue::Rank,
    r1cs::Witness,
    worker::{Answer, Sent, Step},
};

/// A witness, with the id that workers know it by.
pub struct SharedWitness {
    pub sent: Sent,
    pub file: File,
}

impl From<Witness> for SharedWitness {
    fn from(Witness { file, shape, .. }: Witness) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self { sent: Sent { id: IDS.fetch_add(1, Relaxed), shape }, file }
    }
}

/// A step's result, and the time that it took.
pub struct Done {
    pub answer: Answer,
    pub prover: usize,
    pub loading: Duration,
    pub proving: Duration,
}

/// One step of a job.
pub struct Work {
    pub job: Uuid,
    /// Whether the step is a canary's, which is left out of the timeline.
    pub is_canary: bool,
    pub rank: Rank,
    pub span: Span,
    pub step: Step,
    pub partitions: Range<usize>,
    pub witnesses: Vec<Arc<SharedWitness>>,
    /// The provers that may take this step only if no other can.
    pub avoid: Vec<usize>,
}

pub enum Purpose {
    Prove(Work, oneshot::Sender<Result<Done, JobError>>),
    /// A task that only loads the key, if there is room.
    Load(Goal, oneshot::Sender<Result<(), Fault>>),
}

pub struct Task {
    pub id: u64,
    pub key: KeyId,
    pub need: Need,
    pub purpose: Purpose,
    /// Whether a load for this task may generate a missing development key.
    pub may_generate: bool,
    /// How many workers have been lost under this task.
    pub faults: u32,
    /// How many of this task's calls have found no memory.
    pub shortages: u32,
    /// The time spent on the key loads that this task has caused.
    pub loading: Duration,
}

impl Work {
    /// The span of the task's wait for a prover.
    pub fn wait_span(&self) -> Span {
        let Self { span, partitions, .. } = self;
        match self.step {
            Step::Sums => debug_span!(parent: span, "gpu_wait", ?partitions),
            Step::Quotient => debug_span!(parent: span, "gpu_wait", partition = partitions.start),
        }
    }

    /// The span of the task's run on a prover.
    pub fn run_span(&self, worker: usize) -> Span {
        let Self { span, partitions, .. } = self;
        match self.step {
            Step::Sums => debug_span!(parent: span, "sums", worker, ?partitions),
            Step::Quotient => {
                debug_span!(parent: span, "partition", worker, partition = partitions.start)
            }
        }
    }
}

impl Drop for Work {
    /// Frees the witnesses on another thread: freeing gigabytes would hold up a prover or the runtime.
    fn drop(&mut self) {
        let witnesses = std::mem::take(&mut self.witnesses);
        rayon::spawn(move || drop(witnesses));
    }
}

impl Task {
    pub fn new(key: KeyId, need: Need, may_generate: bool, purpose: Purpose) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: IDS.fetch_add(1, Relaxed),
            key,
            need,
            purpose,
            may_generate,
            faults: 0,
            shortages: 0,
            loading: Duration::ZERO,
        }
    }

    pub fn work(&self) -> Option<&Work> {
        match &self.purpose {
            Purpose::Prove(work, _) => Some(work),
            Purpose::Load(..) => None,
        }
    }

    pub fn goal(&self) -> Goal {
        match &self.purpose {
            Purpose::Prove(work, _) => Goal::Prove(work.step),
            Purpose::Load(goal, _) => *goal,
        }
    }

    /// The task's sort key, least first: requested loads, then the jobs' tasks, then preloads. One job's
    /// tasks go in the order in which it queued them. Among jobs, less `suspicion` comes before a higher
    /// rank.
    pub fn order<F: Fn(Uuid) -> u32>(&self, suspicion: F) -> impl Ord + use<F> {
        let among_jobs = self.work().map(|work| (suspicion(work.job), work.rank.order()));
        (matches!(self.goal(), Goal::Preload(_)), among_jobs, self.id)
    }

    /// Whether the task needs a prover to itself, because a worker was lost under it. A WinningPoSt never
    /// does, since it has no time to wait for an idle prover.
    pub fn runs_alone(&self) -> bool {
        self.faults > 0 && !is_winning(self.key)
    }

    /// Whether nothing waits for the task's result any more.
    pub fn is_abandoned(&self) -> bool {
        match &self.purpose {
            Purpose::Prove(_, reply) => reply.is_closed(),
            Purpose::Load(_, reply) => reply.is_closed(),
        }
    }

    /// Ends the task with `fault`. Sending that fails only if the task is abandoned.
    pub fn give_up(self, fault: Fault) {
        match self.purpose {
            Purpose::Prove(_, reply) => drop(reply.send(Err(fault.into()))),
            Purpose::Load(_, reply) => drop(reply.send(Err(fault))),
        }
    }
}
