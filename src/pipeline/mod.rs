//! Admission, scheduling and provers: from a stored request to a verified proof.

mod attempts;
mod claiming;
mod errands;
mod gate;
mod health;
mod intake;
mod jobs;
mod metrics;
mod preload;
mod prover;
mod proving;
mod rank;
mod run;
mod status;
mod supervisor;
mod tasks;
mod trace;

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Span;
use uuid::Uuid;

pub use self::{
    errands::Errand,
    health::{ProverState, ProverStatus},
    intake::{LARGE_BODY_BYTES, Upload},
    status::{Activity, Status},
    trace::job_span,
};
use self::{
    gate::Gate,
    jobs::Live,
    metrics::Metrics,
    supervisor::{Post, Shared},
    tasks::Tasks,
};
use crate::{
    filecoin::{Circuit, KeyFolder, Request},
    fleet::Replica,
    store::{Failure, Job, Store},
    worker::Launch,
};

/// A request's body, its decoded vanilla proofs and their parsed form, in bodies.
const PARSE_FACTOR: u64 = 3;

/// How many bodies, large or small, are checked at once, so that a burst of them takes little memory.
const CHECKS: usize = 3;

pub struct Limits {
    /// The host memory that jobs share.
    pub job_bytes: u64,
    pub max_queued: usize,
    /// How long a job can be read after it ends.
    pub retention: Duration,
    /// How long a worker may take over a task before it counts as hung.
    pub task_timeout: Duration,
    /// The circuits whose keys stay loaded. Any other's goes after `key_idle_timeout`.
    pub preload: Vec<Circuit>,
    pub key_idle_timeout: Duration,
}

pub struct Service {
    pub store: Store,
    /// With it, accepted jobs go to the fleet, and the jobs that run here are claimed from there.
    fleet: Option<Arc<Replica>>,
    dev_params: bool,
    started: Instant,
    shared: Arc<Shared>,
    gate: Gate,
    /// Turns to hold a batch of witnesses. Admission has counted their bytes already.
    batches: Gate,
    /// Turns to make one. Batches that shared the cores would all be ready as late as the last.
    makers: Gate,
    /// The second is for large bodies.
    checks: [Semaphore; 2],
    /// The second is for critical jobs, which would otherwise wait for the first to run dry.
    witness_pools: [ThreadPool; 2],
    posts: Vec<Arc<Post>>,
    /// Spreads the retries of rejected proofs over the provers.
    retries: AtomicUsize,
    /// The jobs that wait or run here. The store has the others.
    live: Mutex<HashMap<Uuid, Live>>,
    pub metrics: Metrics,
    runs: TaskTracker,
    draining: CancellationToken,
    /// The provers' time on the last job that succeeded.
    last_prove_ms: AtomicU64,
    queued: AtomicUsize,
    max_queued: usize,
}

/// Runs CPU work off the runtime's threads, in the caller's span.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(Failure::prover)?
}

/// The host memory that a job needs while it runs: its request, and two batches of witnesses.
fn job_bytes(job: &Job) -> u64 {
    let witnesses = job.progress.partitions.min(2 * tasks::batch_limit(job.witness_bytes));
    PARSE_FACTOR * job.body_bytes + witnesses as u64 * job.witness_bytes
}

fn read_request(path: &Path) -> Result<Request, Failure> {
    Ok(Request::parse(&std::fs::read(path).map_err(Failure::storage)?)?)
}

impl Service {
    /// Starts a prover for each launch, and queues the `unfinished` jobs. It needs a runtime.
    pub fn start(
        launches: Vec<Launch>,
        keys: KeyFolder,
        (store, unfinished): (Store, Vec<Job>),
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let (provers, dev_params) = (launches.len(), launches[0].setup.dev_params);
        let shared = Arc::new(Shared {
            tasks: Tasks::new(provers),
            keys: keys.into(),
            preloads: limits.preload.into_iter().map(Into::into).collect(),
            task_timeout: limits.task_timeout,
            key_idle_timeout: limits.key_idle_timeout,
        });
        let pool = |name: &'static str| {
            ThreadPoolBuilder::new().thread_name(move |i| format!("{name}-{i}")).build()
        };
        let service = Arc::new(Self {
            fleet: store.fleet().cloned().map(Replica::join),
            store,
            dev_params,
            started: Instant::now(),
            // A job for each prover, one being prepared, and one being verified.
            gate: Gate::new(limits.job_bytes, provers + 2),
            // A batch for each prover, and the next.
            batches: Gate::new(u64::MAX, provers + 1),
            makers: Gate::new(0, provers),
            checks: [CHECKS; 2].map(Semaphore::new),
            posts: supervisor::start(launches, &shared)?,
            shared,
            retries: AtomicUsize::new(0),
            witness_pools: [pool("witness")?, pool("urgent-witness")?],
            live: Mutex::default(),
            metrics: Metrics::default(),
            runs: TaskTracker::new(),
            draining: CancellationToken::new(),
            last_prove_ms: AtomicU64::new(0),
            queued: AtomicUsize::new(0),
            max_queued: limits.max_queued,
        });
        service.resume(unfinished);
        if let Some(replica) = service.fleet.clone() {
            service.runs.spawn(service.clone().claim_jobs(replica));
        }
        tokio::spawn(service.clone().forget_old_jobs(limits.retention));
        Ok(service)
    }

    /// Refuses new jobs, starts no waiting one, and returns when the running ones have ended.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.runs.close();
        self.runs.wait().await;
    }

    /// Leaves the jobs that still run to the fleet, if there is one, which need not wait out their leases.
    pub async fn leave(&self) {
        if let Some(replica) = &self.fleet {
            let _ = tokio::time::timeout(Duration::from_secs(2), replica.hand_all_back()).await;
        }
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }
}
