//! Admission, scheduling and provers: from a stored request to a verified proof.

mod failure;
mod gate;
mod job;
mod prover;
mod rank;
mod residents;
mod run;
mod spool;
mod tasks;

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use futures_util::future::OptionFuture;
use opentelemetry::trace::TraceContextExt;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};
use tempfile::TempPath;
use tokio::sync::{Semaphore, watch};
use tracing::{Instrument, Span, debug_span, info, warn};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::{
    failure::Failure,
    job::{Job, Progress, State, Timings},
    prover::ProverStatus,
    spool::Spool,
};
use self::{gate::Gate, rank::Rank, run::Run, tasks::Tasks};
use crate::{
    backend::Backend,
    filecoin::{KeyFolder, Kind, Request},
};

/// How long a job can be read after it ends.
const RETENTION: Duration = Duration::from_secs(24 * 60 * 60);

/// A request's body, its decoded vanilla proofs and their parsed form, in bodies.
const PARSE_FACTOR: u64 = 3;

/// How many large bodies are checked at once, so that a burst of them takes little memory. A
/// WinningPoSt's is small, and never waits behind them.
const LARGE_CHECKS: usize = 3;
const LARGE_BODY_BYTES: u64 = 1 << 20;

pub struct Limits {
    /// The host memory that jobs share.
    pub job_bytes: u64,
    pub max_queued: usize,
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
    pub spool: Spool,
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
    jobs: Mutex<HashMap<Uuid, watch::Receiver<Job>>>,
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

fn read_request(path: &Path) -> Result<Request, Failure> {
    Ok(Request::parse(&std::fs::read(path).map_err(Failure::storage)?)?)
}

fn peak_host_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}

impl Service {
    /// Starts a prover on each back end.
    pub fn start<B: Backend>(
        backends: Vec<B>,
        keys: KeyFolder,
        spool: Spool,
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let (keys, tasks) = (Arc::new(keys), Arc::new(Tasks::default()));
        let pool = |name: &'static str| {
            ThreadPoolBuilder::new().thread_name(move |i| format!("{name}-{i}")).build()
        };
        Ok(Arc::new(Self {
            spool,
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
            jobs: Mutex::default(),
            queued: AtomicUsize::new(0),
            max_queued: limits.max_queued,
        }))
    }

    /// Checks a stored request and queues it. The job's span is the current one.
    pub async fn submit(self: &Arc<Self>, body: TempPath, body_bytes: u64) -> Result<Job, Failure> {
        let (service, path) = (self.clone(), body.to_path_buf());
        let turn = OptionFuture::from(
            (body_bytes > LARGE_BODY_BYTES).then(|| self.large_checks.acquire()),
        )
        .await;
        let parsing = self.gate.borrow(PARSE_FACTOR * body_bytes).await?;
        let check = blocking(move || {
            let Request { priority, deadline, statement } = read_request(&path)?;
            let witness_bytes = statement.witness_bytes()?;
            service.keys.inspect(statement.circuit()).map_err(Failure::key)?;
            if statement.aggregates() {
                service.keys.ensure_srs().map_err(Failure::key)?;
            }
            Ok((Rank::new(priority, deadline), statement, witness_bytes))
        });
        let (rank, statement, witness_bytes) = check.instrument(debug_span!("check")).await?;
        drop((parsing, turn));

        let (circuit, partitions) = (statement.circuit(), statement.partitions());
        let batch = tasks::batch_limit(witness_bytes);
        let bytes = PARSE_FACTOR * body_bytes + partitions.min(2 * batch) as u64 * witness_bytes;
        self.gate.check(bytes)?;
        self.enter_queue(circuit.kind)?;
        let job = Job {
            id: Uuid::new_v4(),
            kind: circuit.kind,
            priority: rank.priority(),
            state: State::Queued,
            progress: Progress { partitions_done: 0, partitions },
            timings: Timings::default(),
            trace_id: Span::current().context().span().span_context().trace_id().to_string(),
        };
        Span::current().record("id", job.id.to_string());
        info!(partitions, "accepted a {circuit}");
        let (sender, receiver) = watch::channel(job.clone());
        self.jobs.lock().insert(job.id, receiver.clone());

        let run = Run { service: self.clone(), job: sender, rank, body, bytes, batch };
        let (service, span, id) = (self.clone(), Span::current(), job.id);
        tokio::spawn(async move {
            run.finish(statement).instrument(span.clone()).await;
            match &*receiver.borrow() {
                Job { state: State::Failed(failure), .. } => {
                    warn!(parent: &span, error = ?failure.to_string(), "failed")
                }
                Job { timings, .. } => {
                    info!(parent: &span, total_ms = timings.total_ms, "succeeded")
                }
            }
            drop(span);
            tokio::time::sleep(RETENTION).await;
            service.jobs.lock().remove(&id);
        });
        Ok(job)
    }

    /// The last tenth of the queue is kept for PoSt.
    fn enter_queue(&self, kind: Kind) -> Result<(), Failure> {
        let limit = match kind {
            Kind::Porep | Kind::Snap => self.max_queued - self.max_queued / 10,
            Kind::WindowPost | Kind::WinningPost => self.max_queued,
        };
        let entered = self
            .queued
            .fetch_update(Relaxed, Relaxed, |queued| (queued < limit).then_some(queued + 1));
        entered.map(drop).map_err(Failure::QueueFull)
    }

    fn leave_queue(&self) {
        self.queued.fetch_sub(1, Relaxed);
    }

    /// The job, as soon as it has ended or `wait` is up.
    pub async fn job(&self, id: Uuid, wait: Duration) -> Option<Job> {
        let mut job = self.jobs.lock().get(&id)?.clone();
        let _ = tokio::time::timeout(wait, job.wait_for(Job::has_ended)).await;
        Some(job.borrow().clone())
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
