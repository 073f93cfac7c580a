//! Runs each job that the queue lets this replica claim, from its admission to its end.

use std::{
    collections::HashMap,
    future::pending,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tracing::{Instrument, Span, debug_span, info, warn};
use uuid::Uuid;

use super::{
    admission::job_bytes,
    forecast::Pace,
    gate::Permit,
    resources::{Resources, Threads},
    retries::Proving,
    trace,
};
use crate::{
    failure::Failure,
    filecoin::{Circuit, Statement},
    provers::{Activity, ProverState},
    queue::{Claim, Claimant, Class, JobStatus, Offer, OfferedKey, Queue, State, name},
};

/// What intake has of a job that this replica may claim at once.
struct Handover {
    statement: Box<dyn Statement>,
    span: Span,
}

pub struct Runner {
    queue: Arc<Queue>,
    resources: Resources,
    handovers: Mutex<HashMap<Uuid, Handover>>,
    /// The jobs that it holds, and the submissions that are being checked.
    tasks: TaskTracker,
    /// From then on it takes only PoSts.
    draining: CancellationToken,
    /// While this is true it starts only PoSts.
    sealing_paused: watch::Sender<bool>,
    /// From then on it claims nothing.
    stopped: CancellationToken,
    /// The provers' time on the last job that succeeded.
    last_prove_ms: AtomicU64,
    pub pace: Pace,
}

impl Runner {
    /// Claims the jobs that wait already, and then others as they come.
    pub async fn start(queue: Arc<Queue>, resources: Resources) -> Arc<Self> {
        let runner = Arc::new(Self {
            queue,
            resources,
            handovers: Mutex::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            sealing_paused: watch::Sender::new(false),
            stopped: CancellationToken::new(),
            last_prove_ms: AtomicU64::new(0),
            pace: Pace::default(),
        });
        runner.queue.claim_available(&runner, &runner.stopped).await;
        let own = runner.clone();
        tokio::spawn(async move { own.queue.keep_claiming(&own, &own.stopped).await });
        let own = runner.clone();
        tokio::spawn(async move { own.queue.find_stranded_jobs(&*own).await });
        runner
    }

    /// Awaits the storing of a new job. If this replica can claim it at once, it runs in the current
    /// span, and its request is not parsed again.
    pub async fn receive<T>(
        self: &Arc<Self>,
        id: Uuid,
        statement: Box<dyn Statement>,
        storing: impl Future<Output = T>,
    ) -> T {
        self.handovers.lock().insert(id, Handover { statement, span: Span::current() });
        let stored = storing.await;
        if self.is_draining() || self.queue.claims_at_once(self.resources.provers.count()) {
            self.queue.claim_available(self, &self.stopped).await;
        }
        let _unclaimed = self.handovers.lock().remove(&id);
        stored
    }

    /// How the queue names a key. A replica with development keys must never take a job that was
    /// meant for the network's: its own verifier would accept the proof.
    pub fn key_name(&self, Circuit { kind, size }: Circuit) -> String {
        let suffix = if self.resources.provers.keys.is_dev() { ":dev" } else { "" };
        format!("{}:{size}{suffix}", name(kind))
    }

    /// About how long the provers take to end this many jobs.
    pub fn time_for(&self, jobs: usize) -> Duration {
        let ms = jobs as u64 * self.last_prove_ms.load(Relaxed);
        Duration::from_millis(ms / self.resources.provers.count() as u64)
    }

    /// Starts no further job but PoSts, and returns when it has no job and no submission.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Sealing jobs that have started go on, and the others wait in the queue.
    pub fn set_sealing_paused(&self, paused: bool) {
        self.sealing_paused.send_replace(paused);
    }

    pub fn is_sealing_paused(&self) -> bool {
        *self.sealing_paused.borrow()
    }

    /// Returns when no job of this class may start.
    async fn closed_to(&self, class: Class) {
        if class != Class::Sealing {
            return pending().await;
        }
        let mut paused = self.sealing_paused.subscribe();
        self.draining.run_until_cancelled(paused.wait_for(|&paused| paused)).await;
    }

    /// In a fleet, returns when a job is better left to another replica than to wait for a paused prover.
    async fn held_up_by_pause(&self, job: Uuid) {
        match self.queue.has_other_replicas() {
            true => self.resources.provers.held_up_by_pause(job).await,
            false => pending().await,
        }
    }

    pub fn stop(&self) {
        self.stopped.cancel();
    }

    /// Keeps a drain from ending, while a submission may yet become a job.
    pub fn expect_job(&self) -> TaskTrackerToken {
        self.tasks.token()
    }

    /// Each circuit that has a key here, with why it cannot be proved, if it cannot.
    pub fn circuits(&self) -> Vec<(Circuit, Option<String>)> {
        let too_small = |circuit: Circuit| {
            self.resources
                .provers
                .are_too_small_for(circuit)
                .then(|| "no prover can hold it".into())
        };
        let keys = self.resources.key_health.circuits().into_iter();
        keys.map(|(circuit, fault)| (circuit, fault.or_else(|| too_small(circuit)))).collect()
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
            Some(Ok(Some(proof))) => State::Succeeded(proof),
            Some(Ok(None)) => return claim.hand_back(false).await,
            Some(Err(failure)) if claim.may_succeed_elsewhere(&failure) => {
                warn!(error = ?failure.to_string(), "left to another replica");
                return claim.hand_back(true).await;
            }
            Some(Err(failure)) => State::Failed(failure),
            None => {
                match claim.job().status() {
                    JobStatus::Cancelled => info!("cancelled"),
                    _ => info!("stopped, since it is cancelled or another replica's"),
                }
                // The lease is lost, so this only drops the replica's copy of the request.
                return claim.hand_back(false).await;
            }
        };
        let Some(job) = claim.end(state).await else {
            return info!("its end is dropped, since it has one or is another replica's");
        };
        if let State::Failed(failure) = &job.state {
            Span::current().record("otel.status_code", "ERROR");
            return warn!(error = ?failure.to_string(), "failed");
        }
        self.resources.admission.reconsider();
        self.last_prove_ms.store(job.timings.prove_ms, Relaxed);
        self.pace.note(&job);
        info!(total_ms = job.timings.total_ms, "succeeded");
    }

    /// `parsed` is kept only if the job is admitted at once: a waiting job holds no memory. There
    /// is no proof if the job is to go back to the queue.
    async fn prove<'a>(
        &'a self,
        claim: &Claim,
        mut parsed: Option<Box<dyn Statement>>,
        threads: &Threads,
        permit: &mut Option<Permit<'a>>,
    ) -> Result<Option<Vec<u8>>, Failure> {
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
            admitted = admission.instrument(debug_span!("queue")) => Some(admitted?),
        };
        claim.start().instrument(debug_span!("admission", bytes)).await?;
        let proving = Proving { resources, claim, threads };
        tokio::select! {
            // Boxed, so that a waiting job is small.
            proof = Box::pin(proving.verified_proof(parsed)) => proof.map(Some),
            () = self.held_up_by_pause(claim.job().id) => Ok(None),
        }
    }
}

impl Claimant for Runner {
    fn offer(&self, held: &[(Class, u64)]) -> Offer {
        let Resources { admission, provers, .. } = &self.resources;
        let (mut ready, mut loaded) = (0, Vec::new());
        for Activity { status, keys, .. } in provers.activities() {
            ready += usize::from(status.state == ProverState::Ready);
            loaded.extend(keys.iter().map(|(key, _)| key.circuit));
        }
        let used = |most_urgent: Class| {
            held.iter().filter(|&&(class, _)| class <= most_urgent).map(|(_, bytes)| bytes).sum()
        };
        let provable = self.circuits().into_iter().filter(|(circuit, fault)| {
            fault.is_none()
                && !provers.are_paused_for(*circuit)
                && Class::from(circuit.kind) >= self.least_class()
        });
        let keys = provable.map(|(circuit, _)| OfferedKey {
            name: self.key_name(circuit),
            loaded: loaded.contains(&circuit),
            host_bytes: admission.memory.room(circuit.kind.into(), used),
        });
        Offer { provers: ready, keys: keys.collect() }
    }

    fn least_class(&self) -> Class {
        if self.is_draining() || self.is_sealing_paused() { Class::Window } else { Class::Sealing }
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
