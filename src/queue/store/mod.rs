//! Jobs, their requests and their results: in SQLite and a spool folder for one replica, or in
//! PostgreSQL for several. What a method has written survives a crash of the machine.

mod postgres;
mod sqlite;
#[cfg(test)]
mod suite;
mod types;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tokio::sync::watch;
use uuid::Uuid;

use self::sqlite::Sqlite;
pub use self::{
    postgres::{Notice, Postgres},
    types::{Claimed, Count, Entry, Filter, Fingerprint, Inserted, Lease, Line, Room, Want},
};
use super::{
    job::Job,
    rank::Class,
    spool::{Fate, Spool},
};
use crate::failure::Failure;

enum Database {
    Sqlite(Arc<Sqlite>),
    Postgres(Postgres),
}

pub struct Store {
    pub spool: Spool,
    database: Database,
    _lock: File,
}

impl Store {
    /// Takes the data folder for this process. Without `postgres`, the jobs are in that folder.
    pub fn open(data_dir: &Path, postgres: Option<Postgres>) -> Result<Self> {
        let attempt = || -> Result<Self> {
            fs::create_dir_all(data_dir)?;
            let lock = File::open(data_dir)?;
            lock.try_lock().context("another proofd is using it")?;
            let (spool, database) = match postgres {
                None => {
                    let sqlite = Sqlite::open(data_dir)?;
                    (Spool::open(data_dir, |id| sqlite.fate(id))?, Database::Sqlite(sqlite.into()))
                }
                Some(postgres) => {
                    let own =
                        data_dir.join(sqlite::FILE_NAME).exists().then(|| Sqlite::open(data_dir));
                    let counts = own.transpose()?.map(|own| own.census()).unwrap_or_default();
                    let left: usize = counts.iter().map(|count| count.queued).sum();
                    ensure!(
                        left == 0,
                        "{left} of its own jobs have not ended: serve without --database-url until they have, or choose another --data-dir"
                    );
                    // A replica's spool has only copies.
                    (Spool::open(data_dir, |_| Ok(Fate::Spent))?, Database::Postgres(postgres))
                }
            };
            Ok(Self { spool, database, _lock: lock })
        };
        attempt().with_context(|| format!("cannot use the data folder {}", data_dir.display()))
    }

    /// The database, if other replicas may use it too.
    pub(super) fn shared(&self) -> Option<&Postgres> {
        match &self.database {
            Database::Sqlite(_) => None,
            Database::Postgres(db) => Some(db),
        }
    }

    /// How long a claim lasts without being renewed. On SQLite it lasts as long as the process.
    pub(super) fn lease_time(&self) -> Duration {
        self.shared().map_or(Duration::MAX, |db| db.lease)
    }

    /// The job that this submission has already made.
    pub async fn repeated(&self, fingerprint: Fingerprint) -> Result<Option<Job>, Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.repeated(&fingerprint)).await,
            Database::Postgres(db) => db.repeated(&fingerprint).await,
        }
    }

    /// Stores a new job and its request.
    pub async fn insert(&self, entry: Entry) -> Result<Inserted, Failure> {
        let spool = self.spool.clone();
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.insert(entry, &spool)).await,
            Database::Postgres(db) => db.insert(&entry).await,
        }
    }

    /// Leases the first job, by rank, that nobody holds. PostgreSQL passes over those that `room`
    /// leaves to other replicas. SQLite has no other replica, so it passes over only the classes below `least`.
    pub(super) async fn claim(
        &self,
        least: Class,
        room: impl FnOnce() -> Room,
    ) -> Result<Option<Claimed>, Failure> {
        match &self.database {
            Database::Sqlite(db) => Ok(db.claim(least)),
            Database::Postgres(db) => db.claim(&room()).await,
        }
    }

    /// Stores that a claimed job has started. In PostgreSQL, its claim has done that.
    pub(super) async fn start(&self, lease: Lease) -> Result<(), Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.start(lease)).await,
            Database::Postgres(_) => Ok(()),
        }
    }

    /// The file that holds a claimed job's request, until the job ends or is handed back.
    pub(super) async fn request(&self, job: &Job) -> Result<PathBuf, Failure> {
        let path = self.spool.path(job.id);
        if let Database::Postgres(db) = &self.database {
            self.spool.restore().map_err(Failure::storage)?;
            db.download(job, &path).await?;
        }
        Ok(path)
    }

    /// Queues a job again, in its old place, if the lease holds.
    pub(super) async fn hand_back(
        &self,
        lease: Lease,
        counts_as_start: bool,
    ) -> Result<(), Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.hand_back(lease, counts_as_start)).await,
            Database::Postgres(db) => {
                self.spool.discard(lease.id).await;
                db.hand_back(lease, counts_as_start).await
            }
        }
    }

    /// Stores how a job ended, and drops its request. Returns false, and stores nothing, if it has
    /// ended already or the lease is lost. With no lease, it ends the job whoever holds it.
    pub(super) async fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool, Failure> {
        let own = job.clone();
        let ended = match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.end(&own, lease)).await?,
            Database::Postgres(db) => db.end(job, lease).await?,
        };
        // A lost lease takes a replica's copy of the request with it, but never the only copy.
        if ended || self.shared().is_some() {
            self.spool.discard(job.id).await;
        }
        Ok(ended)
    }

    /// Tells this process's followers of a job about the end that [`Self::end`] has stored.
    pub(super) fn announce_end(&self, job: &Job) {
        match &self.database {
            Database::Sqlite(db) => db.announce_end(job),
            Database::Postgres(db) => db.refresh_soon(job.id),
        }
    }

    /// The job and its changes, the last of which is its end.
    pub async fn follow(&self, id: Uuid) -> Result<Option<watch::Receiver<Job>>, Failure> {
        match &self.database {
            Database::Sqlite(db) => db.follow(id).await,
            Database::Postgres(db) => db.follow(id).await,
        }
    }

    /// A page of jobs, and the cursor of the next if there is one.
    pub async fn list(&self, filter: Filter) -> Result<(Vec<Job>, Option<i64>), Failure> {
        let limit = usize::from(filter.limit);
        let mut page = match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.page_and_one_more(filter)).await?,
            Database::Postgres(db) => db.page_and_one_more(filter).await?,
        };
        let next = page.get(limit).map(|&(number, _)| number);
        page.truncate(limit);
        Ok((page.into_iter().map(|(_, job)| job).collect(), next))
    }

    /// The jobs that have not ended. In a fleet, the counts are a few seconds old.
    pub fn census(&self) -> Vec<Count> {
        match &self.database {
            Database::Sqlite(db) => db.census(),
            Database::Postgres(db) => db.last_survey.lock().census.clone(),
        }
    }

    /// In a fleet it is up to a second old, and has only the first ten thousand.
    pub async fn line(&self) -> Result<Line, Failure> {
        match &self.database {
            Database::Sqlite(db) => Ok(db.line()),
            Database::Postgres(db) => db.line().await,
        }
    }

    /// For each key, the waiting jobs that no replica of the fleet can take.
    pub fn stranded(&self) -> BTreeMap<String, usize> {
        self.shared().map(|db| db.last_survey.lock().stranded.clone()).unwrap_or_default()
    }

    /// Why no job could be stored at the last look, if none could.
    pub fn outage(&self) -> Option<Failure> {
        match &self.database {
            Database::Sqlite(db) => db.outage.lock().clone(),
            Database::Postgres(db) => db.last_survey.lock().outage.clone(),
        }
    }

    /// Takes that look at SQLite. A fleet's survey takes it at PostgreSQL.
    pub(super) async fn check(&self) {
        if let Database::Sqlite(db) = &self.database {
            let _noted = db.call(Sqlite::check).await;
        }
    }

    pub(super) async fn forget_ended_before(&self, time: Timestamp) -> Result<(), Failure> {
        match &self.database {
            Database::Sqlite(db) => db.call(move |db| db.forget_ended_before(time)).await,
            Database::Postgres(db) => db.forget_ended_before(time).await,
        }
    }
}
