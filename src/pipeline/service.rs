//! Puts the service together from its parts, and reports on the whole.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use opentelemetry::Context;
use tokio::{sync::watch, task::spawn_blocking, time::timeout};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, debug_span, info};
use uuid::Uuid;

use super::{
    admission::Admission,
    forecast::Forecast,
    heap,
    identity::Identity,
    intake::{Intake, Repeats, Submission},
    metrics::Metrics,
    refusals::{Reason, Refusal, Refusals},
    resources::Resources,
    runner::Runner,
    status::{KeyStatus, Status, all_processes_bytes},
    trace::job_span,
};
use crate::{
    failure::Failure,
    filecoin::Remarks,
    keys::{KeyFolder, KeyHealth},
    provers::{ProverState, ProverStatus, Provers, Settings},
    queue::{Claimant, Filter, Job, JobStatus, Queue, Store, name},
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
    refusals: Refusals,
    /// Each submission holds a token of this until its answer.
    uploads: TaskTracker,
    admission: Arc<Admission>,
    runner: Arc<Runner>,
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

    /// Makes a job of the submission that `receive` spools, or else records the refusal. The job
    /// continues the trace in `parent`. What `receive` gives besides is kept until the answer.
    pub async fn submit<E: Reason>(
        &self,
        identity: Arc<Identity>,
        parent: Context,
        repeats: Repeats,
        remarks: Arc<Remarks>,
        receive: impl Future<Output = Result<(Submission, impl Sized), E>>,
    ) -> Result<Job, E> {
        let (id, _upload) = (Uuid::new_v4(), self.uploads.token());
        let span = job_span(parent, id, identity.name.as_deref());
        let accept = async {
            let (submission, _kept) = receive.instrument(debug_span!("receive")).await?;
            Ok(self
                .intake
                .submit(id, identity.clone(), submission, repeats, remarks.clone())
                .await?)
        };
        accept.instrument(span).await.inspect_err(|reason: &E| {
            let refusal = Refusal::new(remarks.kind.get().copied(), reason);
            self.metrics.count_refusal(&refusal);
            self.refusals.note(refusal, &identity);
        })
    }

    /// The job, as soon as it has ended or `wait` is up. `None` also if it is not `identity`'s to see.
    pub async fn job(
        &self,
        identity: &Identity,
        id: Uuid,
        wait: Duration,
    ) -> Result<Option<Job>, Failure> {
        let Some(mut job) = self.follow(identity, id).await? else { return Ok(None) };
        let _ = timeout(wait, job.wait_for(Job::has_ended)).await;
        Ok(Some(job.borrow().clone()))
    }

    /// The job and its changes, if it is `identity`'s to see.
    pub async fn follow(
        &self,
        identity: &Identity,
        id: Uuid,
    ) -> Result<Option<watch::Receiver<Job>>, Failure> {
        Ok(self.queue.store.follow(id).await?.filter(|job| identity.sees(&job.borrow())))
    }

    /// A page of the jobs that `identity` may see, and the cursor of the next if there is one.
    pub async fn list(
        &self,
        identity: &Identity,
        filter: Filter,
    ) -> Result<(Vec<Job>, Option<i64>), Failure> {
        self.queue.store.list(Filter { miners: identity.narrow(filter.miners), ..filter }).await
    }

    /// Ends a job that `identity` may see, unless it has ended already, and returns it.
    pub async fn cancel(&self, identity: &Identity, id: Uuid) -> Result<Option<Job>, Failure> {
        match self.job(identity, id, Duration::ZERO).await? {
            Some(job) if !job.has_ended() => {
                info!(job = %id, caller = identity.name, "cancelling");
                self.queue.cancel(id).await
            }
            ended_or_missing => Ok(ended_or_missing),
        }
    }

    /// While sealing is paused, its jobs are accepted and wait.
    pub fn set_sealing_paused(&self, identity: &Identity, paused: bool) {
        info!(caller = identity.name, "{} sealing", if paused { "pausing" } else { "resuming" });
        self.runner.set_sealing_paused(paused);
    }

    /// `None` if there is no such prover.
    pub fn set_prover_paused(
        &self,
        identity: &Identity,
        prover: usize,
        paused: bool,
    ) -> Option<ProverStatus> {
        let status = self.provers.set_paused(prover, paused)?;
        info!(
            caller = identity.name,
            "{} prover {prover}",
            if paused { "pausing" } else { "resuming" }
        );
        Some(status)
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
        let Self { queue, admission, .. } = self;
        let (provers, census) = (self.prover_statuses(), queue.store.census());
        let keys = self.runner.circuits().into_iter().map(|(circuit, fault)| KeyStatus {
            kind: circuit.kind,
            sector_size: circuit.size.to_string(),
            fault,
        });
        let total =
            |field: &str, witnesses: u64| Some(all_processes_bytes(&provers, field)? + witnesses);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            dev_params: self.provers.keys.is_dev(),
            proofs_last_hour: self.metrics.proofs_last_hour(),
            queued: census.iter().map(|count| count.queued).sum(),
            running: queue.running_here(),
            sealing_paused: self.runner.is_sealing_paused(),
            job_budget_bytes: admission.memory.budget(),
            job_used_bytes: admission.memory.used(),
            host_bytes: total("VmRSS:", admission.batches.used()),
            peak_host_bytes: total("VmHWM:", admission.batches.peak()),
            provers,
            keys: keys.collect(),
            queued_by_kind: census.iter().map(|count| (name(count.kind), count.queued)).collect(),
            stranded: queue.store.stranded(),
            uploads: self.uploads.len(),
            refusals: self.refusals.recent(),
        }
    }

    /// A limited identity gets no refusals, which name other miners' sectors.
    pub fn status_for(&self, identity: &Identity) -> Status {
        let mut status = self.status();
        status.refusals.retain(|_| !identity.is_limited());
        status
    }

    /// For those of `jobs` that wait.
    pub async fn forecasts(&self, jobs: &[Job]) -> Result<HashMap<Uuid, Forecast>, Failure> {
        let waiting = jobs.iter().filter(|job| job.status() == JobStatus::Queued);
        let waiting: HashSet<Uuid> = waiting.map(|job| job.id).collect();
        if waiting.is_empty() {
            return Ok(HashMap::new());
        }
        let (line, census) = (self.queue.store.line().await?, self.queue.store.census());
        let is_ready = |prover: &&ProverStatus| prover.state == ProverState::Ready;
        let mut provers = self.prover_statuses().iter().filter(is_ready).count();
        if self.queue.has_other_replicas() {
            // While jobs wait, a replica like this one holds a job for each prover and one more.
            let (running, own) = (census.iter().map(|count| count.running), self.provers.count());
            provers = provers.max(running.sum::<usize>() * own / (own + 1));
        }
        let running = census.iter().map(|count| (count.kind, count.running));
        let forecasts =
            self.runner.pace.forecasts(&line, running, provers, self.runner.least_class());
        Ok(forecasts.filter(|(id, _)| waiting.contains(id)).collect())
    }

    /// The metrics, in the OpenMetrics text format.
    pub fn metrics_text(&self) -> String {
        self.metrics.encode(&self.status()).expect("a string takes any text")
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
                None if provers.iter().any(|prover| !prover.state.is_out()) => {
                    return None;
                }
                None if provers[0].state != ProverState::SetAside => {
                    (&provers[0], "is paused, and no other prover is in service")
                }
                None => (&provers[0], "is set aside, and no other prover is in service"),
            };
        let fault = prover.last_fault.as_ref().map(|fault| format!(": {fault}"));
        Some(format!("{} {what}{}", prover.name, fault.unwrap_or_default()))
    }
}
