//! The types that the SQLite and PostgreSQL stores share.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    filecoin::{Kind, Subject},
    queue::{
        job::{Job, JobStatus},
        rank::stored_urgency,
        spool::SpoolFile,
    },
};

/// What tells a repeated submission from a new one.
#[derive(Clone)]
pub struct Fingerprint {
    pub idempotency_key: Vec<u8>,
    pub body_digest: Vec<u8>,
}

/// A job to store.
#[derive(Clone)]
pub struct Entry {
    pub job: Job,
    pub request: Bytes,
    /// A file that holds the request already.
    pub spooled: Option<Arc<SpoolFile>>,
    pub fingerprint: Option<Fingerprint>,
    /// The host memory that a fleet's replica must have to claim the job.
    pub host_bytes: u64,
    /// The job is refused if this many wait already.
    pub max_waiting: usize,
}

impl Entry {
    /// The entry of a job that has ended before it could be stored.
    pub fn ended(job: Job) -> Self {
        let (request, spooled, fingerprint, host_bytes) = Default::default();
        Self { job, request, spooled, fingerprint, host_bytes, max_waiting: usize::MAX }
    }
}

pub enum Inserted {
    New,
    /// Another job has the entry's idempotency key.
    KeyTaken,
    QueueFull {
        waiting: usize,
    },
}

/// Which jobs to list, newest first.
#[derive(Clone, Default)]
pub struct Filter {
    pub status: Option<JobStatus>,
    pub kind: Option<Kind>,
    /// If set, the job's miner must be one of these.
    pub miners: Option<Vec<u64>>,
    /// Each field that is set here must equal the job's.
    pub subject: Subject,
    /// Look at only this many of the newest jobs that match, and give each miner's last.
    pub last_of_each_miner_among: Option<u16>,
    /// Where to continue, as returned with the previous page.
    pub cursor: Option<i64>,
    pub limit: u16,
}

impl Filter {
    /// The miners' ids as text, which is how the databases hold them, since neither has unsigned 64-bit
    /// numbers.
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
    /// The fencing token: how many times the job has been claimed.
    pub fence: i32,
    /// How many times the job has been started, this time included.
    pub starts: u32,
}

pub struct Claimed {
    /// The channel on which the claim's holder publishes the job's progress.
    pub job: watch::Sender<Job>,
    /// `None` for a PoSt that is claimed from memory.
    pub lease: Option<Lease>,
    /// The job's number in the order of arrival.
    pub arrival: i64,
    /// The host memory that the job's [`Entry`] gave. Only PostgreSQL keeps it.
    pub host_bytes: u64,
}

/// The jobs for one key that a replica would claim.
#[derive(Clone, Debug, PartialEq)]
pub struct WantedJobs {
    pub key: String,
    pub kind: Kind,
    pub least_urgency: i16,
    /// Whether the replica has the key loaded: among jobs of one urgency and deadline, those for a loaded
    /// key go first. This field and those below matter only in a fleet.
    pub loaded: bool,
    pub host_bytes: u64,
    /// How long a job must have waited, so that a better placed replica can claim it first.
    pub patience: Duration,
}

/// The jobs that a replica would take.
#[derive(Debug, Default, PartialEq)]
pub struct Room {
    pub wants: Vec<WantedJobs>,
    pub except: Vec<Uuid>,
    /// Take the oldest job, whatever its rank, if it arrived before this.
    pub overdue_before: Option<i64>,
}

impl Room {
    /// Whether the replica would take a job that has no other replica to go to. A job that an earlier
    /// release stored names no key, so any key of its kind will do.
    pub fn takes(&self, job: &Job) -> bool {
        let wants = |want: &WantedJobs| {
            job.key.as_ref().map_or(want.kind == job.kind, |key| *key == want.key)
                && stored_urgency(job) >= want.least_urgency
        };
        self.wants.iter().any(wants) && !self.except.contains(&job.id)
    }
}

/// The jobs of one kind that have not ended.
#[derive(Clone)]
pub struct Count {
    pub kind: Kind,
    pub queued: usize,
    pub running: usize,
}

pub fn decode(json: &str) -> serde_json::Result<Job> {
    serde_json::from_str(json)
}

pub fn encode(job: &Job) -> String {
    serde_json::to_string(job).expect("a job has no map")
}
