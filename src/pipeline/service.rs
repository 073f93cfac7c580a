//! Puts the service together from its parts, and reports on the whole.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use opentelemetry::Context;
use tokio::{sync::watch, time::timeout};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, debug_span, info};
use uuid::Uuid;

use super::{
    admission::Admission,
    canary::Canary,
    denials::{Denial, Denials},
    forecast::Forecast,
    heap,
    identity::Identity,
    intake::{Intake, Submission},
    metrics::Metrics,
    refusals::{Reason, Refusal, Refusals},
    replicas,
    resources::Resources,
    runner::Runner,
    status::{KeyStatus, Status, all_processes_bytes},
    trace::job_span,
};
use crate::{
    filecoin::{Circuit, Remarks},
    health::Fault,
    keys::{KeyFolder, WatchedKeys},
    provers::{ProverState, ProverStatus, Provers, Settings},
    queue::{Filter, Job, JobStatus, Queue, Store, name},
    worker::Launch,
};

/// How long a stopping replica tries to hand its running jobs back.
const HAND_BACK_TIME: Duration = Duration::from_secs(2);
/// How long a read of a job waits for its place in a fleet's queue.
const FORECAST_PATIENCE: Duration = Duration::from_secs(1);

pub struct Limits {
    /// The host memory that jobs share.
    pub job_bytes: u64,
    /// The host memory for arriving bodies, and for the requests of PoSts.
    pub body_bytes: u64,
    /// The time between canaries, for each prover and key. Zero turns them off.
    pub canary_interval: Duration,
    pub max_queued: usize,
    /// The most bodies of each class that are unpacked or checked at once.
    pub max_uploads: usize,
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
    denials: Denials,
    /// Counts the submissions under way: each holds a token until it is answered.
    uploads: TaskTracker,
    admission: Arc<Admission>,
    pub(super) runner: Arc<Runner>,
    pub(super) canary: Arc<Canary>,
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
        let Limits {
            job_bytes,
            body_bytes,
            max_queued,
            max_uploads,
            retention,
            provers,
            canary_interval,
        } = limits;
        heap::keep_little();
        let (started, metrics) = (Instant::now(), Arc::new(Metrics::default()));
        let counters = metrics.clone();
        let queue = Queue::start(store, move |job| counters.count(job));
        tokio::spawn(queue.clone().forget_old_jobs(retention));

        let admission = Admission::new(job_bytes, body_bytes, max_uploads, launches.len());
        let provers = Provers::start(launches, WatchedKeys::start(keys).await?, provers).await?;
        let resources = Arc::new(Resources::new(admission.clone(), provers.clone())?);
        let canary = Canary::start(resources.clone(), canary_interval);
        let parsing_pool = resources.parsing_pool.clone();
        let runner = Runner::start(queue.clone(), resources, metrics.clone()).await;
        let intake = Arc::new(Intake {
            queue: queue.clone(),
            admission: admission.clone(),
            provers: provers.clone(),
            runner: runner.clone(),
            parsing_pool,
            max_queued,
            held_calls: Default::default(),
        });
        let (refusals, denials, uploads) = Default::default();
        tokio::spawn(replicas::keep_reporting(queue.clone(), provers.clone()));
        Ok(Arc::new(Self {
            intake,
            queue,
            provers,
            metrics,
            refusals,
            denials,
            uploads,
            admission,
            runner,
            canary,
            started,
        }))
    }

    /// Makes a job of the submission that `receive` gives, or else records the refusal. The job
    /// continues the trace in `parent`.
    pub async fn submit<E: Reason>(
        &self,
        identity: Arc<Identity>,
        parent: Context,
        remarks: Arc<Remarks>,
        receive: impl Future<Output = Result<Submission, E>>,
    ) -> Result<Job, E> {
        let (id, _upload) = (Uuid::new_v4(), self.uploads.token());
        let span = job_span(parent, id, identity.name.as_deref());
        let accept = async {
            let submission = receive.instrument(debug_span!("receive")).await?;
            let job = self.intake.submit(id, identity.clone(), submission, remarks.clone()).await?;
            Ok(self.show(job))
        };
        accept.instrument(span).await.inspect_err(|reason: &E| {
            let refusal = Refusal::new(remarks.kind.get().copied(), reason);
            self.metrics.count_refusal(&refusal);
            self.refusals.note(refusal, &identity);
        })
    }

    /// Records a denied call, for the metrics, the status and the log.
    pub fn note_denial(&self, denial: Denial) {
        self.metrics.count_denial(&denial);
        self.denials.note(denial);
    }

    /// One job as clients see it. See [`Self::shown`].
    pub fn show(&self, job: Job) -> Job {
        self.shown(vec![job]).remove(0)
    }

    /// Returns the job once it has ended or `wait` is up. `None` if there is no such job, or `identity`
    /// may not see it.
    pub async fn job(
        &self,
        identity: &Identity,
        id: Uuid,
        wait: Duration,
    ) -> Result<Option<Job>, Fault> {
        let job = match self.queue.job(id, Duration::ZERO).await? {
            Some(job) if !identity.sees(&job) => None,
            Some(job) if !job.has_ended() && !wait.is_zero() => self.queue.job(id, wait).await?,
            job => job,
        };
        Ok(job.map(|job| self.show(job)))
    }

    /// Watches a job's changes, if `identity` may see it. Pass each value through [`Self::show`] before a
    /// client gets it.
    pub async fn follow(
        &self,
        identity: &Identity,
        id: Uuid,
    ) -> Result<Option<watch::Receiver<Job>>, Fault> {
        Ok(self.queue.follow(id).await?.filter(|job| identity.sees(&job.borrow())))
    }

    /// A page of the jobs that `identity` may see, and the cursor of the next if there is one.
    pub async fn list(
        &self,
        identity: &Identity,
        filter: Filter,
    ) -> Result<(Vec<Job>, Option<i64>), Fault> {
        let (jobs, next) = self
            .queue
            .store
            .list(Filter { miners: identity.narrow(filter.miners), ..filter })
            .await?;
        let current =
            |job: Job| self.queue.posts.follow(job.id).map_or(job, |post| post.borrow().clone());
        Ok((self.shown(jobs.into_iter().map(current).collect()), next))
    }

    /// Cancels a job that `identity` may see, unless it has ended already, and returns it.
    pub async fn cancel(&self, identity: &Identity, id: Uuid) -> Result<Option<Job>, Fault> {
        match self.job(identity, id, Duration::ZERO).await? {
            Some(job) if !job.has_ended() => {
                info!(job = %id, caller = identity.name, "cancelling");
                Ok(self.queue.cancel(id).await?.map(|job| self.show(job)))
            }
            ended_or_missing => Ok(ended_or_missing),
        }
    }

    /// Pauses or resumes sealing. During a pause, sealing jobs are still accepted, and wait.
    pub fn set_sealing_paused(&self, identity: &Identity, paused: bool) {
        info!(caller = identity.name, "{} sealing", if paused { "pausing" } else { "resuming" });
        self.runner.set_sealing_paused(paused);
    }

    /// Pauses or resumes a prover, and returns its status. `None` if there is no such prover.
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

    /// Accepts and starts only PoSts from now on. Returns at the first moment with no job to run.
    pub async fn drain(&self) {
        self.runner.drain().await;
    }

    pub fn is_draining(&self) -> bool {
        self.runner.is_draining()
    }

    /// Stops claiming jobs, and requeues those that still run, for another replica or the next start.
    pub async fn leave(&self) {
        self.runner.stop();
        let withdraw = timeout(HAND_BACK_TIME, self.queue.store.withdraw_report());
        let _ = tokio::join!(self.queue.hand_all_back(HAND_BACK_TIME), withdraw);
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    fn prover_statuses(&self) -> Vec<ProverStatus> {
        self.provers.activities().into_iter().map(|activity| activity.status).collect()
    }

    pub fn status(&self) -> Status {
        let Self { queue, admission, .. } = self;
        let (provers, census, keys) = (self.prover_statuses(), queue.census(), &self.provers.keys);
        let key_status = |circuit: Circuit| {
            let fault =
                keys.states.file_fault(circuit).or_else(|| self.provers.choices(circuit).err());
            let fault =
                fault.or_else(|| self.provers.size_fault(circuit)).map(|fault| fault.detail);
            KeyStatus {
                kind: circuit.kind,
                sector_size: circuit.size.to_string(),
                fault,
                derived: keys.states.choices(circuit)[0].derived,
                advice: keys.states.advice(circuit),
            }
        };
        let keys = Circuit::all().filter(|&circuit| keys.states.is_known(circuit)).map(key_status);
        let total =
            |field: &str, witnesses: u64| Some(all_processes_bytes(&provers, field)? + witnesses);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            replica: queue.store.replica_name().map(Into::into),
            dev_params: self.provers.keys.is_dev(),
            backend: self.provers.backend.into(),
            proofs_last_hour: self.metrics.proofs_last_hour(),
            queued: census.iter().map(|count| count.queued).sum(),
            running: queue.running_here(),
            sealing_paused: self.runner.is_sealing_paused(),
            job_budget_bytes: admission.memory.budget(),
            job_used_bytes: admission.memory.used(),
            host_bytes: total("VmRSS:", admission.witness_bytes.now()),
            peak_host_bytes: total("VmHWM:", admission.witness_bytes.peak()),
            provers,
            keys: keys.collect(),
            queued_by_kind: census.iter().map(|count| (name(count.kind), count.queued)).collect(),
            stranded: self.stranded(),
            faults: self.faults(),
            volatile_posts: queue.posts.volatile().len(),
            body_bytes: admission.bodies.used(),
            uploads: self.uploads.len(),
            refusals: self.refusals.recent(),
            denials: self.denials.all(),
        }
    }

    /// The status as `identity` may see it. A token limited to some miners gets no refusals or denials,
    /// which name other miners' sectors and clients.
    pub fn status_for(&self, identity: &Identity) -> Status {
        let mut status = self.status();
        status.refusals.retain(|_| !identity.is_limited());
        status.denials.retain(|_| !identity.is_limited());
        status
    }

    /// The forecasts of the waiting jobs among `jobs`. Empty if the store is slow to list the queue.
    pub async fn forecasts(&self, jobs: &[Job]) -> HashMap<Uuid, Forecast> {
        let waiting = jobs.iter().filter(|job| job.status() == JobStatus::Queued);
        let waiting: HashSet<Uuid> = waiting.map(|job| job.id).collect();
        if waiting.is_empty() {
            return HashMap::new();
        }
        let Ok(Ok(line)) = timeout(FORECAST_PATIENCE, self.queue.store.line()).await else {
            return HashMap::new();
        };
        let census = self.queue.census();
        let is_ready = |prover: &&ProverStatus| prover.state == ProverState::Ready;
        let mut provers = self.prover_statuses().iter().filter(is_ready).count();
        if self.queue.has_other_replicas() {
            // While jobs wait, a replica like this one holds a job for each prover and one more.
            let (running, own) = (census.iter().map(|count| count.running), self.provers.count());
            provers = provers.max(running.sum::<usize>() * own / (own + 1));
        }
        let running = census.iter().map(|count| (count.kind, count.running));
        let forecasts =
            self.runner.proof_times.forecasts(&line, running, provers, self.runner.least_class());
        forecasts.filter(|(id, _)| waiting.contains(id)).collect()
    }

    /// The metrics, in the OpenMetrics text format, with only the miners that `identity` may see.
    pub fn metrics_text(&self, identity: &Identity) -> String {
        self.metrics.encode(&self.status(), identity).expect("a string takes any text")
    }
}
