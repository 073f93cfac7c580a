//! Finding the job that a submission repeats.

use std::sync::Arc;

use blake2b_simd::blake2b;

use super::{
    Queue,
    job::{Job, JobStatus},
    store::{Entry, Fingerprint, Inserted, Store},
};
use crate::health::Fault;

/// Which earlier job is returned for a submission with the same idempotency key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RepeatRule {
    /// The job with that key. A different body under the same key is an error.
    Always,
    /// The job with that key and body, unless it has failed or been cancelled. Curio names a request
    /// after its sector, and uses the name again for another seed, and to try again after a failure.
    UntilFailure,
}

/// What tells whether a submission is a repeat.
#[derive(Clone)]
pub struct Idempotency {
    /// The key as the caller gave it, and the body's digest. The store may keep a key derived from this one.
    pub fingerprint: Fingerprint,
    pub repeats: RepeatRule,
    /// Whether a job was, or will be, proved with this service's keys.
    pub is_of_our_keys: Arc<dyn Fn(&Job) -> bool + Send + Sync>,
}

/// What has become of a submission.
pub enum Submitted {
    /// The submission's new job, or the earlier one that it repeats.
    Job(Box<Job>),
    /// The idempotency key was used before with a different body.
    KeyReused,
    QueueFull {
        waiting: usize,
    },
}

impl Idempotency {
    /// Whether an earlier job with this idempotency key still holds the key, so that no new job may take it.
    fn yields_to(&self, earlier: &Job) -> bool {
        let is_spent = matches!(earlier.status(), JobStatus::Failed | JobStatus::Cancelled);
        (self.is_of_our_keys)(earlier) && !(is_spent && self.repeats == RepeatRule::UntilFailure)
    }

    /// The answer to this submission if it repeats, or conflicts with, the job `earlier`, submitted with
    /// `other`.
    pub(super) fn against(&self, other: &Self, earlier: &Job) -> Option<Submitted> {
        let (own, theirs) = (&self.fingerprint, &other.fingerprint);
        let has_same_key =
            self.repeats == other.repeats && own.idempotency_key == theirs.idempotency_key;
        match (has_same_key && self.yields_to(earlier), own.body_digest == theirs.body_digest) {
            (true, true) => Some(Submitted::Job(earlier.clone().into())),
            (true, false) if self.repeats == RepeatRule::Always => Some(Submitted::KeyReused),
            _ => None,
        }
    }

    /// Returns the fingerprint to store a new job with or, if an earlier job holds the key, the
    /// submission's answer.
    ///
    /// A stored key stays with its job. So after a job that no longer holds its key, the search goes
    /// on with a key that is made from that job's id.
    pub(super) async fn look_up(
        &self,
        store: &Store,
    ) -> Result<Result<Fingerprint, Submitted>, Fault> {
        let chain =
            |before: &[u8], key: &[u8]| blake2b(&[before, key].concat()).as_bytes().to_vec();
        let mut own = self.fingerprint.clone();
        if self.repeats == RepeatRule::UntilFailure {
            own.idempotency_key = chain(&own.body_digest, &own.idempotency_key);
        }
        while let Some((earlier, has_same_body)) = store.holder_of(own.clone()).await? {
            match (self.yields_to(&earlier), has_same_body) {
                (true, true) => return Ok(Err(Submitted::Job(earlier.into()))),
                (true, false) => return Ok(Err(Submitted::KeyReused)),
                (false, _) => {
                    own.idempotency_key = chain(earlier.id.as_bytes(), &own.idempotency_key)
                }
            }
        }
        Ok(Ok(own))
    }
}

impl Queue {
    /// The answer to a submission, if an earlier job holds its idempotency key.
    pub async fn earlier(&self, idempotency: &Idempotency) -> Result<Option<Submitted>, Fault> {
        Ok(idempotency.look_up(&self.store).await?.err())
    }

    /// Stores a job, unless it repeats another or the queue is full.
    pub async fn store_job(
        &self,
        mut entry: Entry,
        idempotency: Option<&Idempotency>,
    ) -> Result<Submitted, Fault> {
        loop {
            if let Some(idempotency) = idempotency {
                match idempotency.look_up(&self.store).await? {
                    Ok(free) => entry.fingerprint = Some(free),
                    Err(earlier) => return Ok(earlier),
                }
            }
            match self.store.insert(entry.clone()).await? {
                Inserted::New => return Ok(Submitted::Job(entry.job.into())),
                Inserted::QueueFull { waiting } => return Ok(Submitted::QueueFull { waiting }),
                // Another submission has just taken the key, and this attempt has consumed the spooled file.
                Inserted::KeyTaken => entry.spooled = None,
            }
        }
    }
}
