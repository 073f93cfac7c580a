//! Claiming jobs, and what the holder of a claim can do with its job.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{
    Queue, jittered,
    job::{Job, State},
    offer::{Offer, STEP},
    rank::{Class, Rank, stored_urgency},
    store::{Claimed, Lease},
};
use crate::failure::Failure;

/// The pauses after a notice, in steps. They also cover the jobs that came too soon to be announced.
const LOOKS: [u32; 4] = [1, 1, 1, 3];
/// The database is asked for an overdue job at most once in this many ticks.
const TICKS_BETWEEN_OVERDUE_CLAIMS: u32 = 5;
/// A job that brings the service down would otherwise do so after every restart.
const MAX_STARTS: u32 = 10;

/// What runs the jobs that a replica claims.
pub trait Claimant: Send + Sync {
    /// `held` has the class and the host memory of each job that the replica holds already.
    fn offer(&self, held: &[(Class, u64)]) -> Offer;

    /// The least urgent class that it takes now. Its offer must agree.
    fn least_class(&self) -> Class {
        Class::Sealing
    }

    /// Starts the job, and returns at once.
    fn run(self: &Arc<Self>, claim: Claim);
}

/// The queue's record of a [`Claim`].
#[derive(Clone)]
pub(super) struct Held {
    pub lease: Lease,
    pub job: watch::Receiver<Job>,
    pub lost: CancellationToken,
    /// Cancelled when the claim is dropped.
    pub dropped: CancellationToken,
    rank: Rank,
    host_bytes: u64,
}

/// A job that this replica holds. Its lease is renewed until this is dropped.
pub struct Claim {
    queue: Arc<Queue>,
    lease: Lease,
    job: watch::Sender<Job>,
    pub rank: Rank,
    /// Cancelled when the job is, or when it has become another replica's.
    pub lost: CancellationToken,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(held) = self.queue.held.lock().remove(&self.lease.id) {
            held.dropped.cancel();
        }
        self.queue.claim_dropped.notify_one();
    }
}

impl Claim {
    pub fn job(&self) -> Job {
        self.job.borrow().clone()
    }

    /// How many times the job has been started, this time included.
    pub fn starts(&self) -> u32 {
        self.lease.starts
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

    /// Marks the job as running, unless it has been started too often.
    pub async fn start(&self) -> Result<(), Failure> {
        if self.lease.starts > MAX_STARTS {
            let why = format!("the service stopped {MAX_STARTS} times while it ran this job");
            return Err(Failure::Prover(why));
        }
        self.update(|job| (job.state, job.timings.queued_ms) = (State::Running, job.age_ms()));
        if let Err(failure) = self.queue.store.start(self.lease).await {
            // The proof is still worth making: the disk may have room by its end.
            warn!("its start is not stored: {failure}");
        }
        Ok(())
    }

    /// The file that holds the job's request.
    pub async fn request(&self) -> Result<PathBuf, Failure> {
        self.queue.store.request(&self.job()).await
    }

    /// Whether a job that has failed here should be handed back for another replica to try.
    pub fn may_succeed_elsewhere(&self, failure: &Failure) -> bool {
        let most_starts = match failure {
            Failure::Invalid(_) => 0,
            Failure::Storage(_) | Failure::Database(_) | Failure::TooLarge { .. } => MAX_STARTS,
            _ => 3,
        };
        self.queue.has_other_replicas() && self.lease.starts < most_starts
    }

    /// Queues the job again. If it `failed` here, other replicas have a lease's time to take it.
    pub async fn hand_back(self, failed: bool) {
        if failed {
            self.queue.given_up.lock().insert(self.lease.id, Instant::now());
        }
        self.queue.hand_back(self.lease, failed).await;
    }

    /// Ends the job. Returns it, unless it had ended already or the lease is lost.
    pub async fn end(self, state: State) -> Option<Job> {
        let job = self.queue.end(self.job(), state, Some(self.lease)).await?;
        let (queue, arrival) = (self.queue.clone(), self.rank.arrival());
        drop(self);
        if matches!(job.state, State::Succeeded(_)) {
            queue.age(arrival);
        }
        Some(job)
    }
}

impl Queue {
    /// Claims jobs as they arrive, until `stop`.
    pub async fn keep_claiming(
        self: &Arc<Self>,
        claimant: &Arc<impl Claimant>,
        stop: &CancellationToken,
    ) {
        let mut looks = LOOKS.iter();
        while !stop.is_cancelled() {
            self.claim_available(claimant, stop).await;
            tokio::select! {
                () = self.job_queued.notified() => looks = LOOKS.iter(),
                () = self.claim_dropped.notified() => {}
                () = sleep(looks.next().map_or(jittered(self.tick()), |&steps| steps * STEP)) => {}
                () = stop.cancelled() => {}
            }
        }
    }

    /// Whether a replica with this many provers would claim a new job with no delay.
    pub fn claims_at_once(&self, provers: usize) -> bool {
        !self.has_other_replicas() || self.held.lock().len() < provers
    }

    /// Claims every job that the claimant has room for now, unless `stop` is cancelled.
    pub async fn claim_available(
        self: &Arc<Self>,
        claimant: &Arc<impl Claimant>,
        stop: &CancellationToken,
    ) {
        let mut last_overdue_claim = self.last_overdue_claim.lock().await;
        let overdue_before = self.ageing.lock().overdue_before();
        if let Some(before) = overdue_before
            && last_overdue_claim.elapsed() >= TICKS_BETWEEN_OVERDUE_CLAIMS * self.tick()
            && !stop.is_cancelled()
        {
            *last_overdue_claim = Instant::now();
            let before = self.oldest_held().map_or(before, |oldest| before.min(oldest.arrival()));
            if let Some(claim) = self.claim(&**claimant, Some(before)).await {
                self.promote_oldest();
                claimant.run(claim);
            }
        }
        while !stop.is_cancelled()
            && let Some(claim) = self.claim(&**claimant, None).await
        {
            claimant.run(claim);
        }
    }

    async fn claim(
        self: &Arc<Self>,
        claimant: &impl Claimant,
        overdue_before: Option<i64>,
    ) -> Option<Claim> {
        let room = || {
            let held: Vec<Held> = self.held.lock().values().cloned().collect();
            let load: Vec<_> =
                held.iter().map(|held| (held.rank.class(), held.host_bytes)).collect();
            let urgencies = held.iter().map(|held| stored_urgency(&held.job.borrow())).collect();
            let mut room = claimant.offer(&load).room(urgencies, overdue_before);
            let given_up = &mut *self.given_up.lock();
            given_up.retain(|_, time| time.elapsed() < self.store.lease_time());
            room.except.extend(held.iter().map(|held| &held.lease.id).chain(given_up.keys()));
            room
        };
        let claimed = self.store.claim(claimant.least_class(), room).await;
        let Claimed { job, lease, arrival, host_bytes } =
            claimed.inspect_err(|failure| debug!("no claim: {failure}")).ok()??;
        let (rank, lost) = (Rank::of(&job.borrow(), arrival), CancellationToken::new());
        let held = Held {
            lease,
            job: job.subscribe(),
            lost: lost.clone(),
            dropped: CancellationToken::new(),
            rank: rank.clone(),
            host_bytes,
        };
        self.held.lock().insert(lease.id, held);
        // A cancellation since the claim has found nothing to stop.
        if job.borrow().has_ended() {
            lost.cancel();
        }
        Some(Claim { queue: self.clone(), lease, job, rank, lost })
    }

    fn oldest_held(&self) -> Option<Rank> {
        self.held.lock().values().map(|held| &held.rank).min_by_key(|rank| rank.arrival()).cloned()
    }

    /// Counts a job's success against the jobs that arrived before it.
    fn age(&self, succeeded: i64) {
        self.ageing.lock().note_success(succeeded);
        self.promote_oldest();
    }

    /// Promotes the oldest job that this replica holds, if it is overdue.
    fn promote_oldest(&self) {
        let Some(before) = self.ageing.lock().overdue_before() else { return };
        self.oldest_held().filter(|oldest| oldest.arrival() < before).inspect(Rank::promote);
    }

    async fn hand_back(&self, lease: Lease, counts_as_start: bool) {
        if let Err(failure) = self.store.hand_back(lease, counts_as_start).await {
            warn!(job = %lease.id, "it waits for its lease to run out: {failure}");
        }
    }

    /// Hands back every job of a replica that is about to exit, so that none waits for its lease to run out.
    pub async fn hand_all_back(&self, patience: Duration) {
        let leases: Vec<Lease> = self.held.lock().values().map(|held| held.lease).collect();
        let all = join_all(leases.into_iter().map(|lease| self.hand_back(lease, false)));
        let _ = tokio::time::timeout(patience, all).await;
    }
}
