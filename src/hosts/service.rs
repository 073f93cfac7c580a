//! Gets a request proved by the service, through its restarts and its full queue.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use blake2b_simd::blake2bp;
use serde::de::{DeserializeOwned, IgnoredAny};
use tracing::{info, warn};
use ureq::{
    Agent, Body, RequestBuilder,
    http::{Response, header},
};
use uuid::Uuid;

use crate::{
    api::http::{Job, Problem},
    queue::JobStatus,
};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How long one read of a job waits for its end. A proxy often allows an answer a minute.
const WAIT: Duration = Duration::from_secs(20);
const READ_TIME: Duration = Duration::from_secs(40);
/// The service's own default limit for an upload.
const UPLOAD_TIME: Duration = Duration::from_mins(10);
/// The pause between tries doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Why there is no proof.
#[derive(Debug, thiserror::Error)]
pub enum Unproved {
    /// Another try may do better.
    #[error("{cause}")]
    Unavailable { cause: String, retry_after: Option<Duration> },
    #[error("proofd refuses the token: {0}")]
    Unauthorized(String),
    /// The request was refused, or its job failed.
    #[error("{} ({})", .0.detail, .0.code)]
    Problem(Problem),
    #[error("job {0} was cancelled")]
    Cancelled(Uuid),
    #[error("cannot read the request: {0}")]
    Unreadable(#[from] io::Error),
}

impl Unproved {
    fn unavailable(cause: String) -> Self {
        Self::Unavailable { cause, retry_after: None }
    }
}

/// A proofd service or fleet, over HTTP. Every call blocks.
pub struct Service {
    pub agent: Agent,
    pub url: String,
    /// The value of the `Authorization` header.
    pub authorization: Option<String>,
}

impl Service {
    /// Succeeds if the service answers, and the token may submit. No job has the nil id, so cancelling
    /// it changes nothing, and that needs the same role.
    pub fn check(&self) -> Result<(), Unproved> {
        let cancel = self.agent.delete(format!("{}/proofs/{}", self.url, Uuid::nil()));
        match self.answer::<IgnoredAny>(self.prepared(cancel, READ_TIME).call()) {
            Err(Unproved::Problem(problem)) if problem.code == "job_not_found" => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// The proof for the JSON that `request` gives, which is asked for anew for each upload.
    ///
    /// The same bytes find the same job. If that job had already failed, the request gets a job of
    /// its own for each `attempt`. A service that is unavailable is tried until it has been so for
    /// `retry_timeout`.
    pub fn prove<B: AsRef<[u8]>>(
        &self,
        request: impl Fn() -> io::Result<B>,
        attempt: Uuid,
        retry_timeout: Duration,
    ) -> Result<Vec<u8>, Unproved> {
        let (mut id, mut pause, mut outage) = (None, FIRST_PAUSE, None);
        loop {
            let job = match id {
                Some(id) => self.get::<Job>(&format!("/proofs/{id}?wait={}", WAIT.as_secs())),
                None => self.submit(request()?.as_ref(), attempt),
            };
            let (cause, retry_after) = match job {
                Ok(job) if matches!(job.status, JobStatus::Queued | JobStatus::Running) => {
                    (id, pause, outage) = (Some(job.id), FIRST_PAUSE, None);
                    continue;
                }
                Ok(job) => return self.proof_of(job),
                Err(Unproved::Problem(problem)) if problem.code == "job_not_found" => {
                    id = None;
                    (format!("proofd at {} has lost the job", self.url), None)
                }
                Err(Unproved::Unavailable { cause, retry_after }) => (cause, retry_after),
                Err(other) => return Err(other),
            };
            let since = outage.get_or_insert_with(|| {
                warn!(cause, "waiting for the service");
                Instant::now()
            });
            let time_left = retry_timeout.saturating_sub(since.elapsed());
            if time_left.is_zero() {
                return Err(Unproved::unavailable(cause));
            }
            thread::sleep(retry_after.unwrap_or_default().max(pause).min(time_left));
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn submit(&self, request: &[u8], attempt: Uuid) -> Result<Job, Unproved> {
        let post = |key: &str| -> Result<Job, Unproved> {
            let post = self.agent.post(format!("{}/proofs", self.url));
            let post = post.content_type("application/json").header("Idempotency-Key", key);
            self.answer(self.prepared(post, UPLOAD_TIME).send(request))
        };
        let digest = blake2bp::Params::new().hash_length(32).hash(request).to_hex();
        let mut job = post(&digest)?;
        // A new job is queued, so one that has ended is an earlier submission's.
        if matches!(job.status, JobStatus::Failed | JobStatus::Cancelled) {
            job = post(&format!("{digest}-{attempt}"))?;
        }
        info!(job = %job.id, "submitted");
        Ok(job)
    }

    fn proof_of(&self, job: Job) -> Result<Vec<u8>, Unproved> {
        match (job.proof, job.error) {
            (Some(proof), _) => BASE64_STANDARD.decode(proof).map_err(|error| {
                Unproved::unavailable(format!("{} gave a damaged proof: {error}", self.url))
            }),
            (None, Some(problem)) => Err(Unproved::Problem(problem)),
            (None, None) => Err(Unproved::Cancelled(job.id)),
        }
    }

    fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Unproved> {
        self.answer(self.prepared(self.agent.get(format!("{}{path}", self.url)), READ_TIME).call())
    }

    fn prepared<B>(&self, mut request: RequestBuilder<B>, limit: Duration) -> RequestBuilder<B> {
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        request.config().timeout_connect(Some(CONNECT_TIME)).timeout_global(Some(limit)).build()
    }

    fn answer<T: DeserializeOwned>(
        &self,
        response: Result<Response<Body>, ureq::Error>,
    ) -> Result<T, Unproved> {
        let url = &self.url;
        let unreachable =
            |error| Unproved::unavailable(format!("cannot reach proofd at {url}: {error}"));
        let (head, mut body) = response.map_err(unreachable)?.into_parts();
        let (status, body) = (head.status, body.read_to_vec().map_err(unreachable)?);
        // As from a proxy whose service is down.
        let foreign =
            |_| Unproved::unavailable(format!("{url} does not answer as proofd does ({status})"));
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(foreign);
        }
        let problem: Problem = serde_json::from_slice(&body).map_err(foreign)?;
        Err(match status.as_u16() {
            401 | 403 => Unproved::Unauthorized(problem.detail),
            408 | 429 | 503 => {
                let seconds = head.headers.get(header::RETRY_AFTER);
                let seconds = seconds.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
                Unproved::Unavailable {
                    cause: Unproved::Problem(problem).to_string(),
                    retry_after: seconds.map(|s| LONGEST_RETRY_AFTER.min(Duration::from_secs(s))),
                }
            }
            _ => Unproved::Problem(problem),
        })
    }
}
