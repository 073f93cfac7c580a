//! The one way in: from a submitted request to a stored job, or to the reason for refusing it.

use std::{
    fs::File,
    io::{self, BufReader},
    sync::Arc,
};

use blake2b_simd::{blake2b, blake2bp};
use flate2::CrcReader;
use jiff::Timestamp;
use tempfile::{NamedTempFile, TempPath};
use tracing::{Instrument, Span, debug_span, info, warn};
use uuid::Uuid;

use super::{
    admission::{Admission, LARGE_BODY_BYTES, job_bytes},
    identity::Identity,
    resources::{blocking, is_shortage, read_request},
    runner::Runner,
    trace,
};
use crate::{
    failure::Failure,
    filecoin::{Remarks, Request, Statement},
    provers::Provers,
    queue::{Class, Entry, Fingerprint, Inserted, Job, JobStatus, Progress, Queue, State, Timings},
};

const WINNING_PLACES: usize = 64;

/// A request as JSON, in the spool. The store keeps it in this form.
pub struct Upload {
    pub path: TempPath,
    pub bytes: u64,
    pub checksum: u32,
    /// What identifies a repeat of this request, if it has an idempotency key.
    pub fingerprint: Option<Fingerprint>,
}

impl Upload {
    /// Takes the body's checksum, and its digest if it has an idempotency key. It blocks.
    pub fn new(path: TempPath, key: Option<Vec<u8>>) -> io::Result<Self> {
        let (file, mut digest) = (File::open(&path)?, blake2bp::State::new());
        let mut body = CrcReader::new(&file);
        let out: &mut dyn io::Write = if key.is_some() { &mut digest } else { &mut io::sink() };
        let bytes = io::copy(&mut BufReader::with_capacity(64 << 10, &mut body), out)?;
        let body_digest = digest.finalize().as_bytes().to_vec();
        let fingerprint = key.map(|idempotency_key| Fingerprint { idempotency_key, body_digest });
        Ok(Self { path, bytes, checksum: body.crc().sum(), fingerprint })
    }
}

/// Which earlier job a submission with the same idempotency key gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repeats {
    /// The one with that key. Another body under the key is an error.
    Always,
    /// The one with that key and body, while it may still succeed. Curio names a request after its
    /// sector, and uses the name again for another seed, and to try again after a failure.
    UntilFailure,
}

/// Turns a message on the disk into its request, and stores that as JSON in the given file. It blocks.
type Decoder =
    Box<dyn FnOnce(NamedTempFile, &Remarks) -> Result<(Request, Upload), Failure> + Send>;

/// A request that a protocol's adapter has written to the spool.
pub enum Submission {
    Json(Upload),
    /// A message of `bytes` in another format. It is decoded once the budget has room for it.
    Encoded {
        bytes: u64,
        decode: Decoder,
    },
}

pub struct Intake {
    pub(super) queue: Arc<Queue>,
    pub(super) admission: Arc<Admission>,
    pub(super) provers: Arc<Provers>,
    pub(super) runner: Arc<Runner>,
    pub(super) max_queued: usize,
}

impl Intake {
    /// A file for a body to arrive in, which is removed when it is dropped.
    pub fn spool_file(&self) -> Result<NamedTempFile, Failure> {
        self.queue.store.spool.create().map_err(Failure::storage)
    }

    /// Waits for the memory in which to unpack a body up to the size of a small one.
    pub async fn memory_to_unpack_small(&self) -> Result<impl Sized + Send, Failure> {
        self.admission.parsing(LARGE_BODY_BYTES).await
    }

    /// Waits for `bytes` of the budget, in which to unpack a large body.
    pub async fn memory_to_unpack(&self, bytes: u64) -> Result<impl Sized + Send, Failure> {
        self.admission.unpacking(bytes).await
    }

    /// Checks a request, stores it and queues it. The job's span is the current one.
    pub(super) async fn submit(
        self: &Arc<Self>,
        id: Uuid,
        identity: Arc<Identity>,
        submission: Submission,
        repeats: Repeats,
        remarks: Arc<Remarks>,
    ) -> Result<Job, Failure> {
        // A task of its own, so that a job which is stored also runs if the caller hangs up.
        let accepted = tokio::spawn(
            self.clone().accept(id, identity, submission, repeats, remarks).in_current_span(),
        );
        accepted.await.map_err(Failure::prover)?
    }

    async fn accept(
        self: Arc<Self>,
        id: Uuid,
        identity: Arc<Identity>,
        submission: Submission,
        repeats: Repeats,
        remarks: Arc<Remarks>,
    ) -> Result<Job, Failure> {
        let _job_to_come = self.runner.expect_job();
        let (mut upload, decoded) = match submission {
            Submission::Json(upload) => (upload, None),
            Submission::Encoded { bytes, decode } => {
                let (permit, out) = (self.admission.parsing(bytes).await?, self.spool_file()?);
                let remarks = remarks.clone();
                let (request, upload) = blocking(move || decode(out, &remarks)).await?;
                (upload, Some((request, permit)))
            }
        };
        if let Some(Fingerprint { idempotency_key, .. }) = &mut upload.fingerprint {
            *idempotency_key = identity.own_key(idempotency_key);
        }
        if let Some(earlier) = self.earlier_job(&mut upload, repeats).await? {
            // The token may have lost this miner since.
            return identity.check_submission(&earlier).map(|()| earlier);
        }
        let (request, parsing) = match decoded {
            Some((request, permit)) => (Some(request), permit),
            None => (None, self.admission.parsing(upload.bytes).await?),
        };
        let (job, statement) = self.check(id, identity, &upload, request, remarks.clone()).await?;
        remarks.ignored().iter().for_each(|remark| warn!("{remark}"));

        let (circuit, max_waiting) = (statement.circuit(), self.max_waiting(job.kind.into()));
        let entry = Entry {
            job: job.clone(),
            request: upload.path,
            fingerprint: upload.fingerprint,
            key: self.runner.key_name(circuit),
            host_bytes: job_bytes(&job),
            max_waiting,
        };
        let storing = async {
            let inserted = self.queue.store.insert(entry).instrument(debug_span!("store")).await;
            drop(parsing);
            match inserted? {
                Inserted::New => {
                    info!(partitions = job.progress.partitions, "accepted a {circuit}");
                    Ok(job)
                }
                Inserted::Repeated(earlier) => Ok(*earlier),
                Inserted::QueueFull { waiting } => {
                    let wait = self.runner.time_for(waiting + 1 - max_waiting);
                    let retry_after_seconds = (wait.as_secs_f64().ceil() as u64).max(1);
                    Err(Failure::QueueFull { waiting, retry_after_seconds })
                }
            }
        };
        self.runner.receive(id, statement, storing).await
    }

    /// The job that this upload repeats. With none, the upload has the fingerprint to store.
    async fn earlier_job(
        &self,
        upload: &mut Upload,
        repeats: Repeats,
    ) -> Result<Option<Job>, Failure> {
        let Some(fingerprint) = &mut upload.fingerprint else { return Ok(None) };
        if repeats == Repeats::Always {
            return self.queue.store.repeated(fingerprint.clone()).await;
        }
        // The first try's stored key comes from the body, and each later one's from the job that failed.
        let mut before = fingerprint.body_digest.clone();
        loop {
            let key = blake2b(&[&before[..], &fingerprint.idempotency_key].concat());
            fingerprint.idempotency_key = key.as_bytes().to_vec();
            match self.queue.store.repeated(fingerprint.clone()).await? {
                Some(job) if matches!(job.status(), JobStatus::Failed | JobStatus::Cancelled) => {
                    before = job.id.into()
                }
                earlier => return Ok(earlier),
            }
        }
    }

    /// Parses the upload, unless it is `parsed` already, and refuses what could never be proved.
    async fn check(
        &self,
        id: Uuid,
        identity: Arc<Identity>,
        upload: &Upload,
        parsed: Option<Request>,
        remarks: Arc<Remarks>,
    ) -> Result<(Job, Box<dyn Statement>), Failure> {
        let (provers, path, body_bytes) =
            (self.provers.clone(), upload.path.to_path_buf(), upload.bytes);
        let (span, checksum) = (trace::context_of(&Span::current()), upload.checksum);
        let (runner, spool) = (self.runner.clone(), self.queue.store.spool.clone());
        let check = blocking(move || {
            let parse = || {
                let body = read_request(&path, None).map_err(Failure::storage)?;
                Ok::<_, Failure>(Request::parse_noting(&body, &remarks)?)
            };
            let Request { miner_id, subject, priority, deadline, statement } =
                parsed.map_or_else(parse, Ok)?;
            if Class::from(statement.circuit().kind) == Class::Sealing {
                if runner.is_draining() {
                    return Err(Failure::Draining);
                }
                spool.ensure_room_for_post().map_err(Failure::storage)?;
            }
            let need = provers.need(&*statement)?;
            let job = Job {
                id,
                kind: statement.circuit().kind,
                miner_id,
                subject,
                caller: identity.name.clone(),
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
                stored_witness_bytes: Some(need.stored_bytes),
                body_checksum: Some(checksum),
            };
            identity.check_submission(&job)?;
            provers.keys.check_for(&*statement).map_err(key_failure)?;
            Ok((job, statement, need))
        });
        let (job, statement, need) = check.instrument(debug_span!("check")).await?;
        trace::describe(&Span::current(), &job);
        self.admission.memory.check(job_bytes(&job))?;
        match self.provers.check(statement.circuit(), need) {
            Err(failure) if self.queue.has_other_replicas() => {
                warn!("only a replica with a larger card can take this job: {failure}")
            }
            checked => checked?,
        }
        Ok((job, statement))
    }

    /// The last tenth of the queue is kept for PoSt, and WinningPoSt has places beyond it.
    fn max_waiting(&self, class: Class) -> usize {
        match class {
            Class::Sealing => self.max_queued - self.max_queued / 10,
            Class::Window => self.max_queued,
            Class::Winning => self.max_queued + WINNING_PLACES,
        }
    }
}

/// A shortage passes, so it is not the key's fault, and the caller should try again.
fn key_failure(error: anyhow::Error) -> Failure {
    let is_full = |cause: &(dyn std::error::Error + 'static)| {
        cause
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::StorageFull)
    };
    if is_shortage(&error) || error.chain().any(is_full) {
        Failure::storage(error)
    } else {
        Failure::key(error)
    }
}
