//! One replica's jobs in SQLite. The methods that return a `Result` and are not async block.

mod unfinished;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, params, params_from_iter, types::Value};
use rusqlite_migration::{M, Migrations};
use serde::Serialize;
use tokio::sync::watch;
use tracing::{info, warn};
use uuid::Uuid;

use self::unfinished::Unfinished;
use super::types::{
    Claimed, Count, Entry, Filter, Fingerprint, Inserted, Lease, Line, blocking, decode, encode,
};
use crate::{
    failure::Failure,
    filecoin::Subject,
    queue::{
        job::{Job, name},
        rank::Class,
        reserve::Reserve,
        spool::{Fate, Spool, set_aside},
    },
};

/// A released migration never changes. SQLite's `user_version` counts those that have run.
const MIGRATIONS: &[M] = &[M::up(include_str!("1.sql")), M::up(include_str!("2.sql"))];

pub struct Sqlite {
    writer: Mutex<Connection>,
    /// A connection of its own, so that no read waits for a write to reach the disk.
    reader: Mutex<Connection>,
    unfinished: Mutex<Unfinished>,
    reserve: Reserve,
    /// The database and its log, with their inodes. SQLite goes on writing to a deleted file.
    files: [(PathBuf, Option<u64>); 2],
    /// Why the last check found that no job could be stored, if it did.
    pub outage: Mutex<Option<Failure>>,
}

pub const FILE_NAME: &str = "jobs.sqlite";

/// Of a file that holds something.
fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(|file| file.len() > 0).map(|file| file.ino())
}

/// As `encode` writes it within a job, and `->` reads it from there.
fn json(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("it has no map")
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
    /// The leases of the last process have ended with it, so every unfinished job is queued.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let [path, log] = ["", "-wal"].map(|end| data_dir.join(format!("{FILE_NAME}{end}")));
        // SQLite would delete the log of an empty database, with the latest jobs in it.
        if inode(&path).is_none() && inode(&log).is_some() {
            set_aside(data_dir, &log)?;
        }
        let reserve = Reserve::new(data_dir);
        reserve.release();
        let mut writer = Connection::open(&path)?;
        let version: u32 = writer.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(version as usize <= MIGRATIONS.len(), "a later release of proofd has written it");
        writer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut writer)?;
        let requeue = "UPDATE jobs SET status = 'queued' WHERE status = 'running'";
        if let Err(error) = writer.execute(requeue, []) {
            warn!("jobs that were running stay listed as such: {error}");
        }

        let mut unfinished = Unfinished::default();
        let mut query =
            writer.prepare("SELECT number, job, starts FROM jobs WHERE ended_at IS NULL")?;
        for row in query.query_map([], |row| <(i64, String, u32)>::try_from(row))? {
            let (arrival, job, starts) = row?;
            unfinished.add(decode(&job)?, arrival, starts);
        }
        drop(query);
        Ok(Self {
            writer: writer.into(),
            reader: Connection::open(&path)?.into(),
            unfinished: unfinished.into(),
            reserve,
            files: [path, log]
                .map(|path| (path.clone(), fs::metadata(path).ok().map(|at| at.ino()))),
            outage: None.into(),
        })
    }

    pub fn fate(&self, id: Uuid) -> Result<Fate> {
        Ok(match select(&self.reader.lock(), "WHERE id = ?", [id.to_string()])?.pop() {
            Some((_, job)) if job.has_ended() => Fate::Spent,
            Some(_) => Fate::Needed,
            None => Fate::Doubtful,
        })
    }

    /// Fails if a new job would not outlast a restart, or might leave no room for the others' ends.
    pub fn check(&self) -> Result<(), Failure> {
        let is_lost = |(path, own): &&(PathBuf, Option<u64>)| {
            fs::metadata(path).ok().map(|file| file.ino()) != *own
        };
        let (database, _) = &self.files[0];
        let lost = self.files.iter().find(is_lost).map(|(path, _)| path);
        let checked = match lost.or(inode(database).is_none().then_some(database)) {
            Some(path) => Err(Failure::Storage(format!(
                "{} has been deleted, emptied or replaced: restart the service",
                path.display()
            ))),
            None => self.reserve.restore().map_err(Failure::storage),
        };
        match (self.outage.lock().is_some(), &checked) {
            (false, Err(failure)) => warn!("no job is accepted, since {failure}"),
            (true, Ok(())) => info!("jobs are accepted again"),
            _ => {}
        }
        *self.outage.lock() = checked.clone().err();
        checked
    }

    /// Runs a method off the runtime's threads.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        method: impl FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let own = self.clone();
        blocking(move || method(&own)).await
    }

    /// A stored job with its progress, which is only in memory.
    fn current(&self, stored: Job) -> Job {
        self.unfinished.lock().follow(stored.id).map_or(stored, |job| job.borrow().clone())
    }

    pub fn repeated(&self, fingerprint: &Fingerprint) -> Result<Option<Job>, Failure> {
        let earlier = repeated(&self.reader.lock(), fingerprint)?;
        Ok(earlier.map(|job| self.current(job)))
    }

    pub fn insert(&self, entry: Entry, spool: &Spool) -> Result<Inserted, Failure> {
        let (job, fingerprint) = (entry.job, entry.fingerprint.as_ref());
        self.check()?;
        let mut request = spool.adopt(entry.request, job.id).map_err(Failure::storage)?;
        let writer = self.writer.lock();
        if let Some(earlier) = fingerprint.map_or(Ok(None), |given| repeated(&writer, given))? {
            return Ok(Inserted::Repeated(self.current(earlier).into()));
        }
        let waiting = self.census().iter().map(|count| count.queued).sum();
        if waiting >= entry.max_waiting {
            return Ok(Inserted::QueueFull { waiting });
        }
        let (key, digest) =
            fingerprint.map(|given| (&given.idempotency_key, &given.body_digest)).unzip();
        writer.execute(
            "INSERT INTO jobs (job, status, idempotency_key, body_digest)
             VALUES (?, 'queued', ?, coalesce(?, x''))",
            params![encode(&job), key, digest],
        )?;
        request.disable_cleanup(true);
        self.unfinished.lock().add(job, writer.last_insert_rowid(), 0);
        Ok(Inserted::New)
    }

    pub fn claim(&self, least: Class) -> Option<Claimed> {
        self.unfinished.lock().claim(least)
    }

    /// The start outlasts the process but is not synced, since the job waits for it. If the machine
    /// stops first, the job is queued again as it would be anyway, with one start fewer.
    pub fn start(&self, lease: Lease) -> Result<(), Failure> {
        let writer = self.writer.lock();
        if self.unfinished.lock().holds(lease) {
            let update =
                "UPDATE jobs SET status = 'running', starts = ? WHERE id = ? AND ended_at IS NULL";
            writer.pragma_update(None, "synchronous", "NORMAL")?;
            let updated = writer.execute(update, params![lease.starts, lease.id.to_string()]);
            writer.pragma_update(None, "synchronous", "FULL")?;
            updated?;
        }
        Ok(())
    }

    pub fn hand_back(&self, lease: Lease, counts_as_start: bool) -> Result<(), Failure> {
        let (writer, starts) = (self.writer.lock(), lease.starts - u32::from(!counts_as_start));
        if self.unfinished.lock().hand_back(lease, starts) {
            let update =
                "UPDATE jobs SET status = 'queued', starts = ? WHERE id = ? AND status = 'running'";
            writer.execute(update, params![starts, lease.id.to_string()])?;
        }
        Ok(())
    }

    pub fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool, Failure> {
        let writer = self.writer.lock();
        if lease.is_some_and(|lease| !self.unfinished.lock().holds(lease)) {
            return Ok(false);
        }
        let (status, now) = (name(job.status()), Timestamp::now().as_millisecond());
        let update = || {
            writer.execute(
                "UPDATE jobs SET job = ?, status = ?, ended_at = ? WHERE id = ? AND ended_at IS NULL",
                params![encode(job), status, now, job.id.to_string()],
            )
        };
        let changed = update().or_else(|_| {
            self.reserve.release();
            // If this fails, the reserve's room may still do.
            let _ = writer.pragma_update(None, "wal_checkpoint", "TRUNCATE");
            update()
        })?;
        Ok(changed > 0)
    }

    pub fn announce_end(&self, job: &Job) {
        self.unfinished.lock().end(job);
    }

    pub async fn follow(
        self: &Arc<Self>,
        id: Uuid,
    ) -> Result<Option<watch::Receiver<Job>>, Failure> {
        if let Some(changes) = self.unfinished.lock().follow(id) {
            return Ok(Some(changes));
        }
        self.call(move |db| {
            let mut found = select(&db.reader.lock(), "WHERE id = ?", [id.to_string()])?;
            if found.first().is_some_and(|(_, job)| !job.has_ended()) {
                // A new job's row is visible a moment before the job is in memory, so wait for its insert.
                let writer = db.writer.lock();
                if let Some(changes) = db.unfinished.lock().follow(id) {
                    return Ok(Some(changes));
                }
                found = select(&writer, "WHERE id = ?", [id.to_string()])?;
            }
            Ok(found.pop().map(|(_, job)| watch::channel(job).1))
        })
        .await
    }

    pub fn census(&self) -> Vec<Count> {
        self.unfinished.lock().census()
    }

    pub fn line(&self) -> Line {
        self.unfinished.lock().line()
    }

    pub fn page_and_one_more(&self, filter: Filter) -> Result<Vec<(i64, Job)>, Failure> {
        let miners = filter.miner_texts();
        let Filter { status, kind, subject, cursor, limit, .. } = filter;
        let Subject { registered_proof, sector_number, partition_index, request_id } = subject;
        let conditions = [
            ("status = ?", status.map(name)),
            ("kind = ?", kind.map(name)),
            ("miner_id IN (SELECT value FROM json_each(?))", miners.map(json)),
            ("registered_proof = ?", registered_proof.map(json)),
            ("sector_number = ?", sector_number.map(json)),
            ("partition_index = ?", partition_index.map(json)),
            ("request_id = ?", request_id.map(json)),
        ];
        // Only those that are given, since SQLite uses no index for a condition that may not apply.
        let given =
            conditions.into_iter().filter_map(|(sql, value)| Some((format!(" AND {sql}"), value?)));
        let (given, values): (String, Vec<String>) = given.unzip();
        let values = values.into_iter().map(Value::Text);
        let first = Value::Integer(cursor.unwrap_or(i64::MAX));
        let page = select(
            &self.reader.lock(),
            &format!("WHERE number <= ?{given} ORDER BY number DESC LIMIT ? + 1"),
            params_from_iter([first].into_iter().chain(values).chain([limit.into()])),
        )?;
        Ok(page.into_iter().map(|(number, job)| (number, self.current(job))).collect())
    }

    pub fn forget_ended_before(&self, time: Timestamp) -> Result<(), Failure> {
        self.writer
            .lock()
            .execute("DELETE FROM jobs WHERE ended_at < ?", [time.as_millisecond()])?;
        Ok(())
    }
}
