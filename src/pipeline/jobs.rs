//! Accepted jobs: starting their runs, and reading, following and cancelling them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use uuid::Uuid;

use super::{Service, run::Run};
use crate::{
    failure::Failure,
    fleet::Claim,
    provers::Rank,
    store::{Filter, Job, State},
};

/// A job that has not ended.
pub struct Live {
    pub job: watch::Sender<Job>,
    cancel: CancellationToken,
    rank: Rank,
}

impl Service {
    /// Makes a job live, before anyone can learn its id from the store.
    pub(super) fn enrol(self: &Arc<Self>, job: Job, claim: Option<Claim>) -> Run {
        let (id, rank) = (job.id, Rank::new(job.kind.into(), job.priority, job.deadline));
        let (job, cancel) = match &claim {
            Some(claim) => (claim.job.clone(), claim.lost.clone()),
            None => (watch::Sender::new(job), CancellationToken::new()),
        };
        let live = Live { job: job.clone(), cancel: cancel.clone(), rank: rank.clone() };
        self.live.lock().insert(id, live);
        Run { service: self.clone(), job, rank, cancel, claim }
    }

    /// Counts a success in favour of the oldest job, unless that is the one that succeeded.
    pub(super) fn age_oldest(&self, succeeded: &Rank) {
        let oldest = self
            .live
            .lock()
            .values()
            .map(|live| &live.rank)
            .min_by_key(|rank| rank.arrival())
            .cloned();
        if let Some(oldest) = oldest.filter(|oldest| oldest.arrival() < succeeded.arrival()) {
            oldest.overtake();
            [&self.gate, &self.batches, &self.makers].iter().for_each(|gate| gate.reconsider());
        }
    }

    /// SQLite has no progress, so a live job's state is the newer. In a fleet only the database knows
    /// whether a job that runs here is still this replica's.
    fn own(&self, id: Uuid) -> Option<watch::Receiver<Job>> {
        self.live.lock().get(&id).filter(|_| self.fleet.is_none()).map(|live| live.job.subscribe())
    }

    pub(super) fn current(&self, stored: Job) -> Job {
        self.own(stored.id).map_or(stored, |job| job.borrow().clone())
    }

    /// The job and its changes, the last of which is its end.
    pub async fn follow(&self, id: Uuid) -> Result<Option<watch::Receiver<Job>>, Failure> {
        if let Some(own) = self.own(id) {
            return Ok(Some(own));
        }
        Ok(self.store.get(id).await?.map(|job| match &self.fleet {
            Some(replica) => replica.followers.follow(job),
            None => watch::channel(job).1,
        }))
    }

    /// The job, as soon as it has ended or `wait` is up.
    pub async fn job(&self, id: Uuid, wait: Duration) -> Result<Option<Job>, Failure> {
        let Some(mut job) = self.follow(id).await? else { return Ok(None) };
        let _ = tokio::time::timeout(wait, job.wait_for(Job::has_ended)).await;
        Ok(Some(job.borrow().clone()))
    }

    /// Ends a job, unless it has ended already, and returns it.
    pub async fn cancel(&self, id: Uuid) -> Result<Option<Job>, Failure> {
        const PATIENCE: Duration = Duration::from_secs(10);
        if self.fleet.is_some() {
            return self.cancel_anywhere(id).await;
        }
        self.live.lock().get(&id).inspect(|live| live.cancel.cancel());
        match self.job(id, PATIENCE).await? {
            Some(job) if !job.has_ended() && self.is_draining() => Err(Failure::Draining),
            Some(job) if !job.has_ended() => {
                Err(Failure::Storage("the job's end is not stored yet".into()))
            }
            job => Ok(job),
        }
    }

    /// The replica that runs it then finds its lease lost, and stops.
    async fn cancel_anywhere(&self, id: Uuid) -> Result<Option<Job>, Failure> {
        let Some(mut job) = self.store.get(id).await? else { return Ok(None) };
        (job.state, job.timings.total_ms) = (State::Cancelled, job.age_ms());
        if !self.store.end(&job, None).await? {
            return self.store.get(id).await;
        }
        self.metrics.count(&job);
        Ok(Some(job))
    }

    pub async fn list(&self, filter: Filter) -> Result<(Vec<Job>, Option<i64>), Failure> {
        let (jobs, next) = self.store.list(filter).await?;
        Ok((jobs.into_iter().map(|job| self.current(job)).collect(), next))
    }

    pub(super) async fn forget_old_jobs(self: Arc<Self>, retention: Duration) {
        let period = retention.clamp(Duration::from_millis(100), Duration::from_secs(60));
        loop {
            let oldest = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
            if let Err(failure) = self.store.forget_ended_before(oldest).await {
                warn!("old jobs stay for now: {failure}");
            }
            tokio::time::sleep(period).await;
        }
    }
}
