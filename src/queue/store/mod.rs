//! Jobs, their requests and their results: in SQLite and a spool folder for one replica, or in
//! PostgreSQL for several. What a method has written survives a crash of the machine.

mod folder;
mod postgres;
mod sqlite;
#[cfg(test)]
mod suite;
mod types;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use flate2::Crc;
use jiff::Timestamp;
use tokio::{
    sync::{Semaphore, watch},
    time::sleep,
};
use uuid::Uuid;

use self::{folder::DataFolder, sqlite::Sqlite};
pub use self::{
    postgres::{Notice, Postgres},
    types::{Claimed, Count, Entry, Filter, Fingerprint, Inserted, Lease, Line, Room, WantedJobs},
};
use super::{job::Job, spool::Spool};
use crate::{
    failure::{Failure, JobError},
    health::{Dependency, Disk, Fault, compute},
};

/// A call to the data folder's disk that takes longer than this counts as a hang.
const DISK_LIMIT: Duration = Duration::from_secs(10);

/// The error for a store that waiting will not make usable. The service does not start with one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unsuitable(String);

pub struct Store {
    pub spool: Spool,
    /// The data folder's disk. A fleet's replica needs it only for bodies that it has no memory for.
    pub disk: Arc<Disk>,
    folder: Arc<DataFolder>,
    postgres: Option<Postgres>,
    /// Lets one list run at a time, so that lists leave threads and connections for the jobs.
    listing: Semaphore,
}

/// A request's CRC-32, as a job keeps it.
pub fn checksum(request: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(request);
    crc.sum()
}

fn is_intact(job: &Job, request: &[u8]) -> bool {
    job.body_checksum.is_none_or(|stored| stored == checksum(request))
}

impl Store {
    /// Takes the data folder for this process. Without `postgres`, the jobs are in that folder. If
    /// its disk has a fault, the store has that fault until a later probe can open it.
    pub async fn open(data_dir: &Path, postgres: Option<Postgres>) -> Result<Self> {
        let disk = Disk::new(Dependency::DataDisk, DISK_LIMIT)?;
        let spool = Spool::new(data_dir, disk.clone());
        let folder = Arc::new(DataFolder::new(data_dir, spool.clone(), postgres.is_none()));
        let own = folder.clone();
        if let Ok(Err(error)) = disk.call(0, move || Ok(own.open())).await
            && error.is::<Unsuitable>()
        {
            return Err(anyhow!("cannot use the data folder {error:#}"));
        }
        let store = Self { spool, disk, folder, postgres, listing: Semaphore::new(1) };
        store.probe_disk().await;
        Ok(store)
    }

    /// Brings the data disk's state up to date.
    pub(super) async fn probe_disk(&self) {
        let folder = self.folder.clone();
        self.disk.probe(move || folder.probe()).await;
    }

    /// Why jobs cannot be stored, if they cannot.
    pub fn fault(&self) -> Option<Fault> {
        self.shared().map_or_else(|| self.disk.fault(), |db| db.health.fault())
    }

    /// The store's fault, if it is so bad that no write is even tried. A disk that is only full still
    /// takes jobs' ends.
    pub fn hang(&self) -> Option<Fault> {
        self.shared().map_or_else(|| self.disk.hang(), |db| db.health.fault())
    }

    /// The database, if other replicas may use it too.
    pub(super) fn shared(&self) -> Option<&Postgres> {
        self.postgres.as_ref()
    }

    /// What a fleet calls this replica.
    pub fn replica_name(&self) -> Option<&str> {
        self.shared().map(|db| &*db.replica_name)
    }

    /// Periodically publishes the result of `report` to the fleet. Returns at once for a single service,
    /// and never in a fleet.
    pub async fn keep_reporting(&self, report: impl Fn() -> String) {
        let Some(db) = self.shared() else { return };
        loop {
            // An error is ignored, since the queue's survey reports outages.
            let _ = db.report(&report()).await;
            sleep(db.lease / 3).await;
        }
    }

    /// Removes this replica from the fleet's list as it stops. It would otherwise stay listed for a
    /// lease's time.
    pub async fn withdraw_report(&self) -> Result<(), Fault> {
        let Some(db) = self.shared() else { return Ok(()) };
        db.withdraw_report().await
    }

    /// The latest report of each replica of a fleet, and whether it is this replica's.
    pub async fn reports(&self) -> Result<Vec<(String, bool)>, Fault> {
        let Some(db) = self.shared() else { return Ok(Vec::new()) };
        db.reports().await
    }

    /// Runs a method of the SQLite store on the disk's threads. `bytes` is about how much it reads or writes.
    async fn sqlite<T: Send + 'static>(
        &self,
        bytes: u64,
        method: impl FnOnce(&Sqlite) -> Result<T> + Send + 'static,
    ) -> Result<T, Fault> {
        let Some(db) = self.folder.sqlite() else {
            return Err(self
                .disk
                .fault()
                .unwrap_or_else(|| Dependency::DataDisk.fault("it is not open")));
        };
        self.disk.call(bytes, move || method(&db)).await
    }

    /// How long a claim lasts without being renewed. On SQLite it lasts as long as the process.
    pub(super) fn lease_time(&self) -> Duration {
        self.shared().map_or(Duration::MAX, |db| db.lease)
    }

    /// The job that has this idempotency key, and whether it has this body too.
    pub(super) async fn holder_of(
        &self,
        fingerprint: Fingerprint,
    ) -> Result<Option<(Job, bool)>, Fault> {
        match self.shared() {
            Some(db) => db.holder_of(&fingerprint).await,
            None => self.sqlite(0, move |db| db.holder_of(&fingerprint)).await,
        }
    }

    /// Stores a new job and its request.
    pub async fn insert(&self, entry: Entry) -> Result<Inserted, Fault> {
        if let Some(db) = self.shared() {
            return db.insert(&entry).await;
        }
        let inserted = self.sqlite(entry.request.len() as u64, move |db| db.insert(entry)).await;
        if inserted.is_err() && self.disk.fault().is_none() {
            self.probe_disk().await;
        }
        inserted
    }

    /// Leases the first job, by rank, that nobody holds and that `room` takes.
    pub(super) async fn claim(&self, room: &Room) -> Result<Option<Claimed>, Fault> {
        if let Some(fault) = self.hang() {
            return Err(fault);
        }
        match self.shared() {
            Some(db) => db.claim(room).await,
            None => Ok(self.folder.sqlite().and_then(|db| db.claim(room))),
        }
    }

    /// Stores that a claimed job has started. In PostgreSQL, its claim has done that.
    pub(super) async fn start(&self, lease: Lease) -> Result<(), Fault> {
        let Some(db) = self.folder.sqlite() else { return Ok(()) };
        db.start(lease);
        self.sqlite(0, move |db| db.write_status(lease.id)).await
    }

    /// A claimed job's request.
    pub(super) async fn request(&self, job: &Job) -> Result<Bytes, JobError> {
        let own = job.clone();
        let read = match self.shared() {
            Some(db) => {
                let request = db.download(job).await?;
                let intact =
                    compute(move || request.filter(|request| is_intact(&own, request))).await?;
                intact.ok_or_else(|| "the database has lost or changed the job's request".into())
            }
            None => self.sqlite(job.body_bytes, move |db| db.request(&own)).await?,
        };
        Ok(read.map_err(Failure::RequestLost)?.into())
    }

    /// Queues a job again as `job`, in its old place, if the lease holds. This claim then does not count
    /// as a start.
    pub(super) async fn hand_back(&self, lease: Lease, job: &Job) -> Result<(), Fault> {
        match self.shared() {
            Some(db) => db.hand_back(lease, job).await,
            None => {
                self.folder.sqlite().inspect(|db| db.hand_back(lease, job));
                self.sqlite(0, move |db| db.write_status(lease.id)).await
            }
        }
    }

    /// Stores how a job ended, and drops its request. Returns false, and stores nothing, if it has
    /// ended already or the lease is lost. With no lease, it ends the job whoever holds it.
    pub(super) async fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool, Fault> {
        let own = job.clone();
        match self.shared() {
            Some(db) => db.end(job, lease).await,
            None => self.sqlite(0, move |db| db.end(&own, lease)).await,
        }
    }

    /// Tells this process's followers of a job about its end.
    pub(super) fn announce_end(&self, job: &Job) {
        match self.shared() {
            Some(db) => db.announce_end(job),
            None => drop(self.folder.sqlite().inspect(|db| db.announce_end(job))),
        }
    }

    /// A job as the database has it, which may lack its latest progress.
    pub(super) async fn stored(&self, id: Uuid) -> Result<Option<Job>, Fault> {
        match self.shared() {
            Some(db) => Ok(db.get(&[id]).await?.pop()),
            None => self.sqlite(0, move |db| db.stored(id)).await,
        }
    }

    /// The job and its changes, the last of which is its end.
    pub(super) async fn follow(&self, id: Uuid) -> Result<Option<watch::Receiver<Job>>, Fault> {
        if let Some(db) = self.shared() {
            return db.follow(id).await;
        }
        match self.folder.sqlite().and_then(|db| db.follow_unfinished(id)) {
            Some(changes) => Ok(Some(changes)),
            None => self.sqlite(0, move |db| db.follow(id)).await,
        }
    }

    /// A page of jobs, and the cursor of the next if there is one.
    pub async fn list(&self, filter: Filter) -> Result<(Vec<Job>, Option<i64>), Fault> {
        let (limit, _permit) = (usize::from(filter.limit), self.listing.acquire().await);
        let mut page = match self.shared() {
            Some(db) => db.page_and_one_more(filter).await?,
            None => self.sqlite(0, move |db| db.page_and_one_more(filter)).await?,
        };
        let next = page.get(limit).map(|&(number, _)| number);
        page.truncate(limit);
        Ok((page.into_iter().map(|(_, job)| job).collect(), next))
    }

    /// Counts the jobs that have not ended, by kind. In a fleet, the counts are a few seconds old.
    pub(super) fn census(&self) -> Vec<Count> {
        match self.shared() {
            Some(db) => db.last_survey.lock().census.clone(),
            None => self.folder.sqlite().map(|db| db.census()).unwrap_or_default(),
        }
    }

    /// A single service's waiting jobs. Empty in a fleet, whose jobs are too many to hold in memory.
    pub(super) fn waiting_here(&self) -> Vec<Job> {
        self.folder.sqlite().map(|db| db.waiting()).unwrap_or_default()
    }

    /// The waiting jobs, in order of rank. In a fleet the list is up to a second old, and has only the
    /// first ten thousand.
    pub async fn line(&self) -> Result<Line, Fault> {
        match self.shared() {
            Some(db) => db.line().await,
            None => Ok(self.folder.sqlite().map(|db| db.line()).unwrap_or_default()),
        }
    }

    /// The current time by the clock that stamps jobs' ends, and the time of the latest end.
    pub(super) async fn clock(&self) -> Result<(Timestamp, Option<Timestamp>), Fault> {
        let (now, latest_end) = match self.shared() {
            Some(db) => db.clock().await?,
            None => {
                self.sqlite(0, |db| Ok((Timestamp::now().as_millisecond(), db.latest_end()?)))
                    .await?
            }
        };
        let time = |ms: i64| Timestamp::from_millisecond(ms).unwrap_or(Timestamp::MAX);
        Ok((time(now), latest_end.map(time)))
    }

    /// Deletes the jobs that ended before `time`, in batches, so that no other job waits long for the store.
    pub(super) async fn forget_ended_before(&self, time: Timestamp) -> Result<(), Fault> {
        match self.shared() {
            Some(db) => db.forget_ended_before(time).await,
            None => {
                while self.sqlite(0, move |db| db.forget_some_ended_before(time)).await? {}
                Ok(())
            }
        }
    }
}
