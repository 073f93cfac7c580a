//! From an uploaded request to a stored job, or to the reason for refusing it.

use std::{
    fs::File,
    io::{self, BufReader},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use blake2b_simd::blake2bp;
use jiff::Timestamp;
use tempfile::TempPath;
use tracing::{Instrument, Span, debug_span, info, warn};
use uuid::Uuid;

use super::{PARSE_FACTOR, Service, blocking, gate::Permit, job_bytes, read_request, trace};
use crate::{
    failure::Failure,
    filecoin::{Request, Statement},
    groth16::Need,
    provers::Class,
    store::{Entry, Fingerprint, Job, Progress, State, Timings},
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

impl Upload {
    /// Puts a body on the disk itself, and hashes it if it has a key. It blocks.
    pub fn settle(path: TempPath, key: Option<Vec<u8>>) -> io::Result<Self> {
        let file = File::open(&path)?;
        file.sync_all()?;
        let fingerprint = key.map(|idempotency_key| {
            let mut digest = blake2bp::State::new();
            io::copy(&mut BufReader::with_capacity(64 << 10, &file), &mut digest)?;
            let body_digest = digest.finalize().as_bytes().to_vec();
            io::Result::Ok(Fingerprint { idempotency_key, body_digest })
        });
        Ok(Self { path, bytes: file.metadata()?.len(), fingerprint: fingerprint.transpose()? })
    }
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
        // A task of its own, so that a job which is stored also runs if the caller hangs up.
        let accepted = tokio::spawn(self.clone().accept(id, upload).in_current_span());
        accepted.await.map_err(Failure::prover)?
    }

    async fn accept(self: Arc<Self>, id: Uuid, upload: Upload) -> Result<Job, Failure> {
        if let Some(fingerprint) = upload.fingerprint.clone()
            && let Some(earlier) = self.store.repeated(fingerprint).await?
        {
            return Ok(self.current(earlier));
        }
        if self.is_draining() {
            return Err(Failure::Draining);
        }
        let (_turn, parsing) = self.borrow_to_parse(upload.bytes).await?;
        let (job, statement, need) = self.check(id, &upload).await?;
        let (circuit, class, host_bytes) = (statement.circuit(), job.kind.into(), job_bytes(&job));
        self.gate.check(host_bytes)?;
        let local = match &self.fleet {
            None => {
                self.provers.check(circuit, need)?;
                Some((self.enter_queue(class)?, self.enrol(job.clone(), None), statement))
            }
            Some(replica) => {
                drop(statement);
                if let Err(failure) = self.provers.check(circuit, need) {
                    warn!("only a replica with a larger card can take this job: {failure}");
                }
                let waiting = replica.database.queued(self.queue_limit(class)).await?;
                self.check_queue(class, waiting).map(|()| None)?
            }
        };

        let Upload { path: request, fingerprint, .. } = upload;
        let entry = Entry {
            job: job.clone(),
            request,
            fingerprint,
            key: self.key_name(circuit),
            host_bytes,
        };
        let insert = self.store.insert(entry).instrument(debug_span!("store"));
        if let Some(earlier) = insert.await.transpose() {
            if local.is_some() {
                self.live.lock().remove(&id);
            }
            return Ok(self.current(earlier?));
        }
        drop(parsing);
        info!(partitions = job.progress.partitions, "accepted a {circuit}");
        if let Some((place, run, statement)) = local {
            run.start(Some(place), Some(statement));
        }
        Ok(job)
    }

    async fn check(
        &self,
        id: Uuid,
        upload: &Upload,
    ) -> Result<(Job, Box<dyn Statement>, Need), Failure> {
        let (provers, path, body_bytes) =
            (self.provers.clone(), upload.path.to_path_buf(), upload.bytes);
        let span = trace::context_of(&Span::current());
        let check = blocking(move || {
            let Request { miner_id, priority, deadline, statement } = read_request(&path)?;
            let (keys, need) = (&provers.keys, provers.need(&*statement)?);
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
                trace_id: span.trace_id().to_string(),
                span_id: span.span_id().to_string(),
                unsampled: !span.is_sampled(),
                body_bytes,
                witness_bytes: need.witness_bytes,
            };
            Ok((job, statement, need))
        });
        check.instrument(debug_span!("check")).await
    }

    /// A turn to parse a body of this size, and the memory for it.
    pub async fn borrow_to_parse(&self, bytes: u64) -> Result<(impl Sized, Permit<'_>), Failure> {
        let large = bytes > LARGE_BODY_BYTES;
        let turn = self.checks[usize::from(large)].acquire().await;
        let class = if large { Class::Window } else { Class::Winning };
        Ok((turn, self.gate.borrow(class, PARSE_FACTOR * bytes).await?))
    }

    /// Memory for work on a body whose kind is not known yet. It is at most half of the budget.
    pub async fn borrow(&self, bytes: u64) -> Result<Permit<'_>, Failure> {
        self.gate.borrow(Class::Window, bytes.min(self.gate.budget() / 2)).await
    }

    /// The last tenth of the queue is kept for PoSt.
    fn queue_limit(&self, class: Class) -> usize {
        match class {
            Class::Sealing => self.max_queued - self.max_queued / 10,
            Class::Window | Class::Winning => self.max_queued,
        }
    }

    fn check_queue(&self, class: Class, waiting: usize) -> Result<(), Failure> {
        let Some(over) = waiting.checked_sub(self.queue_limit(class)) else { return Ok(()) };
        // A place comes free once the provers have ended one job more than that.
        let ms = (over as u64 + 1) * self.last_prove_ms.load(Relaxed);
        let retry_after_seconds = ms.div_ceil(1000 * self.provers.count() as u64).max(1);
        Err(Failure::QueueFull { waiting, retry_after_seconds })
    }

    fn enter_queue(self: &Arc<Self>, class: Class) -> Result<Place, Failure> {
        let mut checked = Ok(());
        let _ = self.queued.fetch_update(Relaxed, Relaxed, |waiting| {
            checked = self.check_queue(class, waiting);
            checked.is_ok().then_some(waiting + 1)
        });
        checked.map(|()| Place(self.clone()))
    }

    /// An accepted job has its place whatever the limit is now.
    pub(super) fn resume(self: &Arc<Self>, unfinished: Vec<Job>) {
        for job in unfinished {
            let _span = trace::resumed_span(&job).entered();
            info!("resumed a {}", job.kind);
            self.queued.fetch_add(1, Relaxed);
            self.enrol(job, None).start(Some(Place(self.clone())), None);
        }
    }
}
