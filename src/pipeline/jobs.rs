//! Accepted jobs: starting their runs, and reading, following and cancelling them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, warn};
use uuid::Uuid;

use super::{Service, blocking, intake::Place, rank::Rank, run::Run};
use crate::{
    filecoin::Statement,
    store::{Failure, Filter, Job, Store},
};

/// A job that has not ended.
pub struct Live {
    job: watch::Sender<Job>,
    cancel: CancellationToken,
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

    /// Runs a stored job, in the current span.
    pub(super) fn launch(
        self: &Arc<Self>,
        job: Job,
        place: Place,
        parsed: Option<Box<dyn Statement>>,
    ) {
        let (id, rank) = (job.id, Rank::new(job.priority, job.deadline));
        let (job, cancel) = (watch::Sender::new(job), CancellationToken::new());
        self.live.lock().insert(id, Live { job: job.clone(), cancel: cancel.clone() });
        let run = Run { service: self.clone(), job, rank, cancel };
        self.runs.spawn(run.finish(place, parsed).in_current_span());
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
        let job = self.stored(move |store| store.get(id).map_err(Failure::storage)).await?;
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
        let (jobs, next) =
            self.stored(move |store| store.list(&filter).map_err(Failure::storage)).await?;
        Ok((jobs.into_iter().map(|job| self.current(job)).collect(), next))
    }

    pub(super) async fn forget_old_jobs(self: Arc<Self>, retention: Duration) {
        let period = retention.clamp(Duration::from_millis(100), Duration::from_secs(60));
        loop {
            let oldest = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
            let forget = self
                .stored(move |store| store.forget_ended_before(oldest).map_err(Failure::storage));
            if let Err(failure) = forget.await {
                warn!("old jobs stay for now: {failure}");
            }
            tokio::time::sleep(period).await;
        }
    }
}
