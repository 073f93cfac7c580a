//! From an uploaded request to a stored job, or to the reason for refusing it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use jiff::Timestamp;
use tempfile::TempPath;
use tracing::{Instrument, Span, debug_span, info};
use uuid::Uuid;

use super::{
    PARSE_FACTOR, Service, blocking, gate::Permit, job_bytes, rank::Class, read_request, trace,
};
use crate::{
    filecoin::{Request, Statement},
    store::{Failure, Fingerprint, Job, Progress, State, Timings},
};

/// Larger bodies take turns of their own. A WinningPoSt's is smaller, so it never waits behind them.
pub const LARGE_BODY_BYTES: u64 = 1 << 20;

/// A request's body, synced to the spool.
pub struct Upload {
    pub path: TempPath,
    pub bytes: u64,
    /// If it has an Idempotency-Key.
    pub fingerprint: Option<Fingerprint>,
}

/// A place among the jobs that wait, which is given up on drop.
pub struct Place(Arc<Service>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.queued.fetch_sub(1, Relaxed);
    }
}

impl Service {
    /// Checks a request, stores it and queues it. The job's span is the current one.
    pub async fn submit(self: &Arc<Self>, id: Uuid, upload: Upload) -> Result<Job, Failure> {
        if let Some(fingerprint) = upload.fingerprint.clone()
            && let Some(earlier) = self.stored(move |store| store.repeated(&fingerprint)).await?
        {
            return Ok(self.current(earlier));
        }
        if self.is_draining() {
            return Err(Failure::Draining);
        }
        let large = upload.bytes > LARGE_BODY_BYTES;
        let _turn = self.checks[usize::from(large)].acquire().await;
        let class = if large { Class::Window } else { Class::Winning };
        let parsing = self.gate.borrow(class, PARSE_FACTOR * upload.bytes).await?;
        let (job, statement) = self.check(id, &upload).await?;
        self.gate.check(job_bytes(&job))?;
        let place = self.enter_queue(job.kind.into())?;

        let (run, new) = (self.enrol(job.clone()), job.clone());
        let insert =
            self.stored(move |store| store.insert(&new, upload.path, upload.fingerprint.as_ref()));
        if let Some(earlier) = insert.instrument(debug_span!("store")).await.transpose() {
            self.live.lock().remove(&id);
            return Ok(self.current(earlier?));
        }
        drop(parsing);
        info!(partitions = job.progress.partitions, "accepted a {}", statement.circuit());
        run.start(place, Some(statement));
        Ok(job)
    }

    async fn check(&self, id: Uuid, upload: &Upload) -> Result<(Job, Box<dyn Statement>), Failure> {
        let (keys, path, body_bytes) =
            (self.shared.keys.clone(), upload.path.to_path_buf(), upload.bytes);
        let (trace_id, span_id) = trace::ids(&Span::current());
        let check = blocking(move || {
            let Request { miner_id, priority, deadline, statement } = read_request(&path)?;
            let witness_bytes = statement.witness_bytes()?;
            keys.inspect(statement.circuit()).map_err(Failure::key)?;
            if statement.aggregates() {
                keys.ensure_srs().map_err(Failure::key)?;
            }
            let job = Job {
                id,
                kind: statement.circuit().kind,
                miner_id,
                priority,
                deadline,
                accepted_at: Timestamp::now(),
                state: State::Queued,
                progress: Progress { partitions_done: 0, partitions: statement.partitions() },
                timings: Timings::default(),
                trace_id,
                span_id,
                body_bytes,
                witness_bytes,
            };
            Ok((job, statement))
        });
        check.instrument(debug_span!("check")).await
    }

    /// Memory for work on a body whose kind is not known yet. It is at most half of the budget.
    pub async fn borrow(&self, bytes: u64) -> Result<Permit<'_>, Failure> {
        self.gate.borrow(Class::Window, bytes.min(self.gate.budget() / 2)).await
    }

    /// The last tenth of the queue is kept for PoSt.
    fn enter_queue(self: &Arc<Self>, class: Class) -> Result<Place, Failure> {
        let limit = match class {
            Class::Sealing => self.max_queued - self.max_queued / 10,
            Class::Window | Class::Winning => self.max_queued,
        };
        let entered = self.queued.fetch_update(Relaxed, Relaxed, |n| (n < limit).then_some(n + 1));
        entered.map(|_| Place(self.clone())).map_err(|waiting| {
            // A place comes free once the provers have ended this many jobs.
            let ms = (waiting + 1 - limit) as u64 * self.last_prove_ms.load(Relaxed);
            let retry_after_seconds = ms.div_ceil(1000 * self.posts.len() as u64).max(1);
            Failure::QueueFull { waiting, retry_after_seconds }
        })
    }

    /// An accepted job has its place whatever the limit is now.
    pub(super) fn resume(self: &Arc<Self>, unfinished: Vec<Job>) {
        for job in unfinished {
            let _span = trace::resumed_span(&job).entered();
            info!("resumed a {}", job.kind);
            self.queued.fetch_add(1, Relaxed);
            self.enrol(job).start(Place(self.clone()), None);
        }
    }
}
