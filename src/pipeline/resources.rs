//! What a running job works with.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use super::admission::Admission;
use crate::{
    health::{Fault, compute},
    provers::Provers,
    queue::{Claim, Rank, Timings, ms},
};

pub const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

/// What all jobs share.
pub struct Resources {
    pub admission: Arc<Admission>,
    pub provers: Arc<Provers>,
    witness_pool: Arc<ThreadPool>,
    /// Threads for critical PoSts' witnesses, which would otherwise wait until the other pool is idle.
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
        let is_urgent = rank.level().is_critical_post();
        Arc::clone(if is_urgent { &self.urgent_pool } else { &self.witness_pool })
    }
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

/// A job's work on other threads, which goes on when the job is cancelled.
#[derive(Default)]
pub struct Threads(TaskTracker);

impl Threads {
    /// As [`compute`].
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Fault> {
        let running = self.0.token();
        compute(move || {
            let _running = running;
            work()
        })
        .await
    }

    pub async fn ended(&self) {
        self.0.close();
        self.0.wait().await;
    }
}
