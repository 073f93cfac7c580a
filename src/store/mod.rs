//! Jobs and their results, in SQLite and a spool folder. Every method blocks, and what a method has
//! written survives a crash of the machine.

mod failure;
mod job;
mod spool;

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, params};
use rusqlite_migration::{M, Migrations};
use serde::Serialize;
use tempfile::TempPath;
use uuid::Uuid;

pub use self::{
    failure::Failure,
    job::{Job, JobStatus, Progress, State, Timings, ms},
    spool::Spool,
};
use crate::filecoin::Kind;

/// A released one never changes. SQLite's `user_version` counts those that have run.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/1.sql"))];

/// What tells a repeated submission from a new one.
#[derive(Clone)]
pub struct Fingerprint {
    pub idempotency_key: Vec<u8>,
    pub body_digest: Vec<u8>,
}

/// Which jobs to list, from the newest.
pub struct Filter {
    pub status: Option<JobStatus>,
    pub kind: Option<Kind>,
    pub miner_id: Option<u64>,
    /// From an earlier page.
    pub cursor: Option<i64>,
    pub limit: u16,
}

pub struct Store {
    pub spool: Spool,
    writer: Mutex<Connection>,
    /// A connection of its own, so that no read waits for a write to reach the disk.
    reader: Mutex<Connection>,
    _lock: File,
}

/// A variant's name in JSON.
pub fn name(variant: impl Serialize) -> String {
    let name = serde_json::to_value(variant).and_then(serde_json::from_value);
    name.expect("the variant has no fields")
}

/// The jobs that a query's end selects, with their numbers.
fn select(
    connection: &Connection,
    rest: &str,
    values: impl Params,
) -> Result<Vec<(i64, Job)>, Failure> {
    let mut query = connection.prepare_cached(&format!("SELECT number, job FROM jobs {rest}"))?;
    let rows = query.query_and_then(values, |row| Ok((row.get(0)?, decode(row.get(1)?)?)))?;
    rows.collect()
}

fn decode(json: String) -> Result<Job, Failure> {
    serde_json::from_str(&json).map_err(Failure::storage)
}

fn encode(job: &Job) -> Result<String, Failure> {
    serde_json::to_string(job).map_err(Failure::storage)
}

fn repeated(connection: &Connection, fingerprint: &Fingerprint) -> Result<Option<Job>, Failure> {
    let found = connection.query_one(
        "SELECT job, body_digest = ? FROM jobs WHERE idempotency_key = ?",
        [&fingerprint.body_digest, &fingerprint.idempotency_key],
        |row| Ok((row.get(0)?, row.get(1)?)),
    );
    match found.optional()? {
        Some((job, true)) => decode(job).map(Some),
        Some((_, false)) => Err(Failure::KeyReused),
        None => Ok(None),
    }
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::storage(error)
    }
}

impl Store {
    /// Takes the data folder for this process. Also returns the jobs that have not ended, oldest
    /// first, which are all queued again.
    pub fn open(data_dir: &Path) -> Result<(Self, Vec<Job>)> {
        let attempt = || -> Result<(Self, Vec<Job>)> {
            fs::create_dir_all(data_dir)?;
            let lock = File::open(data_dir)?;
            lock.try_lock().context("another proofd is using it")?;
            let path = data_dir.join("jobs.sqlite");
            let mut writer = Connection::open(&path)?;
            let version: u32 = writer.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(
                version as usize <= MIGRATIONS.len(),
                "a later release of proofd has written it"
            );
            writer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
            Migrations::from_slice(MIGRATIONS).to_latest(&mut writer)?;
            writer.execute("UPDATE jobs SET status = 'queued' WHERE status = 'running'", [])?;

            let unfinished = select(&writer, "WHERE ended_at IS NULL ORDER BY number", [])?;
            let unfinished: Vec<Job> = unfinished.into_iter().map(|(_, job)| job).collect();
            let spool = Spool::open(data_dir, unfinished.iter().map(|job| job.id))?;
            let reader = Connection::open(&path)?.into();
            Ok((Self { spool, writer: writer.into(), reader, _lock: lock }, unfinished))
        };
        attempt().with_context(|| format!("cannot use the data folder {}", data_dir.display()))
    }

    /// The job that this submission has already made.
    pub fn repeated(&self, fingerprint: &Fingerprint) -> Result<Option<Job>, Failure> {
        repeated(&self.reader.lock(), fingerprint)
    }

    /// Stores a new job and its request, unless it is [`Self::repeated`]: that job is returned.
    pub fn insert(
        &self,
        job: &Job,
        upload: TempPath,
        fingerprint: Option<&Fingerprint>,
    ) -> Result<Option<Job>, Failure> {
        let mut request = self.spool.adopt(upload, job.id).map_err(Failure::storage)?;
        let writer = self.writer.lock();
        if let Some(earlier) = fingerprint.map_or(Ok(None), |given| repeated(&writer, given))? {
            return Ok(Some(earlier));
        }
        let (key, digest) =
            fingerprint.map(|given| (&given.idempotency_key, &given.body_digest)).unzip();
        writer.execute(
            "INSERT INTO jobs (job, status, idempotency_key, body_digest)
             VALUES (?, 'queued', ?, coalesce(?, x''))",
            params![encode(job)?, key, digest],
        )?;
        request.disable_cleanup(true);
        Ok(None)
    }

    /// Returns how many times the job has been started, this time included.
    pub fn mark_running(&self, id: Uuid) -> Result<u32, Failure> {
        let update = "UPDATE jobs SET status = 'running', starts = starts + 1
                      WHERE id = ? AND ended_at IS NULL RETURNING starts";
        Ok(self.writer.lock().query_one(update, [id.to_string()], |row| row.get(0))?)
    }

    /// Stores how a job ended, and then drops its request.
    pub fn end(&self, job: &Job) -> Result<(), Failure> {
        self.writer.lock().execute(
            "UPDATE jobs SET job = ?, status = ?, ended_at = ? WHERE id = ? AND ended_at IS NULL",
            params![
                encode(job)?,
                name(job.status()),
                Timestamp::now().as_millisecond(),
                job.id.to_string()
            ],
        )?;
        // If this fails, the next start removes it.
        let _ = fs::remove_file(self.spool.path(job.id));
        Ok(())
    }

    pub fn get(&self, id: Uuid) -> Result<Option<Job>, Failure> {
        let mut found = select(&self.reader.lock(), "WHERE id = ?", [id.to_string()])?;
        Ok(found.pop().map(|(_, job)| job))
    }

    /// A page of jobs, and the cursor of the next if there is one.
    pub fn list(&self, filter: &Filter) -> Result<(Vec<Job>, Option<i64>), Failure> {
        let Filter { status, kind, miner_id, cursor, limit } = *filter;
        let mut page = select(
            &self.reader.lock(),
            "WHERE number <= ?1 AND (?2 IS NULL OR status = ?2) AND (?3 IS NULL OR kind = ?3)
             AND (?4 IS NULL OR miner_id = ?4) ORDER BY number DESC LIMIT ?5 + 1",
            params![
                cursor.unwrap_or(i64::MAX),
                status.map(name),
                kind.map(name),
                miner_id.map(|id| id.to_string()),
                limit
            ],
        )?;
        let next = page.get(usize::from(limit)).map(|&(number, _)| number);
        page.truncate(limit.into());
        Ok((page.into_iter().map(|(_, job)| job).collect(), next))
    }

    pub fn forget_ended_before(&self, time: Timestamp) -> Result<(), Failure> {
        self.writer
            .lock()
            .execute("DELETE FROM jobs WHERE ended_at < ?", [time.as_millisecond()])?;
        Ok(())
    }
}
