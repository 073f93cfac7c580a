//! One service's jobs in SQLite. Every method but `call` blocks.

use std::{path::Path, sync::Arc};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, params};
use rusqlite_migration::{M, Migrations};
use uuid::Uuid;

use super::{Entry, Failure, Filter, Fingerprint, Job, Spool, blocking, decode, encode, name};

/// A released one never changes. SQLite's `user_version` counts those that have run.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/1.sql"))];

pub struct Sqlite {
    writer: Mutex<Connection>,
    /// A connection of its own, so that no read waits for a write to reach the disk.
    reader: Mutex<Connection>,
}

/// The jobs that a query's end selects, with their numbers.
fn select(
    connection: &Connection,
    rest: &str,
    values: impl Params,
) -> Result<Vec<(i64, Job)>, Failure> {
    let mut query = connection.prepare_cached(&format!("SELECT number, job FROM jobs {rest}"))?;
    let rows = query
        .query_and_then(values, |row| Ok((row.get(0)?, decode(&row.get::<_, String>(1)?)?)))?;
    rows.collect()
}

fn repeated(connection: &Connection, fingerprint: &Fingerprint) -> Result<Option<Job>, Failure> {
    let found = connection.query_one(
        "SELECT job, body_digest = ? FROM jobs WHERE idempotency_key = ?",
        [&fingerprint.body_digest, &fingerprint.idempotency_key],
        |row| Ok((row.get::<_, String>(0)?, row.get(1)?)),
    );
    match found.optional()? {
        Some((job, true)) => decode(&job).map(Some),
        Some((_, false)) => Err(Failure::KeyReused),
        None => Ok(None),
    }
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::storage(error)
    }
}

impl Sqlite {
    /// Also returns the jobs that have not ended, oldest first, which are all queued again.
    pub fn open(path: &Path) -> Result<(Self, Vec<Job>)> {
        let mut writer = Connection::open(path)?;
        let version: u32 = writer.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(version as usize <= MIGRATIONS.len(), "a later release of proofd has written it");
        writer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut writer)?;
        writer.execute("UPDATE jobs SET status = 'queued' WHERE status = 'running'", [])?;

        let unfinished = select(&writer, "WHERE ended_at IS NULL ORDER BY number", [])?;
        let sqlite = Self { writer: writer.into(), reader: Connection::open(path)?.into() };
        Ok((sqlite, unfinished.into_iter().map(|(_, job)| job).collect()))
    }

    /// Runs a method off the runtime's threads.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        method: impl FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let own = self.clone();
        blocking(move || method(&own)).await
    }

    pub fn repeated(&self, fingerprint: &Fingerprint) -> Result<Option<Job>, Failure> {
        repeated(&self.reader.lock(), fingerprint)
    }

    pub fn insert(&self, entry: Entry, spool: &Spool) -> Result<Option<Job>, Failure> {
        let (job, fingerprint) = (&entry.job, entry.fingerprint.as_ref());
        let mut request = spool.adopt(entry.request, job.id).map_err(Failure::storage)?;
        let writer = self.writer.lock();
        if let Some(earlier) = fingerprint.map_or(Ok(None), |given| repeated(&writer, given))? {
            return Ok(Some(earlier));
        }
        let (key, digest) =
            fingerprint.map(|given| (&given.idempotency_key, &given.body_digest)).unzip();
        writer.execute(
            "INSERT INTO jobs (job, status, idempotency_key, body_digest)
             VALUES (?, 'queued', ?, coalesce(?, x''))",
            params![encode(job), key, digest],
        )?;
        request.disable_cleanup(true);
        Ok(None)
    }

    pub fn mark_running(&self, id: Uuid) -> Result<u32, Failure> {
        let update = "UPDATE jobs SET status = 'running', starts = starts + 1
                      WHERE id = ? AND ended_at IS NULL RETURNING starts";
        Ok(self.writer.lock().query_one(update, [id.to_string()], |row| row.get(0))?)
    }

    pub fn end(&self, job: &Job) -> Result<bool, Failure> {
        let changed = self.writer.lock().execute(
            "UPDATE jobs SET job = ?, status = ?, ended_at = ? WHERE id = ? AND ended_at IS NULL",
            params![
                encode(job),
                name(job.status()),
                Timestamp::now().as_millisecond(),
                job.id.to_string()
            ],
        )?;
        Ok(changed > 0)
    }

    pub fn get(&self, id: Uuid) -> Result<Option<Job>, Failure> {
        let mut found = select(&self.reader.lock(), "WHERE id = ?", [id.to_string()])?;
        Ok(found.pop().map(|(_, job)| job))
    }

    pub fn page_and_one_more(
        &self,
        Filter { status, kind, miner_id, cursor, limit }: Filter,
    ) -> Result<Vec<(i64, Job)>, Failure> {
        select(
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
        )
    }

    pub fn forget_ended_before(&self, time: Timestamp) -> Result<(), Failure> {
        self.writer
            .lock()
            .execute("DELETE FROM jobs WHERE ended_at < ?", [time.as_millisecond()])?;
        Ok(())
    }
}
