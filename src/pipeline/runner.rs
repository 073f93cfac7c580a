//! Runs each job that the queue lets this replica claim, from its admission to its end.

use std::{collections::HashMap, future::pending, pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tracing::{Instrument, Span, debug_span, info, warn};
use uuid::Uuid;

use super::{
    admission::job_bytes,
    forecast::ProofTimes,
    gate::Permit,
    metrics::Metrics,
    resources::{Resources, Threads, Ticket},
    retries::Proving,
    trace,
};
use crate::{
    failure::JobError,
    filecoin::{Circuit, Statement},
    health::Dependency,
    provers::{Activity, ProverState},
    queue::{Claim, Claimant, Class, JobState, JobStatus, Offer, OfferedKey, Queue, key_name},
};

/// How often the runner checks whether a fault that jobs waited for has passed.
const HEALTH_PERIOD: Duration = Duration::from_millis(250);
/// How long the answer to a submission waits for this replica to claim the job, which spares parsing it
/// again.
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);
const DRAIN_PERIOD: Duration = Duration::from_millis(50);

/// What intake passes to the runner for a job that this replica may claim at once.
struct Handover {
    statement: Box<dyn Statement>,
    span: Span,
}

pub struct Runner {
    queue: Arc<Queue>,
    resources: Arc<Resources>,
    metrics: Arc<Metrics>,
    handovers: Mutex<HashMap<Uuid, Handover>>,
    /// Tracks what a drain waits for: claimed jobs, submissions being checked, and bodies that may be PoSts'.
    tasks: TaskTracker,
    /// Cancelled when a drain begins. The runner then takes only PoSts.
    draining: CancellationToken,
    /// While this is true, the runner starts only PoSts.
    sealing_paused: watch::Sender<bool>,
    /// Cancelled when the service stops. The runner then claims nothing.
    stopped: CancellationToken,
    pub proof_times: ProofTimes,
}

impl Runner {
    /// Starts a runner, which claims the jobs that already wait, and then others as they come.
    pub async fn start(
        queue: Arc<Queue>,
        resources: Arc<Resources>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let runner = Arc::new(Self {
            queue,
            resources,
            metrics,
            handovers: Mutex::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            sealing_paused: watch::Sender::new(false),
            stopped: CancellationToken::new(),
            proof_times: ProofTimes::default(),
        });
        runner.claim_now().await;
        tokio::spawn(runner.clone().watch_health());
        let own = runner.clone();
        tokio::spawn(async move { own.queue.keep_claiming(&own, &own.stopped).await });
        let own = runner.clone();
        tokio::spawn(async move { own.queue.find_stranded_jobs(&*own).await });
        runner
    }

    /// Claims the jobs that this replica has room for, and waits up to [`CLAIM_PATIENCE`] for the claims.
    async fn claim_now(self: &Arc<Self>) {
        let own = self.clone();
        let claims =
            tokio::spawn(async move { own.queue.claim_available(&own, &own.stopped).await });
        let _ = timeout(CLAIM_PATIENCE, claims).await;
    }

    /// Retries waiting jobs as soon as a fault has passed or a key's file has changed. Never returns.
    async fn watch_health(self: Arc<Self>) {
        let (provers, store) = (&self.resources.provers, &self.queue.store);
        let look = || (store.fault().is_none(), self.provable(), provers.keys.states.changes());
        let mut before = look();
        loop {
            sleep(HEALTH_PERIOD).await;
            let (now, (could_store, could_prove, changes)) = (look(), &before);
            if (now.0 && !could_store)
                || now.1.iter().any(|circuit| !could_prove.contains(circuit))
                || now.2 != *changes
            {
                self.queue.note_recovery();
            }
            let waits_for_prover =
                |circuit: Circuit| !now.1.contains(&circuit) && provers.choices(circuit).is_ok();
            let is_any_aside = provers
                .activities()
                .iter()
                .any(|prover| prover.status.state == ProverState::SetAside);
            provers.set_post_waits(
                is_any_aside && self.queue.posts_waiting_here().into_iter().any(waits_for_prover),
            );
            before = now;
        }
    }

    /// Awaits `storing`, which stores a new job. If this replica can claim the job at once, the job runs
    /// in the current span, and its request is not parsed again.
    pub async fn receive<T>(
        self: &Arc<Self>,
        id: Uuid,
        statement: Box<dyn Statement>,
        storing: impl Future<Output = T>,
    ) -> T {
        self.handovers.lock().insert(id, Handover { statement, span: Span::current() });
        let stored = storing.await;
        let is_wanted =
            self.is_draining() || self.queue.claims_at_once(self.resources.provers.count());
        if is_wanted && self.handovers.lock().contains_key(&id) {
            self.claim_now().await;
        }
        let _unclaimed = self.handovers.lock().remove(&id);
        stored
    }

    pub fn key_name(&self, circuit: Circuit) -> String {
        key_name(circuit, self.resources.provers.keys.is_dev())
    }

    /// About how long the provers take to start this many of the jobs that wait.
    pub fn time_for(&self, jobs: usize) -> Duration {
        let waiting = self.queue.census().into_iter().map(|count| (count.kind, count.queued));
        self.proof_times.mean(waiting) * jobs as u32 / self.resources.provers.count() as u32
    }

    /// Stops starting sealing jobs. Returns when this replica has no job and no submission, and a stop
    /// would lose no PoSt.
    pub async fn drain(self: &Arc<Self>) {
        self.draining.cancel();
        self.tasks.close();
        loop {
            self.tasks.wait().await;
            self.claim_now().await;
            if self.tasks.is_empty() && !self.queue.posts.would_be_lost() {
                return;
            }
            sleep(DRAIN_PERIOD).await;
        }
    }

    /// Pauses or resumes sealing. During a pause, started jobs go on, and the others wait in the queue.
    pub fn set_sealing_paused(&self, paused: bool) {
        self.sealing_paused.send_replace(paused);
    }

    pub fn is_sealing_paused(&self) -> bool {
        *self.sealing_paused.borrow()
    }

    /// Returns when no job of this class may start.
    async fn closed_to(&self, class: Class) {
        if class.is_post() {
            return pending().await;
        }
        let mut paused = self.sealing_paused.subscribe();
        self.draining.run_until_cancelled(paused.wait_for(|&paused| paused)).await;
    }

    pub fn stop(&self) {
        self.stopped.cancel();
    }

    /// Returns a token that keeps a drain from ending, to hold while a submission may yet become a job.
    pub fn expect_job(&self) -> TaskTrackerToken {
        self.tasks.token()
    }

    /// The circuits that can be proved here now.
    fn provable(&self) -> Vec<Circuit> {
        let provers = &self.resources.provers;
        let known = Circuit::all().filter(|&circuit| provers.keys.states.is_known(circuit));
        known.filter(|&circuit| provers.obstacle(circuit).is_none()).collect()
    }

    /// The least urgent class of job that this replica starts now.
    pub fn least_class(&self) -> Class {
        if self.is_draining() || self.is_sealing_paused() { Class::Window } else { Class::Sealing }
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    async fn finish(self: Arc<Self>, claim: Claim, parsed: Option<Box<dyn Statement>>) {
        let (threads, mut permit) = (Threads::default(), None);
        let prove = self.prove(&claim, parsed, &threads, &mut permit);
        let outcome = claim.lost.run_until_cancelled(prove).await;
        self.resources.provers.sweep();
        // A cancelled job's memory is in use until its threads have ended.
        threads.ended().await;
        drop(permit);
        let state = match outcome {
            Some(Ok(Some(proof))) => JobState::Succeeded(proof),
            Some(Ok(None)) => return claim.hand_back(None).await,
            Some(Err(JobError::Fault(fault))) => {
                self.metrics.count_setback(claim.job().kind, &fault);
                return claim.hand_back(Some(fault)).await;
            }
            Some(Err(JobError::Failure(failure))) => JobState::Failed(failure),
            None => {
                match claim.job().status() {
                    JobStatus::Cancelled => info!("cancelled"),
                    _ => info!("stopped, since it is cancelled or another replica's"),
                }
                self.resources.provers.forget(claim.job().id);
                return claim.hand_back(None).await;
            }
        };
        self.resources.provers.forget(claim.job().id);
        let Some(job) = claim.end(state).await else {
            return info!("its end is dropped, since it has one or is another replica's");
        };
        if let JobState::Failed(failure) = &job.state {
            Span::current().record("otel.status_code", "ERROR");
            return warn!(error = ?failure.to_string(), "failed");
        }
        self.resources.admission.reconsider();
        self.proof_times.note(&job);
        info!(total_ms = job.timings.total_ms, "succeeded");
    }

    /// Admits a claimed job and proves it. Returns `None` if the job is to go back to the queue. `parsed`
    /// is kept only if the job is admitted at once, since a waiting job must hold no memory.
    async fn prove<'a>(
        &'a self,
        claim: &Claim,
        mut parsed: Option<Box<dyn Statement>>,
        threads: &Threads,
        permit: &mut Option<Permit<'a>>,
    ) -> Result<Option<Vec<u8>>, JobError> {
        let (resources, bytes) = (&self.resources, job_bytes(&claim.job()));
        let admission = async {
            let mut admitted = pin!(resources.admission.memory.admit(&claim.rank, bytes));
            if let Some(permit) = (&mut admitted).now_or_never() {
                return permit;
            }
            parsed = None;
            admitted.await
        };
        *permit = tokio::select! {
            biased;
            () = self.closed_to(claim.rank.class()) => return Ok(None),
            admitted = admission.instrument(debug_span!("queue")) => {
                // The job fitted when it was accepted, so another replica or a higher limit can take it.
                Some(admitted.map_err(|too_large| Dependency::Host.fault(too_large))?)
            }
        };
        claim.start().instrument(debug_span!("admission", bytes)).await?;
        let proving = Proving { resources, ticket: &Ticket::of_job(claim), threads };
        let proof = async { proving.verified_proof(proving.statement(claim, parsed).await?).await };
        tokio::select! {
            // Boxed, so that a waiting job is small.
            proof = Box::pin(proof) => proof.map(Some),
            fault = resources.provers.held_up(claim.job().id) => Err(fault.into()),
        }
    }
}

impl Claimant for Runner {
    fn offer(&self, held: &[(Class, u64)]) -> Offer {
        let Resources { admission, provers, .. } = &*self.resources;
        let (mut ready, mut loaded) = (0, Vec::new());
        for Activity { status, keys, .. } in provers.activities() {
            ready += usize::from(status.state == ProverState::Ready);
            loaded.extend(keys.iter().map(|(key, _)| key.circuit));
        }
        let used = |most_urgent: Class| {
            held.iter().filter(|&&(class, _)| class <= most_urgent).map(|(_, bytes)| bytes).sum()
        };
        let wanted = self
            .provable()
            .into_iter()
            .filter(|circuit| Class::from(circuit.kind) >= self.least_class());
        let keys = wanted.map(|circuit| OfferedKey {
            name: self.key_name(circuit),
            kind: circuit.kind,
            loaded: loaded.contains(&circuit),
            host_bytes: admission.memory.room(circuit.kind.into(), used),
        });
        Offer {
            provers: provers.count(),
            ready,
            is_in_doubt: provers.are_all_in_doubt(),
            keys: keys.collect(),
        }
    }

    fn run(self: &Arc<Self>, claim: Claim) {
        let job = claim.job();
        let (span, parsed) = match self.handovers.lock().remove(&job.id) {
            Some(Handover { statement, span }) => (span, Some(statement)),
            None => {
                let span = trace::resumed_span(&job);
                info!(parent: &span, start = claim.starts(), "claimed a {}", job.kind);
                (span, None)
            }
        };
        self.tasks.spawn(self.clone().finish(claim, parsed).instrument(span));
    }
}
