//! Puts the service together from its parts, and reports on the whole.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::task::spawn_blocking;
use tokio_util::task::TaskTracker;

use super::{
    admission::Admission, heap, intake::Intake, metrics::Metrics, refusals::Refusals,
    resources::Resources, runner::Runner, status::Status,
};
use crate::{
    keys::{KeyFolder, KeyHealth},
    provers::{ProverState, ProverStatus, Provers, Settings},
    queue::{Queue, Store},
    worker::Launch,
};

/// How long a stopping replica tries to hand its running jobs back.
const HAND_BACK_TIME: Duration = Duration::from_secs(2);

pub struct Limits {
    /// The host memory that jobs share.
    pub job_bytes: u64,
    pub max_queued: usize,
    /// How long a job can be read after it ends.
    pub retention: Duration,
    pub provers: Settings,
}

pub struct Service {
    pub intake: Arc<Intake>,
    pub queue: Arc<Queue>,
    pub provers: Arc<Provers>,
    pub metrics: Arc<Metrics>,
    pub refusals: Refusals,
    /// Each submission holds a token of this until its answer.
    pub uploads: TaskTracker,
    pub(super) admission: Arc<Admission>,
    pub(super) runner: Arc<Runner>,
    started: Instant,
}

impl Service {
    /// Starts a prover for each launch, and takes up the jobs that wait in the store.
    pub async fn start(
        launches: Vec<Launch>,
        keys: KeyFolder,
        store: Store,
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let Limits { job_bytes, max_queued, retention, provers } = limits;
        heap::keep_little();
        let (started, metrics) = (Instant::now(), Arc::new(Metrics::default()));
        let counters = metrics.clone();
        let queue = Queue::start(store, move |job| counters.count(job));
        tokio::spawn(queue.clone().forget_old_jobs(retention));

        let admission = Admission::new(job_bytes, launches.len());
        // The keys are inspected while the workers open their devices.
        let keys = Arc::new(keys);
        let watched = keys.clone();
        let key_health = spawn_blocking(|| KeyHealth::watch(watched));
        let provers = Provers::start(launches, keys, provers)?;
        let resources = Resources::new(admission.clone(), provers.clone(), key_health.await??)?;
        let runner = Runner::start(queue.clone(), resources).await;
        let intake = Arc::new(Intake {
            queue: queue.clone(),
            admission: admission.clone(),
            provers: provers.clone(),
            runner: runner.clone(),
            max_queued,
        });
        let (refusals, uploads) = Default::default();
        Ok(Arc::new(Self {
            intake,
            queue,
            provers,
            metrics,
            refusals,
            uploads,
            admission,
            runner,
            started,
        }))
    }

    /// From now on takes and starts only PoSts. Returns at the first moment with no job to run.
    pub async fn drain(&self) {
        self.runner.drain().await;
    }

    pub fn is_draining(&self) -> bool {
        self.runner.is_draining()
    }

    /// Queues the jobs that still run again, for another replica or the next start.
    pub async fn leave(&self) {
        self.runner.stop();
        self.queue.hand_all_back(HAND_BACK_TIME).await;
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    fn prover_statuses(&self) -> Vec<ProverStatus> {
        self.provers.activities().into_iter().map(|activity| activity.status).collect()
    }

    pub fn status(&self) -> Status {
        Status::of(self, self.prover_statuses())
    }

    /// The metrics, in the OpenMetrics text format.
    pub fn metrics_text(&self) -> String {
        self.metrics.encode(&self.status(), &self.refusals).expect("a string takes any text")
    }

    /// Why a job would be slow to start, if it would.
    pub fn unreadiness(&self) -> Option<String> {
        if let Some(outage) = self.queue.store.outage() {
            return Some(outage.to_string());
        }
        let provers = self.prover_statuses();
        let (prover, what) =
            match provers.iter().find(|prover| prover.state == ProverState::Preloading) {
                Some(prover) => (prover, "is preloading keys"),
                None if provers.iter().any(|prover| prover.state != ProverState::SetAside) => {
                    return None;
                }
                None => (&provers[0], "is set aside, and no other prover is in service"),
            };
        let fault = prover.last_fault.as_ref().map(|fault| format!(": {fault}"));
        Some(format!("{} {what}{}", prover.name, fault.unwrap_or_default()))
    }
}
