//! The limits that a job meets before a prover. In the order in which it meets them:
//!
//! | Limit | Of | Held |
//! |---|---|---|
//! | [`Admission::bodies`] | Bytes, past which a body goes to the spool | From a body's first byte |
//! | [`Admission::upload_permit`] | Bodies that are unpacked or checked: `--max-uploads` | Until the job is stored |
//! | [`Admission::memory`] | Bytes, and running jobs | While a body is parsed, and while its job runs |
//! | [`Admission::batches`] | Batches of witnesses that exist | Until the batch is proved |
//! | [`Admission::synthesis`] | Batches that are being computed | Until the batch is made |

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    body::BodyMemory,
    gate::{Gate, Places},
};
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

/// The bytes of witnesses' files, for `/status`. No process's resident memory shows them.
#[derive(Default)]
pub struct WitnessBytes {
    now: AtomicU64,
    peak: AtomicU64,
}

/// Some bytes that [`WitnessBytes`] counts until this is dropped.
pub struct CountedWitnesses<'a>(&'a WitnessBytes, u64);

impl WitnessBytes {
    pub fn count(&self, bytes: u64) -> CountedWitnesses<'_> {
        self.peak.fetch_max(self.now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        CountedWitnesses(self, bytes)
    }

    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }
}

impl Drop for CountedWitnesses<'_> {
    fn drop(&mut self) {
        self.0.now.fetch_sub(self.1, Relaxed);
    }
}

/// A permit to unpack and check one body.
pub type UploadPermit = OwnedSemaphorePermit;

pub struct Admission {
    pub bodies: Arc<BodyMemory>,
    /// A semaphore for each class, so that a burst takes little memory and holds up no other class.
    uploads: [Arc<Semaphore>; Class::ALL.len()],
    pub memory: Gate,
    pub batches: Places,
    /// If all batches shared the cores, the first would be ready as late as the last.
    pub synthesis: Places,
    /// `memory` has set these bytes aside already.
    pub witness_bytes: WitnessBytes,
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
    pub fn new(job_bytes: u64, body_bytes: u64, max_uploads: usize, provers: usize) -> Arc<Self> {
        Arc::new(Self {
            bodies: BodyMemory::new(body_bytes),
            uploads: Class::ALL.map(|_| Semaphore::new(max_uploads).into()),
            // A job for each prover, one being prepared, and one being verified.
            memory: Gate::new(job_bytes, provers + 2),
            // A batch for each prover, and the next.
            batches: Places::new(provers + 1),
            synthesis: Places::new(provers),
            witness_bytes: WitnessBytes::default(),
        })
    }

    pub async fn upload_permit(&self, class: Class) -> UploadPermit {
        let permit = self.uploads[class as usize].clone().acquire_owned().await;
        permit.expect("the semaphore is never closed")
    }

    /// Waits for the memory that parsing a body of this size takes.
    pub async fn parsing(
        &self,
        class: Class,
        body_bytes: u64,
    ) -> Result<impl Sized + Send, Failure> {
        self.memory.borrow(rank_of_body(class), PARSE_FACTOR * body_bytes).await
    }

    /// Waits for the memory to unpack a large body, and takes at most half of the budget.
    pub async fn unpacking(&self, class: Class, bytes: u64) -> Result<impl Sized + Send, Failure> {
        self.memory.borrow(rank_of_body(class), bytes.min(self.memory.budget() / 2)).await
    }

    /// Orders every gate's waiters again, after a job may have been promoted.
    pub fn reconsider(&self) {
        self.memory.reconsider();
        self.batches.reconsider();
        self.synthesis.reconsider();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn each_class_checks_as_many_bodies_at_once_as_max_uploads_says() {
        let admission = Admission::new(1 << 30, 0, 16, 1);
        let check = |class: Class| {
            let permit = admission.upload_permit(class).now_or_never()?;
            Some((permit, admission.parsing(class, LARGE_BODY_BYTES).now_or_never()?.unwrap()))
        };
        let mut sealing: Vec<_> = std::iter::from_fn(|| check(Class::Sealing)).collect();
        assert_eq!(sealing.len(), 16);
        assert!(check(Class::Window).is_some() && check(Class::Winning).is_some());
        sealing.pop();
        assert!(check(Class::Sealing).is_some());
    }

    #[test]
    fn witnesses_count_until_they_are_dropped() {
        let bytes = WitnessBytes::default();
        let _kept = bytes.count(5);
        drop(bytes.count(7));
        assert_eq!((bytes.now(), bytes.peak()), (5, 12));
    }
}
