//! What a running job works with.

use std::{
    collections::HashSet,
    fs, io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use flate2::Crc;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use rustix::io::Errno;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span, warn};

use super::admission::Admission;
use crate::{
    failure::Failure,
    filecoin::{Circuit, Priority},
    keys::KeyHealth,
    provers::Provers,
    queue::{Claim, Level, Rank, Timings, ms},
};

pub const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

/// What all jobs share.
pub struct Resources {
    pub admission: Arc<Admission>,
    pub provers: Arc<Provers>,
    pub key_health: Arc<KeyHealth>,
    /// The circuits of which upstream's verifier has accepted a proof, and so keeps the key, each
    /// with whether that was an aggregate.
    pub verified: Mutex<HashSet<(Circuit, bool)>>,
    witness_pool: Arc<ThreadPool>,
    /// Threads for critical jobs' witnesses, which would otherwise wait until the other pool is idle.
    urgent_pool: Arc<ThreadPool>,
}

impl Resources {
    pub fn new(
        admission: Arc<Admission>,
        provers: Arc<Provers>,
        key_health: Arc<KeyHealth>,
    ) -> Result<Self> {
        let pool = |name: &'static str| {
            ThreadPoolBuilder::new()
                .thread_name(move |i| format!("{name}-{i}"))
                .build()
                .map(Arc::new)
        };
        Ok(Self {
            admission,
            provers,
            key_health,
            verified: Mutex::default(),
            witness_pool: pool("witness")?,
            urgent_pool: pool("urgent-witness")?,
        })
    }

    /// The threads that compute for a job of this rank.
    pub fn pool(&self, rank: &Rank) -> Arc<ThreadPool> {
        let is_urgent = rank.level() >= Level::Asked(Priority::Critical);
        Arc::clone(if is_urgent { &self.urgent_pool } else { &self.witness_pool })
    }
}

/// Runs CPU work off the runtime's threads, in the caller's span.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(Failure::prover)?
}

/// Runs a stage of a job in `span`, and adds its time to one of the job's timings.
pub async fn stage<T>(
    claim: &Claim,
    span: Span,
    timing: fn(&mut Timings) -> &mut u64,
    work: impl Future<Output = T>,
) -> T {
    let start = Instant::now();
    let value = work.instrument(span).await;
    claim.update(|job| *timing(&mut job.timings) += ms(start.elapsed()));
    value
}

/// Whether an error is for want of file descriptors or memory.
pub fn is_shortage(error: &anyhow::Error) -> bool {
    let mut numbers =
        error.chain().filter_map(|cause| Errno::from_io_error(cause.downcast_ref::<io::Error>()?));
    numbers.any(|number| matches!(number, Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// A job's work on other threads, which goes on when the job is cancelled.
#[derive(Default)]
pub struct Threads(TaskTracker);

impl Threads {
    /// As [`blocking`].
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let running = self.0.token();
        blocking(move || {
            let _running = running;
            work()
        })
        .await
    }

    /// The same, again and again while it fails for a shortage, which is no
    /// fault of the job. Any other error is a `failure`.
    pub async fn run_patiently<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Clone + Send + 'static,
        failure: fn(anyhow::Error) -> Failure,
    ) -> Result<T, Failure> {
        loop {
            let work = work.clone();
            match self.run(move || Ok(work())).await? {
                Err(error) if is_shortage(&error) => warn!("it waits: {error:#}"),
                outcome => return outcome.map_err(failure),
            }
            tokio::time::sleep(SHORTAGE_PAUSE).await;
        }
    }

    pub async fn ended(&self) {
        self.0.close();
        self.0.wait().await;
    }
}

/// A stored request, if it has its checksum. It blocks.
pub fn read_request(path: &Path, checksum: Option<u32>) -> Result<Vec<u8>> {
    let body = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    if let Some(checksum) = checksum {
        let mut found = Crc::new();
        found.update(&body);
        ensure!(
            checksum == found.sum(),
            "{} has changed on the disk since it was stored",
            path.display()
        );
    }
    Ok(body)
}
