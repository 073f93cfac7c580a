//! Admission and attempts: from a stored request to a verified proof.

mod attempts;
mod claiming;
mod gate;
mod intake;
mod jobs;
mod metrics;
mod proving;
mod run;
mod status;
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

use self::{gate::Gate, jobs::Live, metrics::Metrics};
pub use self::{
    intake::{LARGE_BODY_BYTES, Upload},
    status::Status,
    trace::job_span,
};
use crate::{
    failure::Failure,
    filecoin::Request,
    fleet::Replica,
    groth16::batch_limit,
    keys::KeyFolder,
    provers::{Provers, Settings},
    store::{Job, Store},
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
    pub provers: Settings,
}

pub struct Service {
    pub store: Store,
    /// With it, accepted jobs go to the fleet, and the jobs that run here are claimed from there.
    fleet: Option<Arc<Replica>>,
    dev_params: bool,
    started: Instant,
    pub provers: Arc<Provers>,
    gate: Gate,
    /// Turns to hold a batch of witnesses. Admission has counted their bytes already.
    batches: Gate,
    /// Turns to make one. Batches that shared the cores would all be ready as late as the last.
    makers: Gate,
    /// The second is for large bodies.
    checks: [Semaphore; 2],
    /// For witnesses. The second is for critical jobs, which would otherwise wait for the first to run dry.
    pools: [ThreadPool; 2],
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
pub fn host_bytes(body_bytes: u64, partitions: usize, witness_bytes: u64) -> u64 {
    let witnesses = partitions.min(2 * batch_limit(witness_bytes));
    PARSE_FACTOR * body_bytes + witnesses as u64 * witness_bytes
}

fn job_bytes(job: &Job) -> u64 {
    host_bytes(job.body_bytes, job.progress.partitions, job.witness_bytes)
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
            provers: Provers::start(launches, keys, limits.provers)?,
            pools: [pool("witness")?, pool("urgent-witness")?],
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
