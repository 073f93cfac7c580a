//! Host memory and cores: each stage of a job takes a permit before it uses them.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{body::BodyMemory, gate::Gate};
use crate::{
    failure::Failure,
    groth16::batch_limit,
    queue::{Class, Job, Rank},
};

/// Bodies larger than this wait in separate queues. A WinningPoSt's is smaller, so it never waits behind
/// them.
pub const LARGE_BODY_BYTES: u64 = 1 << 20;

/// The memory for a body, its decoded vanilla proofs and their parsed form, as a multiple of the body's size.
const PARSE_FACTOR: u64 = 3;

/// How many bodies of each class are parsed at once, so that a burst takes little memory.
const PARSERS: usize = 3;

/// The host memory that a job needs while it runs: its request, and two batches of witnesses.
/// `witness_bytes`, a witness's size on a prover, decides the size of a batch. `stored_bytes` is its
/// file's size.
pub fn host_bytes(
    body_bytes: u64,
    partitions: usize,
    witness_bytes: u64,
    stored_bytes: u64,
) -> u64 {
    let witnesses = partitions.min(2 * batch_limit(witness_bytes));
    PARSE_FACTOR * body_bytes + witnesses as u64 * stored_bytes
}

pub fn job_bytes(job: &Job) -> u64 {
    let stored_bytes = job.stored_witness_bytes.unwrap_or(job.witness_bytes);
    host_bytes(job.body_bytes, job.progress.partitions, job.witness_bytes, stored_bytes)
}

pub struct Admission {
    /// The host memory that jobs share, and how many of them run at once.
    pub memory: Gate,
    /// Limits how many batches of witnesses exist at once. `memory` has counted their bytes already.
    pub batches: Gate,
    /// Limits how many batches of witnesses are computed at once. If all shared the cores, the first
    /// would be ready as late as the last.
    pub synthesis: Gate,
    pub bodies: Arc<BodyMemory>,
    /// Limits how many bodies are parsed at once, with a semaphore for each class.
    parsers: [Semaphore; 3],
}

/// The rank at which parsing or unpacking a body waits for memory. A PoSt's body goes ahead of the jobs.
/// A sealing body goes behind them all, but may use memory beyond sealing's half, which running jobs hold
/// for long.
fn rank_of_body(class: Class) -> Rank {
    match class {
        Class::Sealing => Rank::last(Class::Window),
        post => Rank::first(post),
    }
}

impl Admission {
    pub fn new(job_bytes: u64, body_bytes: u64, provers: usize) -> Arc<Self> {
        Arc::new(Self {
            // A job for each prover, one being prepared, and one being verified.
            memory: Gate::of_heap(job_bytes, provers + 2),
            // A batch for each prover, and the next.
            batches: Gate::new(u64::MAX, provers + 1),
            synthesis: Gate::new(0, provers),
            bodies: BodyMemory::new(body_bytes),
            parsers: [PARSERS; 3].map(Semaphore::new),
        })
    }

    /// Waits for a permit to parse a body of this size, and for the memory that parsing takes.
    pub async fn parsing(
        &self,
        class: Class,
        body_bytes: u64,
    ) -> Result<impl Sized + Send, Failure> {
        let parser = self.parsers[class as usize].acquire().await;
        Ok((parser, self.memory.borrow(rank_of_body(class), PARSE_FACTOR * body_bytes).await?))
    }

    /// Waits for the memory to unpack a large body, and takes at most half of the budget.
    pub async fn unpacking(&self, class: Class, bytes: u64) -> Result<impl Sized + Send, Failure> {
        self.memory.borrow(rank_of_body(class), bytes.min(self.memory.budget() / 2)).await
    }

    /// Orders every gate's waiters again, after a job may have been promoted.
    pub fn reconsider(&self) {
        [&self.memory, &self.batches, &self.synthesis].into_iter().for_each(Gate::reconsider);
    }
}
