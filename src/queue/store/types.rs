//! What both databases take and give.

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
    /// The host memory that a fleet's replica must have to claim it.
    pub host_bytes: u64,
    /// The job is refused if this many wait already.
    pub max_waiting: usize,
}

impl Entry {
    /// For a job that has ended before it could be stored.
    pub fn ended(job: Job) -> Self {
        let (request, spooled, fingerprint, host_bytes) = Default::default();
        Self { job, request, spooled, fingerprint, host_bytes, max_waiting: usize::MAX }
    }
}

pub enum Inserted {
    New,
    /// Another job has its idempotency key.
    KeyTaken,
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
    /// Look at only this many of the newest jobs that match, and give each miner's last.
    pub last_of_each_miner_among: Option<u16>,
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
    /// `None` for a PoSt that is claimed from memory.
    pub lease: Option<Lease>,
    /// The job's number in the order of arrival.
    pub arrival: i64,
    /// The host memory that the job's [`Entry`] gave. Only PostgreSQL keeps it.
    pub host_bytes: u64,
}

/// Jobs for one key.
#[derive(Clone, Debug, PartialEq)]
pub struct WantedJobs {
    pub key: String,
    pub kind: Kind,
    pub least_urgency: i16,
    /// The rest only choose among a fleet's replicas. Among jobs of one urgency and deadline, those for a loaded key go first.
    pub loaded: bool,
    pub host_bytes: u64,
    /// How long a job must have waited for a better replica.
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
    /// For a job that has no other replica to go to. One that an earlier release stored names no
    /// key, so any of its kind may do.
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
