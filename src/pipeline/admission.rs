//! Host memory and cores: each stage of a job takes a permit before it uses them.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::gate::Gate;
use crate::{
    failure::Failure,
    groth16::batch_limit,
    queue::{Class, Job},
};

/// Larger bodies wait in lines of their own. A WinningPoSt's is smaller, so it never waits behind them.
pub const LARGE_BODY_BYTES: u64 = 1 << 20;

/// A request's body, its decoded vanilla proofs and their parsed form, in bodies.
const PARSE_FACTOR: u64 = 3;

/// How many small bodies are parsed at once, and how many large ones, so that a burst takes little memory.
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
    small_parsers: Semaphore,
    large_parsers: Semaphore,
}

impl Admission {
    pub fn new(job_bytes: u64, provers: usize) -> Arc<Self> {
        Arc::new(Self {
            // A job for each prover, one being prepared, and one being verified.
            memory: Gate::of_heap(job_bytes, provers + 2),
            // A batch for each prover, and the next.
            batches: Gate::new(u64::MAX, provers + 1),
            synthesis: Gate::new(0, provers),
            small_parsers: Semaphore::new(PARSERS),
            large_parsers: Semaphore::new(PARSERS),
        })
    }

    /// A permit to parse a body of this size, with the memory for that.
    pub async fn parsing(&self, body_bytes: u64) -> Result<impl Sized + Send, Failure> {
        let (parsers, class) = match body_bytes > LARGE_BODY_BYTES {
            true => (&self.large_parsers, Class::Window),
            false => (&self.small_parsers, Class::Winning),
        };
        let parser = parsers.acquire().await;
        Ok((parser, self.memory.borrow(class, PARSE_FACTOR * body_bytes).await?))
    }

    /// Memory for unpacking a large body, whose kind is not known yet. It is at most half of the budget.
    pub async fn unpacking(&self, bytes: u64) -> Result<impl Sized + Send, Failure> {
        self.memory.borrow(Class::Window, bytes.min(self.memory.budget() / 2)).await
    }

    /// Orders every gate's waiters again, after a job may have been promoted.
    pub fn reconsider(&self) {
        [&self.memory, &self.batches, &self.synthesis].into_iter().for_each(Gate::reconsider);
    }
}
