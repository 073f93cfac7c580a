//! Host memory and cores: each stage of a job takes a permit before it uses them.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{body::BodyMemory, gate::Gate};
use crate::{
    failure::Failure,
    groth16::batch_limit,
    queue::{Class, Job, Rank},
};

/// Larger bodies wait in lines of their own. A WinningPoSt's is smaller, so it never waits behind them.
pub const LARGE_BODY_BYTES: u64 = 1 << 20;

/// A request's body, its decoded vanilla proofs and their parsed form, in bodies.
const PARSE_FACTOR: u64 = 3;

/// How many bodies of each class are parsed at once, so that a burst takes little memory.
const PARSERS: usize = 3;

/// The host memory that a job needs while it runs: its request, and two batches of witnesses.
/// A witness's bytes on a prover decide the size of a batch, and its file takes `stored_bytes`.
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
    /// Limits how many batches are computed at once. If all shared the cores, all would be ready as
    /// late as the last.
    pub synthesis: Gate,
    pub bodies: Arc<BodyMemory>,
    /// For each class.
    parsers: [Semaphore; 3],
}

/// The rank of a moment's work on a body. A PoSt's is ahead of the jobs. Sealing's is behind them all,
/// but may use the memory beyond sealing's half, which its running jobs hold for long.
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

    /// A permit to parse a body of this size, with the memory for that.
    pub async fn parsing(
        &self,
        class: Class,
        body_bytes: u64,
    ) -> Result<impl Sized + Send, Failure> {
        let parser = self.parsers[class as usize].acquire().await;
        Ok((parser, self.memory.borrow(rank_of_body(class), PARSE_FACTOR * body_bytes).await?))
    }

    /// Memory for unpacking a large body. It is at most half of the budget.
    pub async fn unpacking(&self, class: Class, bytes: u64) -> Result<impl Sized + Send, Failure> {
        self.memory.borrow(rank_of_body(class), bytes.min(self.memory.budget() / 2)).await
    }

    /// Orders every gate's waiters again, after a job may have been promoted.
    pub fn reconsider(&self) {
        [&self.memory, &self.batches, &self.synthesis].into_iter().for_each(Gate::reconsider);
    }
}
