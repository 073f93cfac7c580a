//! A claim on a job, and what its holder can do with the job.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::warn;
use uuid::Uuid;

use super::{
    Queue, STORE_PAUSE,
    job::{Job, JobState},
    rank::Rank,
    store::{Claimed, Lease},
};
use crate::{
    failure::{Failure, JobError},
    health::{Dependency, Fault},
};

/// A job fails after this many starts. One that brings the service down would otherwise do so after every
/// restart.
const MAX_STARTS: u32 = 10;
/// From this start on, a job first waits, [`DOUBT_STEP`] longer each time. A service that keeps dying for
/// another cause then dies while the job is not running, and the job is not blamed.
const FIRST_DOUBTED_START: u32 = 4;
const DOUBT_STEP: Duration = Duration::from_secs(10);

/// The queue's record of a [`Claim`].
#[derive(Clone)]
pub(super) struct ClaimRecord {
    pub lease: Option<Lease>,
    pub job: watch::Receiver<Job>,
    pub lost: CancellationToken,
    /// Cancelled when the claim is dropped.
    pub dropped: CancellationToken,
    pub rank: Rank,
    pub host_bytes: u64,
}

/// A job that this replica holds. Its lease is renewed until the claim is dropped.
pub struct Claim {
    queue: Arc<Queue>,
    id: Uuid,
    /// `None` for a PoSt that is claimed from memory.
    lease: Option<Lease>,
    job: watch::Sender<Job>,
    pub rank: Rank,
    /// Cancelled when the job is cancelled, or has passed to another replica.
    pub lost: CancellationToken,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(held) = self.queue.held.lock().remove(&self.id) {
            held.dropped.cancel();
        }
        self.queue.claim_dropped.notify_one();
        self.queue.posts_changed.notify_one();
    }
}

impl Claim {
    /// Registers a claim. Returns `None` if this replica holds the job already, as when a PoSt is claimed
    /// both from memory and from the store.
    pub(super) fn new(queue: &Arc<Queue>, claimed: Claimed) -> Option<Self> {
        let Claimed { job, lease, arrival, host_bytes } = claimed;
        let (id, rank) = (job.borrow().id, Rank::of(&job.borrow(), arrival));
        let lost = CancellationToken::new();
        let mut all = queue.held.lock();
        if let Some(held) = all.get_mut(&id) {
            held.lease = held.lease.or(lease);
            return None;
        }
        let (changes, dropped) = (job.subscribe(), CancellationToken::new());
        all.insert(
            id,
            ClaimRecord {
                lease,
                job: changes,
                lost: lost.clone(),
                dropped,
                rank: rank.clone(),
                host_bytes,
            },
        );
        drop(all);
        // A cancellation between the store's claim and this registration found no holder to stop.
        if job.borrow().has_ended() {
            lost.cancel();
        }
        Some(Self { queue: queue.clone(), id, lease, job, rank, lost })
    }

    pub fn job(&self) -> Job {
        self.job.borrow().clone()
    }

    /// How many times the job has been started, this time included. Starts that were handed back do not
    /// count.
    pub fn starts(&self) -> u32 {
        self.lease.map_or(1, |lease| lease.starts)
    }

    /// Records progress. A job that has been cancelled meanwhile stays as it ended.
    pub fn update(&self, change: impl FnOnce(&mut Job)) {
        self.job.send_if_modified(|job| {
            let goes_on = !job.has_ended();
            if goes_on {
                change(job);
            }
            goes_on
        });
    }

    /// How long the job is to wait before this start, if the service has often died under it.
    fn doubt(&self) -> Option<Duration> {
        let steps = self.starts().checked_sub(FIRST_DOUBTED_START)?;
        (!self.queue.setbacks.has(self.id)).then_some(DOUBT_STEP * (steps + 1))
    }

    /// Marks the job as running, unless the service has died under it too often.
    pub async fn start(&self) -> Result<(), JobError> {
        let why =
            || format!("the service stopped {} times while it ran this job", self.starts() - 1);
        if self.starts() > MAX_STARTS {
            return Err(Failure::Deadly(why()).into());
        }
        if self.doubt().is_some() {
            return Err(Dependency::Host.fault(why()).into());
        }
        self.update(|job| {
            (job.state, job.timings.queued_ms, job.setback) =
                (JobState::Running, job.age_ms(), None);
            job.replica = self.queue.store.replica_name().map(Into::into);
        });
        let Some(lease) = self.lease else { return Ok(()) };
        let queue = self.queue.clone();
        let stored = tokio::spawn(async move { queue.store.start(lease).await });
        if let Ok(Ok(Err(fault))) = timeout(self.rank.class().start_patience(), stored).await {
            // The proof is still worth making: the store may be sound by its end.
            warn!("its start is not stored: {fault}");
        }
        Ok(())
    }

    pub async fn request(&self) -> Result<Bytes, JobError> {
        match self.queue.posts.request(self.id) {
            Some(request) => Ok(request),
            None => self.queue.store.request(&self.job()).await,
        }
    }

    /// Queues the job again, in its old place. With a `fault`, the job shows it as its setback, and this
    /// replica leaves the job to others for a while.
    pub async fn hand_back(self, fault: Option<Fault>) {
        if let Some(fault) = &fault {
            let least = self.doubt().unwrap_or_default();
            let pause = self.queue.setbacks.add(self.id, self.job().kind, least);
            warn!(fault = ?fault.detail, "queued again, and not tried here for {pause:?}");
        }
        let job = Job { setback: fault, ..self.job().requeued() };
        let lease = self.queue.held.lock().get(&self.id).and_then(|held| held.lease);
        self.queue.posts.hand_back(job.clone());
        let (Some(lease), queue) = (lease, self.queue.clone()) else { return };
        // A lease that ran out would count as a crash under this job.
        let store = tokio::spawn(async move {
            while queue.store.hand_back(lease, &job).await.is_err() {
                sleep(STORE_PAUSE).await;
            }
        });
        let _ = timeout(STORE_PAUSE, store).await;
    }

    /// Ends the job. Returns it, unless it had ended already or the lease is lost.
    pub async fn end(self, state: JobState) -> Option<Job> {
        let waits = |fault: Fault| self.update(|job| job.setback = Some(fault));
        let job = self.queue.end(self.job(), state, self.lease, waits).await?;
        let (queue, arrival) = (self.queue.clone(), self.rank.arrival());
        if matches!(job.state, JobState::Succeeded(_)) {
            queue.ageing.lock().note_success(arrival);
        }
        drop(self);
        queue.promote_oldest();
        Some(job)
    }
}
