//! Admission, scheduling and provers: from a stored request to a verified proof.

mod gate;
mod intake;
mod jobs;
mod metrics;
mod prover;
mod proving;
mod rank;
mod residents;
mod run;
mod tasks;
mod trace;

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Span;
use utoipa::ToSchema;
use uuid::Uuid;

use self::{gate::Gate, jobs::Live, metrics::Metrics, tasks::Tasks};
pub use self::{
    intake::{LARGE_BODY_BYTES, Upload},
    prover::ProverStatus,
    trace::job_span,
};
use crate::{
    backend::Backend,
    filecoin::{KeyFolder, Request},
    store::{Failure, Job, Store},
};

/// A request's body, its decoded vanilla proofs and their parsed form, in bodies.
const PARSE_FACTOR: u64 = 3;

/// How many large bodies are checked at once, so that a burst of them takes little memory.
const LARGE_CHECKS: usize = 3;

pub struct Limits {
    /// The host memory that jobs share.
    pub job_bytes: u64,
    pub max_queued: usize,
    /// How long a job can be read after it ends.
    pub retention: Duration,
}

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Status {
    /// Jobs that wait for admission.
    pub queued: usize,
    /// The host memory that jobs share.
    pub job_budget_bytes: u64,
    /// How much of it is taken.
    pub job_used_bytes: u64,
    /// The most memory that the process has had resident, where the system reports it.
    pub peak_host_bytes: Option<u64>,
    pub provers: Vec<ProverStatus>,
}

pub struct Service {
    pub store: Store,
    keys: Arc<KeyFolder>,
    gate: Gate,
    /// Turns to hold a batch of witnesses. Admission has counted their bytes already.
    batches: Gate,
    /// Turns to make one. Batches that shared the cores would all be ready as late as the last.
    makers: Gate,
    large_checks: Semaphore,
    tasks: Arc<Tasks>,
    /// The second is for critical jobs, which would otherwise wait for the first to run dry.
    witness_pools: [ThreadPool; 2],
    provers: Vec<Arc<Mutex<ProverStatus>>>,
    /// The jobs that have not ended. The store has the others.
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

fn peak_host_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}

impl Service {
    /// Starts a prover on each back end, and queues the `unfinished` jobs. It needs a runtime.
    pub fn start<B: Backend>(
        backends: Vec<B>,
        keys: KeyFolder,
        (store, unfinished): (Store, Vec<Job>),
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let (keys, tasks) = (Arc::new(keys), Arc::new(Tasks::default()));
        let pool = |name: &'static str| {
            ThreadPoolBuilder::new().thread_name(move |i| format!("{name}-{i}")).build()
        };
        let service = Arc::new(Self {
            store,
            // A job for each prover, one being prepared, and one being verified.
            gate: Gate::new(limits.job_bytes, backends.len() + 2),
            // A batch for each prover, and the next.
            batches: Gate::new(0, backends.len() + 1),
            makers: Gate::new(0, backends.len()),
            large_checks: Semaphore::new(LARGE_CHECKS),
            provers: backends
                .into_iter()
                .map(|backend| prover::spawn(backend, keys.clone(), tasks.clone()))
                .collect::<Result<_>>()?,
            keys,
            tasks,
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
        tokio::spawn(service.clone().forget_old_jobs(limits.retention));
        Ok(service)
    }

    /// Refuses new jobs, starts no waiting one, and returns when the running ones have ended.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.runs.close();
        self.runs.wait().await;
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    pub fn status(&self) -> Status {
        Status {
            queued: self.queued.load(Relaxed),
            job_budget_bytes: self.gate.budget(),
            job_used_bytes: self.gate.used(),
            peak_host_bytes: peak_host_bytes(),
            provers: self.provers.iter().map(|prover| prover.lock().clone()).collect(),
        }
    }
}
