//! Jobs, their requests and their results: in SQLite and a spool folder for one service, or in
//! PostgreSQL for a fleet. What a method has written survives a crash of the machine.

mod job;
mod postgres;
mod spool;
mod sqlite;
#[cfg(test)]
mod suite;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use tempfile::TempPath;
use uuid::Uuid;

use self::sqlite::Sqlite;
pub use self::{
    job::{Job, JobStatus, Progress, State, Timings, ms},
    postgres::{Claimed, Count, Lease, Notice, Postgres, Room, Want},
    spool::Spool,
};
use crate::{failure::Failure, filecoin::Kind};

/// What tells a repeated submission from a new one.
#[derive(Clone)]
pub struct Fingerprint {
    pub idempotency_key: Vec<u8>,
    pub body_digest: Vec<u8>,
}

/// A job to store.
pub struct Entry {
    pub job: Job,
    /// Synced to the spool.
    pub request: TempPath,
    pub fingerprint: Option<Fingerprint>,
    /// What a fleet's replica must have to claim it: this key, and this much host memory.
    pub key: String,
    pub host_bytes: u64,
}

/// Which jobs to list, from the newest.
#[derive(Clone, Copy)]
pub struct Filter {
    pub status: Option<JobStatus>,
    pub kind: Option<Kind>,
    pub miner_id: Option<u64>,
    /// From an earlier page.
    pub cursor: Option<i64>,
    pub limit: u16,
}

enum Database {
    Sqlite(Arc<Sqlite>),
    Postgres(Postgres),
}

pub struct Store {
    pub spool: Spool,
    database: Database,
    _lock: File,
}

/// A variant's name in JSON.
pub fn name(variant: impl Serialize) -> String {
    let name = serde_json::to_value(variant).and_then(serde_json::from_value);
    name.expect("the variant has no fields")
}

fn decode(json: &str) -> Result<Job, Failure> {
    serde_json::from_str(json).map_err(Failure::storage)
}

fn encode(job: &Job) -> String {
    serde_json::to_string(job).expect("a job has no map")
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::storage)?
}

impl Store {
    /// Takes the data folder for this process. Also returns the jobs in it that have not ended,
    /// oldest first, which are all queued again.
    pub fn open(data_dir: &Path, fleet: Option<Postgres>) -> Result<(Self, Vec<Job>)> {
        let attempt = || -> Result<(Self, Vec<Job>)> {
            fs::create_dir_all(data_dir)?;
            let lock = File::open(data_dir)?;
            lock.try_lock().context("another proofd is using it")?;
            let path = data_dir.join("jobs.sqlite");
            let (database, unfinished) = match fleet {
                None => {
                    let (sqlite, unfinished) = Sqlite::open(&path)?;
                    (Database::Sqlite(sqlite.into()), unfinished)
                }
                Some(postgres) => {
                    let left = if path.exists() { Sqlite::open(&path)?.1.len() } else { 0 };
                    ensure!(
                        left == 0,
                        "{left} of its own jobs have not ended: serve without --database-url until they have, or choose another --data-dir"
                    );
                    (Database::Postgres(postgres), Vec::new())
                }
            };
            let spool = Spool::open(data_dir, unfinished.iter().map(|job| job.id))?;
            Ok((Self { spool, database, _lock: lock }, unfinished))
        };
        attempt().with_context(|| format!("cannot use the data folder {}", data_dir.display()))
    }

    pub fn fleet(&self) -> Option<&Postgres> {
        match &self.database {
            Database::Sqlite(_) => None,
            Database::Postgres(db) => Some(db),
        }
    }

    /// The job that this submission has already made.
    pub async fn repeated(&self, fingerprint: Fingerprint) -> Result<Option<Job>, Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.repeated(&fingerprint)).await,
            Database::Postgres(db) => db.repeated(&fingerprint).await,
        }
    }

    /// Stores a new job and its request, unless it is [`Self::repeated`]: that job is returned.
    pub async fn insert(&self, entry: Entry) -> Result<Option<Job>, Failure> {
        let spool = self.spool.clone();
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.insert(entry, &spool)).await,
            Database::Postgres(db) => db.insert(&entry).await,
        }
    }

    /// The file that holds a job's request, until [`Self::end`].
    pub async fn request(&self, job: &Job) -> Result<PathBuf, Failure> {
        let path = self.spool.path(job.id);
        if let Database::Postgres(db) = &self.database {
            db.download(job, &path).await?;
        }
        Ok(path)
    }

    /// Returns how many times the job has been started, this time included. In a fleet, claiming it
    /// has counted that.
    pub async fn mark_running(&self, id: Uuid, lease: Option<Lease>) -> Result<u32, Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.mark_running(id)).await,
            Database::Postgres(_) => Ok(lease.map_or(0, |lease| lease.starts)),
        }
    }

    /// Stores how a job ended, and drops its request. Returns false, and stores nothing, if it has
    /// ended already or the lease is lost.
    pub async fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool, Failure> {
        let (spool, id, own) = (self.spool.clone(), job.id, job.clone());
        let ended = match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.end(&own)).await?,
            Database::Postgres(db) => db.end(job, lease).await?,
        };
        spool.discard(id).await;
        Ok(ended)
    }

    pub async fn get(&self, id: Uuid) -> Result<Option<Job>, Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.get(id)).await,
            Database::Postgres(db) => Ok(db.get(&[id]).await?.pop()),
        }
    }

    /// A page of jobs, and the cursor of the next if there is one.
    pub async fn list(&self, filter: Filter) -> Result<(Vec<Job>, Option<i64>), Failure> {
        let mut page = match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.page_and_one_more(filter)).await?,
            Database::Postgres(db) => db.page_and_one_more(filter).await?,
        };
        let next = page.get(usize::from(filter.limit)).map(|&(number, _)| number);
        page.truncate(filter.limit.into());
        Ok((page.into_iter().map(|(_, job)| job).collect(), next))
    }

    pub async fn forget_ended_before(&self, time: Timestamp) -> Result<(), Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.forget_ended_before(time)).await,
            Database::Postgres(db) => db.forget_ended_before(time).await,
        }
    }
}
