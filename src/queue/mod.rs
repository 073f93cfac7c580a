//! The queue of jobs: storing, ranking, claiming, cancelling and ending them.
//!
//! A replica runs a job by claiming it, which gives it a lease. A single service is a fleet of one
//! replica on SQLite, and resumes its jobs after a restart by claiming them again. Replicas know
//! nothing of each other: whatever they must agree on is one statement in the database.

mod claim;
mod claiming;
mod class;
mod job;
mod offer;
mod posts;
mod rank;
mod repeats;
mod reserve;
mod retention;
mod setbacks;
mod spool;
mod store;
mod upkeep;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::Rng;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::{Instrument, warn};
use uuid::Uuid;

pub use self::{
    claim::Claim,
    claiming::Claimant,
    class::Class,
    job::{Job, JobState, JobStatus, Progress, Timings, key_name, ms, name},
    offer::{Offer, OfferedKey},
    rank::Rank,
    repeats::{Idempotency, RepeatRule, Submitted},
    spool::{Spool, SpoolFile},
    store::{Entry, Filter, Fingerprint, Postgres, Store, checksum},
};
use self::{
    claim::ClaimRecord,
    posts::Posts,
    rank::Ageing,
    setbacks::Setbacks,
    store::{Count, Lease},
};
use crate::{
    filecoin::Circuit,
    health::{Dependency, Fault},
};

/// How long a cancellation waits for its end to be stored.
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);
/// The pause between attempts to use a store that has a fault.
const STORE_PAUSE: Duration = Duration::from_secs(1);

/// One replica's view of the queue.
pub struct Queue {
    pub store: Store,
    pub posts: Posts,
    /// Called for each job that this replica ends, before any client sees the end.
    on_end: Box<dyn Fn(&Job) + Send + Sync>,
    /// The jobs that this replica has claimed.
    held: Mutex<HashMap<Uuid, ClaimRecord>>,
    setbacks: Setbacks,
    ageing: Mutex<Ageing>,
    /// When the database was last asked for an overdue job. A round of claims holds this lock.
    last_overdue_claim: tokio::sync::Mutex<Instant>,
    job_queued: Notify,
    claim_dropped: Notify,
    /// Wakes the loop that claims PoSts from memory.
    posts_changed: Notify,
    renewal_wanted: Notify,
}

/// Varies a period at random, so that replicas which started together do not all ask at once.
fn jittered(period: Duration) -> Duration {
    period.mul_f64(rand::thread_rng().gen_range(0.5..1.5))
}

impl Queue {
    /// Makes the queue and starts its upkeep, which runs for as long as the runtime does.
    pub fn start(store: Store, on_end: impl Fn(&Job) + Send + Sync + 'static) -> Arc<Self> {
        let queue = Arc::new(Self {
            store,
            on_end: Box::new(on_end),
            held: Mutex::default(),
            posts: Posts::default(),
            setbacks: Setbacks::default(),
            posts_changed: Notify::new(),
            ageing: Mutex::default(),
            last_overdue_claim: Instant::now().into(),
            job_queued: Notify::new(),
            claim_dropped: Notify::new(),
            renewal_wanted: Notify::new(),
        });
        tokio::spawn(queue.clone().keep_in_touch());
        queue
    }

    /// How often leases are renewed, and an idle replica looks for jobs.
    fn tick(&self) -> Duration {
        (self.store.lease_time() / 10).min(Duration::from_secs(1))
    }

    /// Whether a job that this replica cannot prove may be proved by another.
    pub fn has_other_replicas(&self) -> bool {
        self.store.shared().is_some()
    }

    /// How many jobs run in this process.
    pub fn running_here(&self) -> usize {
        self.held
            .lock()
            .values()
            .filter(|held| held.job.borrow().status() == JobStatus::Running)
            .count()
    }

    /// The setback of a job that this replica holds, such as the fault that keeps its end from being stored.
    pub fn setback_of_held(&self, id: Uuid) -> Option<Fault> {
        self.held.lock().get(&id)?.job.borrow().setback.clone()
    }

    /// Counts the jobs that have not ended, by kind, including the PoSts that are only in memory.
    pub fn census(&self) -> Vec<Count> {
        let mut census = self.store.census();
        for job in self.posts.volatile().iter().filter(|job| !job.has_ended()) {
            if census.iter().all(|count| count.kind != job.kind) {
                census.push(Count { kind: job.kind, queued: 0, running: 0 });
            }
            for count in census.iter_mut().filter(|count| count.kind == job.kind) {
                *if job.status() == JobStatus::Queued {
                    &mut count.queued
                } else {
                    &mut count.running
                } += 1;
            }
        }
        census
    }

    /// The waiting jobs that no other replica can take: a single service's, and the volatile PoSts.
    pub fn waiting_here(&self) -> Vec<Job> {
        let posts =
            self.posts.volatile().into_iter().filter(|job| job.status() == JobStatus::Queued);
        self.store.waiting_here().into_iter().chain(posts).collect()
    }

    /// The circuits of the PoSts among [`Self::waiting_here`].
    pub fn posts_waiting_here(&self) -> Vec<Circuit> {
        let posts = self.waiting_here().into_iter().filter(|job| job.kind.is_post());
        posts.filter_map(|job| job.circuit()).collect()
    }

    /// In a fleet, how many waiting jobs no replica can take, for each key.
    pub fn stranded_in_fleet(&self) -> BTreeMap<String, usize> {
        self.store.shared().map(|db| db.last_survey.lock().stranded.clone()).unwrap_or_default()
    }

    /// Whether a replica of the fleet has lately said that it can prove with this key.
    pub fn fleet_offers(&self, key: &str) -> bool {
        self.store
            .shared()
            .is_some_and(|db| db.last_survey.lock().offered.iter().any(|at| at == key))
    }

    /// Watches a job's changes. They stop at its end, or earlier if the store has been replaced.
    pub async fn follow(&self, id: Uuid) -> Result<Option<watch::Receiver<Job>>, Fault> {
        match self.posts.follow(id) {
            Some(changes) => Ok(Some(changes)),
            None => self.store.follow(id).await,
        }
    }

    /// The job, as soon as it has ended or `wait` is up.
    pub async fn job(&self, id: Uuid, wait: Duration) -> Result<Option<Job>, Fault> {
        let start = Instant::now();
        loop {
            let Some(mut job) = self.follow(id).await? else { return Ok(None) };
            let left = wait.saturating_sub(start.elapsed());
            if !matches!(timeout(left, job.wait_for(Job::has_ended)).await, Ok(Err(_)))
                || left.is_zero()
            {
                return Ok(Some(job.borrow().clone()));
            }
            sleep(left.min(STORE_PAUSE)).await;
        }
    }

    /// Stops this replica's work on a job, if it holds the job, and returns once the claim is dropped.
    async fn stop_holder(&self, id: Uuid) {
        let held = self.held.lock().get(&id).map(|held| (held.lost.clone(), held.dropped.clone()));
        if let Some((lost, dropped)) = held {
            lost.cancel();
            dropped.cancelled().await;
        }
    }

    /// Cancels a job, unless it has ended already, and returns it. The replica that holds the job loses
    /// its lease, and stops. If that is this replica, it has stopped when this returns.
    pub async fn cancel(self: &Arc<Self>, id: Uuid) -> Result<Option<Job>, Fault> {
        let job = match self.job(id, Duration::ZERO).await? {
            Some(job) if !job.has_ended() => job,
            ended_or_missing => return Ok(ended_or_missing),
        };
        let queue = self.clone();
        // Spawned, so that the job also ends if the caller hangs up.
        let cancel = tokio::spawn(
            async move {
                queue.end(job, JobState::Cancelled, None, drop).await;
                queue.stop_holder(id).await;
            }
            .in_current_span(),
        );
        let start = Instant::now();
        let _ = timeout(CANCEL_PATIENCE, cancel).await;
        // If the job has just ended otherwise, that end may not be announced yet.
        match self.job(id, CANCEL_PATIENCE.saturating_sub(start.elapsed())).await? {
            Some(job) if !job.has_ended() => Err(self
                .store
                .fault()
                .unwrap_or_else(|| Dependency::DataDisk.fault("the job's end is not stored yet"))),
            job => Ok(job),
        }
    }

    /// Ends a job, and returns it unless it had ended already or the lease is lost.
    ///
    /// Nobody sees a sealing job's end before it is stored, however long that takes, since after a crash
    /// the job could end differently. Meanwhile `waits` is called with each fault that delays it.
    async fn end(
        self: &Arc<Self>,
        unended: Job,
        state: JobState,
        lease: Option<Lease>,
        waits: impl Fn(Fault),
    ) -> Option<Job> {
        let mut job = Job { state, setback: None, is_volatile: false, ..unended.clone() };
        job.timings.total_ms = job.age_ms();
        self.setbacks.forget(job.id);
        if job.kind.is_post() {
            return self.end_post(&unended, job).await;
        }
        for attempt in 0u64.. {
            match self.store.end(&job, lease).await {
                Ok(true) => break,
                // An attempt that got no answer may have stored the end after all.
                Ok(false) if attempt > 0 => match self.store.stored(job.id).await {
                    Ok(Some(stored)) if stored.has_ended() => {
                        job = stored;
                        break;
                    }
                    Ok(_) => return None,
                    Err(_) => {}
                },
                Ok(false) => return None,
                Err(fault) => {
                    if attempt.is_multiple_of(60) {
                        warn!(job = %job.id, "its end waits to be stored: {fault}");
                    }
                    waits(fault);
                }
            }
            sleep(STORE_PAUSE).await;
        }
        (self.on_end)(&job);
        self.store.announce_end(&job);
        Some(job)
    }
}
