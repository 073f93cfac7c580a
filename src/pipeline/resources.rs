//! What a running job works with.

use std::{path::Path, sync::Arc, time::Instant};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tracing::{Instrument, Span};

use super::admission::Admission;
use crate::{
    failure::Failure,
    filecoin::{Priority, Request},
    provers::Provers,
    queue::{Claim, Level, Rank, Timings, ms},
};

/// What all jobs share.
pub struct Resources {
    pub admission: Arc<Admission>,
    pub provers: Arc<Provers>,
    witness_pool: Arc<ThreadPool>,
    /// Threads for critical jobs' witnesses, which would otherwise wait until the other pool is idle.
    urgent_pool: Arc<ThreadPool>,
}

impl Resources {
    pub fn new(admission: Arc<Admission>, provers: Arc<Provers>) -> Result<Self> {
        let pool = |name: &'static str| {
            ThreadPoolBuilder::new()
                .thread_name(move |i| format!("{name}-{i}"))
                .build()
                .map(Arc::new)
        };
        Ok(Self {
            admission,
            provers,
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

/// Reads and parses a spooled request, blocking the thread.
pub fn read_request(path: &Path) -> Result<Request, Failure> {
    Ok(Request::parse(&std::fs::read(path).map_err(Failure::storage)?)?)
}
