//! The one way in: from a submitted request to a job, or to the reason for refusing it.

use std::{sync::Arc, time::Duration};

use blake2b_simd::blake2bp::blake2bp;
use bytes::Bytes;
use jiff::Timestamp;
use tokio::{sync::Mutex, time::sleep};
use tracing::{Instrument, Span, debug_span, info, warn};
use uuid::Uuid;

use super::{
    admission::{Admission, LARGE_BODY_BYTES, UploadPermit, job_bytes},
    body::{Arriving, Body, KindOfHead},
    error::ServiceError,
    identity::Identity,
    provenance,
    resources::ParsingPool,
    runner::Runner,
    trace,
};
use crate::{
    filecoin::{Invalid, Remarks, Request, Statement},
    health::{Dependency, Fault, compute},
    provers::Provers,
    queue::{
        Class, Entry, Fingerprint, Idempotency, Job, JobState, Progress, Queue, RepeatRule,
        Submitted, Timings, checksum,
    },
};

/// The pause between attempts to accept a patient submission.
const PATIENT_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A request decoded from a format other than JSON.
pub struct Decoded {
    pub request: Request,
    /// The request as JSON, which is the form that the store keeps.
    pub json: Vec<u8>,
    pub idempotency_key: Option<Vec<u8>>,
}

#[derive(Clone)]
pub enum Format {
    Json {
        idempotency_key: Option<Vec<u8>>,
    },
    /// Another format, with the blocking function that decodes it.
    Other(fn(Bytes, &Remarks) -> Result<Decoded, Invalid>),
}

/// A request that a protocol's adapter has received.
pub struct Submission {
    pub body: Body,
    pub format: Format,
    pub repeats: RepeatRule,
    /// Whether the caller waits for the proof, and would take any error as permanent. Its call is then
    /// held until the service can accept the job.
    pub is_patient: bool,
    /// The permit that the body has been unpacked under, if any.
    pub permit: Option<UploadPermit>,
}

impl Submission {
    /// A copy for one try at accepting it. The first takes the permit, so that a held call has none.
    fn next_try(&mut self) -> Self {
        let (body, format, permit) = (self.body.clone(), self.format.clone(), self.permit.take());
        Self { body, format, permit, ..*self }
    }
}

/// A submission's request, in the form that the store keeps.
struct Upload {
    json: Bytes,
    checksum: u32,
    fingerprint: Option<Fingerprint>,
    /// The parsed request, if decoding the message has already produced it.
    parsed: Option<Request>,
}

impl Upload {
    /// Converts a body to JSON, and computes its checksum and fingerprint. Blocks.
    fn new(
        body: Bytes,
        format: Format,
        identity: &Identity,
        remarks: &Remarks,
    ) -> Result<Self, Invalid> {
        let (json, key, parsed) = match format {
            Format::Json { idempotency_key } => (body, idempotency_key, None),
            Format::Other(decode) => {
                let Decoded { request, json, idempotency_key } = decode(body, remarks)?;
                (json.into(), idempotency_key, Some(request))
            }
        };
        let fingerprint = key.map(|key| Fingerprint {
            idempotency_key: identity.own_key(&key),
            body_digest: blake2bp(&json).as_bytes().to_vec(),
        });
        Ok(Self { checksum: checksum(&json), json, fingerprint, parsed })
    }
}

pub struct Intake {
    pub(super) queue: Arc<Queue>,
    pub(super) admission: Arc<Admission>,
    pub(super) provers: Arc<Provers>,
    pub(super) runner: Arc<Runner>,
    pub(super) parsing_pool: ParsingPool,
    pub(super) max_queued: usize,
    /// Held calls for sealing try again one at a time, in order, since each try parses the whole request.
    pub(super) held_calls: Mutex<()>,
}

impl Intake {
    /// An empty body, to which an upload's bytes are appended as they arrive.
    pub fn new_body(&self, kind_of_head: KindOfHead) -> Arriving {
        // A fleet keeps no request in the spool, so there is no need to depend on its disk.
        self.arriving(kind_of_head, self.queue.has_other_replicas())
    }

    /// An empty body for a message that is not JSON. The store keeps the request as JSON, so the message
    /// goes to the spool only if the memory has no room for it.
    pub fn new_message(&self, kind_of_head: KindOfHead) -> Arriving {
        self.arriving(kind_of_head, true)
    }

    fn arriving(&self, kind_of_head: KindOfHead, avoids_spool: bool) -> Arriving {
        let places = (self.queue.store.spool.clone(), &self.admission.bodies);
        Arriving::new(places, avoids_spool, kind_of_head, self.runner.expect_job())
    }

    /// Waits for a permit, and for the memory to unpack the first [`LARGE_BODY_BYTES`] of a body.
    pub async fn room_to_unpack_start(
        &self,
        class: Class,
    ) -> Result<impl Sized + Send, ServiceError> {
        let permit = self.admission.upload_permit(class).await;
        Ok((permit, self.admission.parsing(class, LARGE_BODY_BYTES).await?))
    }

    /// Waits for a permit, and for `bytes` of memory in which to unpack a large body. The body is then
    /// submitted with that permit, so that unpacked bodies do not pile up.
    pub async fn room_to_unpack(
        &self,
        class: Class,
        bytes: u64,
    ) -> Result<(UploadPermit, impl Sized + Send), ServiceError> {
        let permit = self.admission.upload_permit(class).await;
        Ok((permit, self.admission.unpacking(class, bytes).await?))
    }

    /// Checks a request and queues it. The job's span is the current one.
    pub(super) async fn submit(
        self: &Arc<Self>,
        id: Uuid,
        identity: Arc<Identity>,
        mut submission: Submission,
        remarks: Arc<Remarks>,
    ) -> Result<Job, ServiceError> {
        let mut first_in_line = None;
        for attempt in 0u64.. {
            // Spawned, so that a job which gets stored also runs if the caller hangs up.
            let accept =
                self.clone().accept(id, identity.clone(), submission.next_try(), remarks.clone());
            let accepted = tokio::spawn(accept.in_current_span()).await;
            let why = match accepted.map_err(|error| Dependency::Host.fault(error))? {
                Err(why) if submission.is_patient && why.may_pass() => why,
                accepted => return accepted,
            };
            (attempt == 0).then(|| warn!("its call is held: {why}"));
            // The pause passes while the call waits in line.
            let pause = sleep(match why {
                ServiceError::QueueFull { retry_after_seconds, .. } => {
                    Duration::from_secs(retry_after_seconds).clamp(PATIENT_PAUSE, LONGEST_PAUSE)
                }
                _ => PATIENT_PAUSE,
            });
            if first_in_line.is_none() && !submission.body.class().is_post() {
                first_in_line = Some(self.held_calls.lock().await);
            }
            pause.await;
            while self.runner.is_draining() || self.queue.store.fault().is_some() {
                sleep(PATIENT_PAUSE / 8).await;
            }
            // An attempt that got no answer from the store may have stored the job after all.
            if let Ok(Some(job)) = self.queue.job(id, Duration::ZERO).await {
                return Ok(job);
            }
        }
        unreachable!("the tries do not run out")
    }

    async fn accept(
        self: Arc<Self>,
        id: Uuid,
        identity: Arc<Identity>,
        Submission { body, format, repeats, permit, .. }: Submission,
        remarks: Arc<Remarks>,
    ) -> Result<Job, ServiceError> {
        let _job_to_come = self.runner.expect_job();
        let permit = match permit {
            Some(permit) => permit,
            None => self.admission.upload_permit(body.class()).await,
        };
        let parsing = (permit, self.admission.parsing(body.class(), body.len).await?);
        let is_json = matches!(format, Format::Json { .. });
        let (bytes, caller, notes) = (body.read().await?, identity.clone(), remarks.clone());
        let (pool, class) = (self.parsing_pool.clone(), body.class());
        let read = move || pool.run(class, || Upload::new(bytes, format, &caller, &notes));
        let mut upload = compute(read).await??;
        let idempotency = upload.fingerprint.take().map(|fingerprint| {
            let keys = self.provers.keys.clone();
            let is_of_our_keys =
                Arc::new(move |job: &Job| provenance::may_repeat(&keys.states, job));
            Idempotency { fingerprint, repeats, is_of_our_keys }
        });
        // A repeated sealing submission needs no parsing, and is answered during a drain too.
        if let Some(idempotency) = idempotency.as_ref().filter(|_| !class.is_post())
            && let Some(earlier) = self.queue.earlier(idempotency).await?
        {
            return self.answer(&identity, earlier, 0);
        }
        let request = upload.json.clone();
        let (job, statement) =
            self.check(id, identity.clone(), class, upload, remarks.clone()).await?;
        remarks.ignored().iter().for_each(|remark| warn!("{remark}"));

        let (circuit, class) = (statement.circuit(), Class::from(job.kind));
        let (spooled, max_waiting) =
            (body.file().filter(|_| is_json), class.max_waiting(self.max_queued));
        let is_counted = is_json && spooled.is_none();
        drop(body);
        let keep = || {
            if is_counted {
                Some(request.clone())
            } else {
                self.admission.bodies.keep(&request, class)
            }
        };
        let kept = class.is_post().then(keep).flatten();
        let entry = Entry {
            host_bytes: job_bytes(&job),
            job,
            request,
            spooled,
            fingerprint: None,
            max_waiting,
        };
        let storing = async {
            let submitted = match kept {
                Some(request) => {
                    drop(parsing);
                    self.queue.take_post(Entry { request, ..entry }, idempotency).await
                }
                None => {
                    let _until_it_is_stored = parsing;
                    self.queue.store_job(entry, idempotency.as_ref()).await?
                }
            };
            let job = self.answer(&identity, submitted, max_waiting)?;
            (job.id == id)
                .then(|| info!(partitions = job.progress.partitions, "accepted a {circuit}"));
            Ok(job)
        };
        self.runner.receive(id, statement, storing.instrument(debug_span!("store"))).await
    }

    fn answer(
        &self,
        identity: &Identity,
        submitted: Submitted,
        max_waiting: usize,
    ) -> Result<Job, ServiceError> {
        match submitted {
            // The token may no longer cover the miner of the earlier job that this submission repeats.
            Submitted::Job(job) => identity.check_submission(&job).map(|()| *job),
            Submitted::KeyReused => Err(ServiceError::KeyReused),
            Submitted::QueueFull { waiting } => {
                let wait = self.runner.time_for(waiting + 1 - max_waiting);
                let retry_after_seconds = (wait.as_secs_f64().ceil() as u64).max(1);
                Err(ServiceError::QueueFull { waiting, retry_after_seconds })
            }
        }
    }

    /// Parses the upload if it is not parsed yet, and makes its job, or refuses one that could never be
    /// proved. `class` is the class that the body has waited in.
    async fn check(
        &self,
        id: Uuid,
        identity: Arc<Identity>,
        class: Class,
        upload: Upload,
        remarks: Arc<Remarks>,
    ) -> Result<(Job, Box<dyn Statement>), ServiceError> {
        let (provers, runner, span) =
            (self.provers.clone(), self.runner.clone(), trace::context_of(&Span::current()));
        let pool = self.parsing_pool.clone();
        let check = compute(move || {
            let Upload { json, checksum, parsed, .. } = upload;
            let parse = || pool.run(class, || Request::parse_noting(&json, &remarks));
            let Request { miner_id, subject, priority, deadline, statement } =
                parsed.map_or_else(parse, Ok)?;
            let circuit = statement.circuit();
            if !circuit.kind.is_post() && runner.is_draining() {
                return Err(ServiceError::Draining);
            }
            let need = provers.need(&*statement)?;
            let job = Job {
                id,
                kind: circuit.kind,
                miner_id,
                subject,
                caller: identity.name.clone(),
                priority,
                deadline,
                accepted_at: Timestamp::now(),
                state: JobState::Queued,
                progress: Progress { partitions_done: 0, partitions: statement.partitions() },
                timings: Timings::default(),
                trace_id: span.trace_id().to_string(),
                span_id: span.span_id().to_string(),
                unsampled: !span.is_sampled(),
                body_bytes: json.len() as u64,
                witness_bytes: need.witness_bytes,
                stored_witness_bytes: Some(need.stored_bytes),
                body_checksum: Some(checksum),
                key: Some(runner.key_name(circuit)),
                verifying_key: None,
                setback: None,
                replica: None,
                is_volatile: false,
            };
            identity.check_submission(&job)?;
            Ok((job, statement, need))
        });
        let checked: Result<_, Fault> = check.instrument(debug_span!("check")).await;
        let (job, statement, need) = checked??;
        trace::describe(&Span::current(), &job);
        let fits = self.admission.memory.check(job_bytes(&job));
        match fits.and_then(|()| self.provers.check(statement.circuit(), need)) {
            Err(failure) if self.queue.has_other_replicas() => {
                warn!("only a larger replica can take this job: {failure}")
            }
            checked => checked?,
        }
        Ok((job, statement))
    }
}
