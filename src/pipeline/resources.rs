//! What a running job works with.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};
use uuid::Uuid;

use super::admission::Admission;
use crate::{
    filecoin::Priority,
    health::{Fault, compute},
    provers::Provers,
    queue::{Claim, Class, Job, Rank, Timings, ms},
};

pub const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

/// What all jobs share.
pub struct Resources {
    pub admission: Arc<Admission>,
    pub provers: Arc<Provers>,
    pub parsing_pool: ParsingPool,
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
            parsing_pool: ParsingPool(pool("parsing")?),
        })
    }

    /// The threads that compute for a job of this rank.
    pub fn pool(&self, rank: &Rank) -> Arc<ThreadPool> {
        let is_urgent = rank.urgency().is_critical_post();
        Arc::clone(if is_urgent { &self.urgent_pool } else { &self.witness_pool })
    }
}

/// The threads that parse sealing's requests. They do nothing else, so no PoSt's work waits for them.
#[derive(Clone)]
pub struct ParsingPool(Arc<ThreadPool>);

impl ParsingPool {
    /// Runs the parser of a request of this class, and blocks. A PoSt's runs on the caller's thread.
    pub fn run<T: Send>(&self, class: Class, parser: impl FnOnce() -> T + Send) -> T {
        if class.is_post() { parser() } else { self.0.install(parser) }
    }
}

/// Whom a proof is made for: a job, or the canary.
pub struct Ticket<'a> {
    pub id: Uuid,
    pub rank: Rank,
    claim: Option<&'a Claim>,
    /// For the canary, the prover that it tests.
    pub tested: Option<usize>,
}

impl<'a> Ticket<'a> {
    pub fn of_job(claim: &'a Claim) -> Self {
        Self { id: claim.job().id, rank: claim.rank.clone(), claim: Some(claim), tested: None }
    }

    /// A canary's ticket, which ranks as a WinningPoSt behind every real one.
    pub fn of_canary(id: Uuid, prover: usize) -> Self {
        let rank = Rank::new(Class::Winning, Priority::Critical, None, i64::MAX);
        Self { id, rank, claim: None, tested: Some(prover) }
    }

    /// Records a job's progress.
    pub fn update(&self, change: impl FnOnce(&mut Job)) {
        if let Some(claim) = self.claim {
            claim.update(change);
        }
    }
}

/// Runs a stage of a job in `span`, and adds its time to one of the job's timings.
pub async fn stage<T>(
    ticket: &Ticket<'_>,
    span: Span,
    timing: fn(&mut Timings) -> &mut u64,
    work: impl Future<Output = T>,
) -> T {
    let start = Instant::now();
    let value = work.instrument(span).await;
    ticket.update(|job| *timing(&mut job.timings) += ms(start.elapsed()));
    value
}

/// Tracks a job's work on other threads, which keeps running if the job is cancelled.
#[derive(Default)]
pub struct Threads(TaskTracker);

impl Threads {
    /// Runs `work` with [`compute`], and tracks it until it ends.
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
