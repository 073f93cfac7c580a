//! Accepted jobs: starting their runs, and reading, following and cancelling them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use uuid::Uuid;

use super::{Service, blocking, rank::Rank, run::Run};
use crate::store::{Failure, Filter, Job, Store};

/// A job that has not ended.
pub struct Live {
    job: watch::Sender<Job>,
    cancel: CancellationToken,
    rank: Rank,
}

impl Service {
    /// Calls the store off the runtime's threads.
    pub(super) async fn stored<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Store) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let service = self.clone();
        blocking(move || call(&service.store)).await
    }

    /// Makes a job live, before anyone can learn its id from the store.
    pub(super) fn enrol(self: &Arc<Self>, job: Job) -> Run {
        let (id, rank) = (job.id, Rank::new(job.kind.into(), job.priority, job.deadline));
        let (job, cancel) = (watch::Sender::new(job), CancellationToken::new());
        let live = Live { job: job.clone(), cancel: cancel.clone(), rank: rank.clone() };
        self.live.lock().insert(id, live);
        Run { service: self.clone(), job, rank, cancel }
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

    /// The store has no progress, so a live job's state is the newer.
    pub(super) fn current(&self, stored: Job) -> Job {
        self.live.lock().get(&stored.id).map_or(stored, |live| live.job.borrow().clone())
    }

    /// The job and its changes, the last of which is its end.
    pub async fn follow(
        self: &Arc<Self>,
        id: Uuid,
    ) -> Result<Option<watch::Receiver<Job>>, Failure> {
        if let Some(live) = self.live.lock().get(&id) {
            return Ok(Some(live.job.subscribe()));
        }
        let job = self.stored(move |store| store.get(id)).await?;
        Ok(job.map(|job| watch::channel(job).1))
    }

    /// The job, as soon as it has ended or `wait` is up.
    pub async fn job(self: &Arc<Self>, id: Uuid, wait: Duration) -> Result<Option<Job>, Failure> {
        let Some(mut job) = self.follow(id).await? else { return Ok(None) };
        let _ = tokio::time::timeout(wait, job.wait_for(Job::has_ended)).await;
        Ok(Some(job.borrow().clone()))
    }

    /// Ends a job, unless it has ended already, and returns it.
    pub async fn cancel(self: &Arc<Self>, id: Uuid) -> Result<Option<Job>, Failure> {
        const PATIENCE: Duration = Duration::from_secs(10);
        self.live.lock().get(&id).inspect(|live| live.cancel.cancel());
        match self.job(id, PATIENCE).await? {
            Some(job) if !job.has_ended() && self.is_draining() => Err(Failure::Draining),
            Some(job) if !job.has_ended() => {
                Err(Failure::Storage("the job's end is not stored yet".into()))
            }
            job => Ok(job),
        }
    }

    pub async fn list(
        self: &Arc<Self>,
        filter: Filter,
    ) -> Result<(Vec<Job>, Option<i64>), Failure> {
        let (jobs, next) = self.stored(move |store| store.list(&filter)).await?;
        Ok((jobs.into_iter().map(|job| self.current(job)).collect(), next))
    }

    pub(super) async fn forget_old_jobs(self: Arc<Self>, retention: Duration) {
        let period = retention.clamp(Duration::from_millis(100), Duration::from_secs(60));
        loop {
            let oldest = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
            let forget = self.stored(move |store| store.forget_ended_before(oldest));
            if let Err(failure) = forget.await {
                warn!("old jobs stay for now: {failure}");
            }
            tokio::time::sleep(period).await;
        }
    }
}
