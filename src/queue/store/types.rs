//! What both databases take and give.

use std::{sync::Arc, time::Duration};

use tempfile::TempPath;
use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    failure::Failure,
    filecoin::{Kind, Subject},
    queue::job::{Job, JobStatus},
};

/// What tells a repeated submission from a new one.
#[derive(Clone)]
pub struct Fingerprint {
    pub idempotency_key: Vec<u8>,
    pub body_digest: Vec<u8>,
}

/// A job to store.
pub struct Entry {
    pub job: Job,
    /// In the spool.
    pub request: TempPath,
    pub fingerprint: Option<Fingerprint>,
    /// What a fleet's replica must have to claim it: this key, and this much host memory.
    pub key: String,
    pub host_bytes: u64,
    /// The job is refused if this many wait already.
    pub max_waiting: usize,
}

pub enum Inserted {
    New,
    /// The job that an earlier submission with the same fingerprint has made.
    Repeated(Box<Job>),
    QueueFull {
        waiting: usize,
    },
}

/// Which jobs to list, from the newest.
#[derive(Clone, Default)]
pub struct Filter {
    pub status: Option<JobStatus>,
    pub kind: Option<Kind>,
    /// Any of these.
    pub miners: Option<Vec<u64>>,
    /// Each of its fields that is set must be the job's.
    pub subject: Subject,
    /// From an earlier page.
    pub cursor: Option<i64>,
    pub limit: u16,
}

impl Filter {
    /// As the databases hold them, since neither has unsigned 64-bit numbers.
    pub fn miner_texts(&self) -> Option<Vec<String>> {
        self.miners.as_ref().map(|miners| miners.iter().map(u64::to_string).collect())
    }
}

/// The jobs that wait, in order of rank.
pub type Line = Arc<[(Uuid, Kind)]>;

/// The right to run a job. The database takes a write for the job only with its latest lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: Uuid,
    /// Counts the job's claims.
    pub fence: i32,
    /// How many times the job has been started, this time included.
    pub starts: u32,
}

pub struct Claimed {
    /// What its holder sends here is the job's progress.
    pub job: watch::Sender<Job>,
    pub lease: Lease,
    /// The job's number in the order of arrival.
    pub arrival: i64,
    /// The host memory that the job's [`Entry`] gave. SQLite keeps none, since its one replica takes every job.
    pub host_bytes: u64,
}

/// Jobs for one key.
#[derive(Clone, Debug, PartialEq)]
pub struct Want {
    pub key: String,
    /// Among jobs of one urgency and deadline, those for a loaded key go first.
    pub loaded: bool,
    pub host_bytes: u64,
    /// How long a job must have waited for a better replica.
    pub patience: Duration,
}

/// The jobs that a replica of a fleet would take.
#[derive(Debug, Default, PartialEq)]
pub struct Room {
    pub wants: Vec<Want>,
    pub least_urgency: i16,
    pub except: Vec<Uuid>,
    /// Take the oldest job, whatever its rank, if it arrived before this.
    pub overdue_before: Option<i64>,
}

/// The jobs of one kind that have not ended.
#[derive(Clone)]
pub struct Count {
    pub kind: Kind,
    pub queued: usize,
    pub running: usize,
}

pub fn decode(json: &str) -> Result<Job, Failure> {
    serde_json::from_str(json).map_err(Failure::storage)
}

pub fn encode(job: &Job) -> String {
    serde_json::to_string(job).expect("a job has no map")
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::storage)?
}
