//! The queue of jobs: storing, ranking, claiming, cancelling and ending them.
//!
//! A replica runs a job by claiming it, which gives it a lease. A single service is a fleet of one
//! replica on SQLite, and resumes its jobs after a restart by claiming them again. Replicas know
//! nothing of each other: whatever they must agree on is one statement in the database.

mod claim;
mod job;
mod offer;
mod rank;
mod reserve;
mod spool;
mod store;
mod upkeep;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::Rng;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{Instrument, warn};
use uuid::Uuid;

use self::{claim::Held, rank::Ageing, store::Lease};
pub use self::{
    claim::{Claim, Claimant},
    job::{Job, JobStatus, Progress, State, Timings, ms, name},
    offer::{Offer, OfferedKey},
    rank::{Class, Level, Rank},
    store::{Entry, Filter, Fingerprint, Inserted, Postgres, Store},
};
use crate::failure::Failure;

/// How long a cancellation waits for its end to be stored.
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

/// One replica's view of the queue.
pub struct Queue {
    pub store: Store,
    /// Called for each job that this replica ends, before any client sees the end.
    on_end: Box<dyn Fn(&Job) + Send + Sync>,
    /// The jobs that this replica has claimed.
    held: Mutex<HashMap<Uuid, Held>>,
    /// The jobs that failed here and were left to other replicas, and when.
    given_up: Mutex<HashMap<Uuid, Instant>>,
    ageing: Mutex<Ageing>,
    /// When the database was last asked for an overdue job. A round of claims holds this lock.
    last_overdue_claim: tokio::sync::Mutex<Instant>,
    job_queued: Notify,
    claim_dropped: Notify,
    renewal_wanted: Notify,
}

/// Varies a period at random, so that replicas which started together do not all ask at once.
fn jittered(period: Duration) -> Duration {
    period.mul_f64(rand::thread_rng().gen_range(0.5..1.5))
}

impl Queue {
    /// Also starts the queue's upkeep, which runs for as long as the runtime does.
    pub fn start(store: Store, on_end: impl Fn(&Job) + Send + Sync + 'static) -> Arc<Self> {
        let queue = Arc::new(Self {
            store,
            on_end: Box::new(on_end),
            held: Mutex::default(),
            given_up: Mutex::default(),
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

    /// The job, as soon as it has ended or `wait` is up.
    pub async fn job(&self, id: Uuid, wait: Duration) -> Result<Option<Job>, Failure> {
        let Some(mut job) = self.store.follow(id).await? else { return Ok(None) };
        let _ = timeout(wait, job.wait_for(Job::has_ended)).await;
        Ok(Some(job.borrow().clone()))
    }

    /// Ends a job, unless it has ended already, and returns it. The replica that holds the job loses
    /// its lease, and stops. If that is this replica, it has stopped when this returns.
    pub async fn cancel(self: &Arc<Self>, id: Uuid) -> Result<Option<Job>, Failure> {
        let job = match self.job(id, Duration::ZERO).await? {
            Some(job) if !job.has_ended() => job,
            ended_or_missing => return Ok(ended_or_missing),
        };
        let queue = self.clone();
        // A task of its own, so that the job also ends if the caller hangs up.
        let cancel = tokio::spawn(
            async move {
                queue.end(job, State::Cancelled, None).await;
                let held = queue
                    .held
                    .lock()
                    .get(&id)
                    .map(|held| (held.lost.clone(), held.dropped.clone()));
                if let Some((lost, dropped)) = held {
                    lost.cancel();
                    dropped.cancelled().await;
                }
            }
            .in_current_span(),
        );
        let start = Instant::now();
        let _ = timeout(CANCEL_PATIENCE, cancel).await;
        // If the job has just ended otherwise, that end may not be announced yet.
        match self.job(id, CANCEL_PATIENCE.saturating_sub(start.elapsed())).await? {
            Some(job) if !job.has_ended() => {
                Err(Failure::Storage("the job's end is not stored yet".into()))
            }
            job => Ok(job),
        }
    }

    /// Stores a job's end, however long that takes, and returns the job unless it had ended already
    /// or the lease is lost. Nobody sees an end before it is stored, since after a crash the job could
    /// end otherwise.
    async fn end(&self, mut job: Job, state: State, lease: Option<Lease>) -> Option<Job> {
        const PAUSE: Duration = Duration::from_secs(1);
        (job.state, job.timings.total_ms) = (state, job.age_ms());
        for attempt in 0u64.. {
            match self.store.end(&job, lease).await {
                Ok(true) => break,
                Ok(false) => return None,
                Err(failure) if attempt.is_multiple_of(60) => {
                    warn!(job = %job.id, "its end waits to be stored: {failure}")
                }
                Err(_) => {}
            }
            sleep(PAUSE).await;
        }
        (self.on_end)(&job);
        self.store.announce_end(&job);
        Some(job)
    }
}
