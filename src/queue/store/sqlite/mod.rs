//! One replica's jobs in SQLite. The methods that return a `Result` block, as does `ensure_indexes`.

mod adoption;
mod lists;
mod unfinished;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, config::DbConfig, params};
use rusqlite_migration::{M, Migrations};
use tokio::sync::watch;
use tracing::warn;
use uuid::Uuid;

use self::unfinished::Unfinished;
use super::{
    Unsuitable,
    folder::identity,
    is_intact,
    types::{
        Claimed, Count, Entry, Filter, Fingerprint, Inserted, Lease, Line, Room, decode, encode,
    },
};
use crate::queue::{
    job::{Job, name},
    reserve::Reserve,
    spool::{Fate, Spool, set_aside},
};

/// A released migration never changes. SQLite's `user_version` counts those that have run.
const MIGRATIONS: &[M] = &[M::up(include_str!("1.sql")), M::up(include_str!("2.sql"))];

/// How many jobs one statement deletes. The pages that it writes fit in the reserve's room.
const FORGOTTEN_AT_ONCE: usize = 50;

pub const FILE_NAME: &str = "jobs.sqlite";

pub struct Sqlite {
    writer: Mutex<Connection>,
    /// `reader` and `lister` are separate connections, so that no read of one job waits for a write or a
    /// list.
    reader: Mutex<Connection>,
    lister: Mutex<Connection>,
    unfinished: Mutex<Unfinished>,
    spool: Spool,
    reserve: Reserve,
    has_indexes: AtomicBool,
    /// The database's and its log's paths, with their device and inode numbers. These reveal a deleted
    /// file, which SQLite would go on writing to.
    files: [(PathBuf, (u64, u64)); 2],
}

fn has_content(path: &Path) -> io::Result<bool> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        file => Ok(file?.len() > 0),
    }
}

/// A connection that leaves the files alone when it closes, since by then they may be another store's.
fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

/// Selects jobs and their numbers. `rest` is the SQL that follows `FROM jobs`.
fn select(connection: &Connection, rest: &str, values: impl Params) -> Result<Vec<(i64, Job)>> {
    let mut query = connection.prepare_cached(&format!("SELECT number, job FROM jobs {rest}"))?;
    let rows = query
        .query_and_then(values, |row| Ok((row.get(0)?, decode(&row.get::<_, String>(1)?)?)))?;
    rows.collect()
}

fn stored(connection: &Connection, id: Uuid) -> Result<Option<Job>> {
    Ok(select(connection, "WHERE id = ?", [id.to_string()])?.pop().map(|(_, job)| job))
}

fn holder_of(connection: &Connection, fingerprint: &Fingerprint) -> Result<Option<(Job, bool)>> {
    let found = connection.query_one(
        "SELECT job, body_digest = ? FROM jobs WHERE idempotency_key = ?",
        [&fingerprint.body_digest, &fingerprint.idempotency_key],
        |row| Ok((row.get::<_, String>(0)?, row.get(1)?)),
    );
    found.optional()?.map(|(job, has_same_body)| Ok((decode(&job)?, has_same_body))).transpose()
}

impl Sqlite {
    /// Opens or creates the database. The last process's leases ended with it, so every unfinished job is
    /// queued.
    pub fn open(data_dir: &Path, spool: Spool) -> Result<Self> {
        let [path, log] = ["", "-wal"].map(|end| data_dir.join(format!("{FILE_NAME}{end}")));
        // SQLite would delete the log of an empty database, with the latest jobs in it.
        if !has_content(&path)? && has_content(&log)? {
            set_aside(data_dir, &log)?;
        }
        let reserve = Reserve::new(data_dir);
        reserve.release();
        // SQLite would make the file readable by all, and gives its log the same mode. If this fails
        // for any other cause than that the file exists, so does SQLite.
        let _ = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let mut writer = connect(&path)?;
        let version: u32 = writer.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version as usize > MIGRATIONS.len() {
            bail!(Unsuitable("a later release of proofd has written it".into()));
        }
        ensure!(!writer.is_readonly("main")?, "{FILE_NAME} is read-only");
        if version == 0 {
            // Lets deleting jobs give space back to the disk. This can be set only on a new database.
            writer.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
        }
        writer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut writer)?;
        let requeue =
            "UPDATE jobs SET status = 'queued' WHERE ended_at IS NULL AND status = 'running'";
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
        let known = |path: PathBuf| fs::metadata(&path).map(|file| (path, identity(file)));
        Ok(Self {
            writer: writer.into(),
            reader: connect(&path)?.into(),
            lister: connect(&path)?.into(),
            unfinished: unfinished.into(),
            spool,
            reserve,
            has_indexes: AtomicBool::new(false),
            files: [known(path)?, known(log)?],
        })
    }

    /// Makes the lists' indexes, unless they are there. If that fails, it is not tried again until the next start.
    pub fn ensure_indexes(&self) {
        if !self.has_indexes.swap(true, Relaxed) {
            let writer = self.writer.lock();
            if let Err(error) = lists::ensure_indexes(&writer) {
                warn!("until the next start, a list may read every job: {error}");
            }
            let _ = writer.pragma_update(None, "wal_checkpoint", "TRUNCATE");
        }
    }

    /// Closes the channels of this store's followers, once another store has taken its place.
    pub fn abandon(&self) {
        *self.unfinished.lock() = Unfinished::default();
    }

    pub fn fate(&self, id: Uuid) -> Result<Fate> {
        Ok(match self.stored(id)? {
            Some(job) if job.has_ended() => Fate::Spent,
            Some(_) => Fate::Needed,
            None => Fate::Doubtful,
        })
    }

    /// Fails unless the database and its log are still the files that this store has open.
    fn ensure_in_place(&self) -> Result<()> {
        for (index, (path, own)) in self.files.iter().enumerate() {
            let found = match fs::metadata(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                found => Some(found.with_context(|| format!("cannot read {}", path.display()))?),
            };
            // The log may be empty.
            let found = found.filter(|file| index > 0 || file.len() > 0);
            ensure!(
                found.map(identity) == Some(*own),
                "{} has been deleted, emptied or replaced: put it back, or restart the service",
                path.display()
            );
        }
        Ok(())
    }

    /// Fails if a new job would not outlast a restart, or might leave no room for the others' ends.
    pub fn check(&self) -> Result<()> {
        self.ensure_in_place()?;
        Ok(self.reserve.restore()?)
    }

    /// Tries a write. After an error, frees the reserve's disk space and tries once more.
    fn with_reserve<T>(
        &self,
        writer: &Connection,
        write: impl Fn() -> rusqlite::Result<T>,
    ) -> Result<T> {
        Ok(write().or_else(|_| {
            self.reserve.release();
            // If the checkpoint fails, the reserve's space may still be enough.
            let _ = writer.pragma_update(None, "wal_checkpoint", "TRUNCATE");
            write()
        })?)
    }

    /// A stored job with its progress, which is only in memory.
    fn current(&self, stored: Job) -> Job {
        self.follow_unfinished(stored.id).map_or(stored, |job| job.borrow().clone())
    }

    pub fn holder_of(&self, fingerprint: &Fingerprint) -> Result<Option<(Job, bool)>> {
        let earlier = holder_of(&self.reader.lock(), fingerprint)?;
        Ok(earlier.map(|(job, has_same_body)| (self.current(job), has_same_body)))
    }

    pub fn insert(&self, entry: Entry) -> Result<Inserted> {
        let Entry { job, request, spooled, fingerprint, max_waiting, .. } = entry;
        self.check()?;
        if !job.kind.is_post() {
            self.spool.ensure_room_for_post(if spooled.is_some() {
                0
            } else {
                request.len() as u64
            })?;
        }
        let keep = || self.spool.keep(job.id, &request, spooled.as_deref());
        let request = (!job.has_ended()).then(keep).transpose()?;
        let writer = self.writer.lock();
        self.ensure_in_place()?;
        if fingerprint.as_ref().map_or(Ok(None), |given| holder_of(&writer, given))?.is_some() {
            return Ok(Inserted::KeyTaken);
        }
        let waiting = self.census().iter().map(|count| count.queued).sum();
        if waiting >= max_waiting {
            return Ok(Inserted::QueueFull { waiting });
        }
        let (key, digest) =
            fingerprint.map(|given| (given.idempotency_key, given.body_digest)).unzip();
        let ended_at = job.has_ended().then(|| Timestamp::now().as_millisecond());
        writer.execute(
            "INSERT INTO jobs (job, status, ended_at, idempotency_key, body_digest)
             VALUES (?, ?, ?, ?, coalesce(?, x''))",
            params![encode(&job), name(job.status()), ended_at, key, digest],
        )?;
        if let Some(mut request) = request {
            request.disable_cleanup(true);
            self.unfinished.lock().add(job, writer.last_insert_rowid(), 0);
        }
        Ok(Inserted::New)
    }

    pub fn claim(&self, room: &Room) -> Option<Claimed> {
        self.unfinished.lock().claim(room)
    }

    pub fn start(&self, lease: Lease) {
        self.unfinished.lock().start(lease);
    }

    pub fn hand_back(&self, lease: Lease, job: &Job) {
        self.unfinished.lock().hand_back(lease, job);
    }

    /// Stores whether an unfinished job runs, and its count of starts. The write outlasts the process but
    /// is not synced: if the machine stops first, the job is queued again as it would be anyway.
    pub fn write_status(&self, id: Uuid) -> Result<()> {
        let writer = self.writer.lock();
        let Some((status, starts)) = self.unfinished.lock().status(id) else { return Ok(()) };
        let update = "UPDATE jobs SET status = ?, starts = ? WHERE id = ? AND ended_at IS NULL";
        writer.pragma_update(None, "synchronous", "NORMAL")?;
        let updated = writer.execute(update, params![name(status), starts, id.to_string()]);
        writer.pragma_update(None, "synchronous", "FULL")?;
        Ok(updated.map(drop)?)
    }

    /// Reads a job's request. The inner error says how it was lost. It counts as lost only if it is
    /// missing or changed on two readings while the store is in place: a disk that is away has lost
    /// nothing.
    pub fn request(&self, job: &Job) -> Result<Result<Vec<u8>, String>> {
        let path = self.spool.path(job.id);
        let read = || -> Result<_> {
            let loss = match fs::read(&path) {
                Ok(request) if is_intact(job, &request) => return Ok(Ok(request)),
                Ok(_) => "has changed on the disk since it was stored",
                Err(error) if error.kind() == io::ErrorKind::NotFound => "is gone",
                Err(error) => return Err(error).context(format!("cannot read {}", path.display())),
            };
            self.ensure_in_place()?;
            Ok(Err(format!("{} {loss}", path.display())))
        };
        read()?.map_or_else(|_| read(), |request| Ok(Ok(request)))
    }

    pub fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool> {
        let writer = self.writer.lock();
        if lease.is_some_and(|lease| !self.unfinished.lock().holds(lease)) {
            return Ok(false);
        }
        self.ensure_in_place()?;
        let (status, now) = (name(job.status()), Timestamp::now().as_millisecond());
        let changed = self.with_reserve(&writer, || {
            writer.execute(
                "UPDATE jobs SET job = ?, status = ?, ended_at = ? WHERE id = ? AND ended_at IS NULL",
                params![encode(job), status, now, job.id.to_string()],
            )
        })?;
        drop(writer);
        if changed > 0 {
            // If this fails, the next start deletes the file.
            let _ = fs::remove_file(self.spool.path(job.id));
        }
        Ok(changed > 0)
    }

    pub fn announce_end(&self, job: &Job) {
        self.unfinished.lock().end(job);
    }

    pub fn stored(&self, id: Uuid) -> Result<Option<Job>> {
        stored(&self.reader.lock(), id)
    }

    pub fn follow_unfinished(&self, id: Uuid) -> Option<watch::Receiver<Job>> {
        self.unfinished.lock().follow(id)
    }

    pub fn follow(&self, id: Uuid) -> Result<Option<watch::Receiver<Job>>> {
        let mut found = self.stored(id)?;
        if found.as_ref().is_some_and(|job| !job.has_ended()) {
            // A new job's row is visible a moment before the job is in memory, so wait for its insert.
            let writer = self.writer.lock();
            if let Some(changes) = self.follow_unfinished(id) {
                return Ok(Some(changes));
            }
            found = stored(&writer, id)?;
        }
        Ok(found.map(|job| watch::channel(job).1))
    }

    pub fn census(&self) -> Vec<Count> {
        self.unfinished.lock().census()
    }

    pub fn waiting(&self) -> Vec<Job> {
        self.unfinished.lock().waiting()
    }

    pub fn line(&self) -> Line {
        self.unfinished.lock().line()
    }

    pub fn page_and_one_more(&self, filter: Filter) -> Result<Vec<(i64, Job)>> {
        let page = lists::page_and_one_more(&self.lister.lock(), filter)?;
        Ok(page.into_iter().map(|(number, job)| (number, self.current(job))).collect())
    }

    /// When the latest job ended, in milliseconds of Unix time.
    pub fn latest_end(&self) -> Result<Option<i64>> {
        Ok(self.reader.lock().query_one("SELECT max(ended_at) FROM jobs", [], |row| row.get(0))?)
    }

    /// Deletes one batch of the jobs that ended before `time`, and returns whether there may be more. If
    /// the disk is short of space, also gives their pages back to it.
    pub fn forget_some_ended_before(&self, time: Timestamp) -> Result<bool> {
        let writer = self.writer.lock();
        let delete =
            "DELETE FROM jobs WHERE number IN (SELECT number FROM jobs WHERE ended_at < ? LIMIT ?)";
        let values = params![time.as_millisecond(), FORGOTTEN_AT_ONCE as i64];
        let count = self.with_reserve(&writer, || writer.execute(delete, values))?;
        if count > 0 && self.spool.ensure_room_for_post(0).is_err() {
            let vacuum = || {
                writer.pragma(None, "incremental_vacuum", 4 * FORGOTTEN_AT_ONCE as i64, |_| Ok(()))
            };
            self.with_reserve(&writer, vacuum)?;
            writer.pragma_update(None, "wal_checkpoint", "TRUNCATE")?;
        }
        Ok(count == FORGOTTEN_AT_ONCE)
    }
}
