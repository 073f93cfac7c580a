//! The life of an accepted job: it waits, runs, and ends exactly once.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, debug_span, info, warn};

use super::{Service, intake::Place, job_bytes};
use crate::{
    failure::Failure,
    filecoin::{Priority, Statement},
    fleet::Claim,
    provers::{Level, Rank},
    store::{Job, Lease, State},
};

/// A job that brings the service down would otherwise do so after every restart.
const MAX_STARTS: u32 = 10;

/// Whether a job that has failed at this start may yet succeed on another replica.
fn is_worth_another_start(failure: &Failure, starts: u32) -> bool {
    match failure {
        Failure::Invalid(_) => false,
        Failure::Storage(_) | Failure::Database(_) | Failure::TooLarge { .. } => {
            starts < MAX_STARTS
        }
        _ => starts < 3,
    }
}

pub struct Run {
    pub service: Arc<Service>,
    pub job: watch::Sender<Job>,
    pub rank: Rank,
    pub cancel: CancellationToken,
    /// In a fleet.
    pub claim: Option<Claim>,
}

impl Run {
    /// Runs a stored job, in the current span.
    pub fn start(self, place: Option<Place>, parsed: Option<Box<dyn Statement>>) {
        self.service.runs.clone().spawn(self.finish(place, parsed).in_current_span());
    }

    /// Which of the service's pools it uses.
    pub fn pool(&self) -> usize {
        usize::from(self.rank.level() >= Level::Asked(Priority::Critical))
    }

    fn lease(&self) -> Option<Lease> {
        self.claim.as_ref().map(|claim| claim.lease)
    }

    async fn finish(self, place: Option<Place>, parsed: Option<Box<dyn Statement>>) {
        let outcome = self.cancel.run_until_cancelled(self.outcome(place, parsed)).await;
        self.service.provers.sweep();
        match (outcome, &self.claim) {
            (Some(Ok(proof)), _) => return self.end(State::Succeeded(proof)).await,
            (None, None) => return self.end(State::Cancelled).await,
            // It stays queued in the store, for the next start.
            (Some(Err(Failure::Draining)), None) => return,
            (None, Some(_)) => info!("stopped, since it is cancelled or another replica's"),
            (Some(Err(Failure::Draining)), Some(claim)) => claim.hand_back(false).await,
            (Some(Err(failure)), Some(claim))
                if is_worth_another_start(&failure, claim.lease.starts) =>
            {
                warn!(error = ?failure.to_string(), "left to another replica");
                claim.hand_back(true).await
            }
            (Some(Err(failure)), _) => return self.end(State::Failed(failure)).await,
        }
        let id = self.job.borrow().id;
        self.service.store.spool.discard(id).await;
        self.service.live.lock().remove(&id);
    }

    /// `parsed` is kept only if the job can start at once: a waiting job holds no memory.
    async fn outcome(
        &self,
        place: Option<Place>,
        mut parsed: Option<Box<dyn Statement>>,
    ) -> Result<Vec<u8>, Failure> {
        let Self { service, job, rank, .. } = self;
        let (id, bytes) = {
            let job = job.borrow();
            (job.id, job_bytes(&job))
        };
        let admission = async {
            let mut admitted = pin!(service.gate.admit(rank, bytes));
            if let Some(permit) = (&mut admitted).now_or_never() {
                return permit;
            }
            parsed = None;
            admitted.await
        };
        let admission = service.draining.run_until_cancelled(admission);
        let _permit =
            admission.instrument(debug_span!("queue")).await.ok_or(Failure::Draining)??;
        drop(place);
        job.send_modify(|job| (job.state, job.timings.queued_ms) = (State::Running, job.age_ms()));
        let mark = service.store.mark_running(id, self.lease());
        match mark.instrument(debug_span!("admission", bytes)).await {
            Ok(starts) if starts > MAX_STARTS => {
                return Err(Failure::Prover(format!(
                    "the service stopped {MAX_STARTS} times while it ran this job"
                )));
            }
            Ok(_) => {}
            // The proof is still worth making: the disk may have room by its end.
            Err(failure) => warn!("its start is not stored: {failure}"),
        }
        // Boxed, so that a waiting job is small.
        Box::pin(self.verified_proof(parsed)).await
    }

    /// Nobody sees an end before it is stored, since after a crash the job could end otherwise.
    async fn end(&self, state: State) {
        const PAUSE: Duration = Duration::from_secs(1);
        let mut job = self.job.borrow().clone();
        (job.state, job.timings.total_ms) = (state, job.age_ms());
        let mut attempts = 0u64;
        let stored = loop {
            match self.service.store.end(&job, self.lease()).await {
                Ok(stored) => break stored,
                Err(failure) if attempts.is_multiple_of(60) => {
                    warn!("its end waits to be stored: {failure}")
                }
                Err(_) => {}
            }
            attempts += 1;
            tokio::time::sleep(PAUSE).await;
        };
        self.service.live.lock().remove(&job.id);
        if !stored && self.claim.is_some() {
            return info!("its end is dropped, since it has one or is another replica's");
        }
        match &job.state {
            State::Failed(failure) => {
                Span::current().record("otel.status_code", "ERROR");
                warn!(error = ?failure.to_string(), "failed");
            }
            State::Cancelled => info!("cancelled"),
            _ => {
                self.service.age_oldest(&self.rank);
                self.service.last_prove_ms.store(job.timings.prove_ms, Relaxed);
                info!(total_ms = job.timings.total_ms, "succeeded");
            }
        }
        self.service.metrics.count(&job);
        self.job.send_replace(job);
    }
}
