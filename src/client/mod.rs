//! The client of the HTTP API, for the commands and the hosts. Every call blocks, and has a time limit.

mod error;
mod submission;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use clap::ValueEnum;
use opentelemetry::global::get_text_map_propagator;
use opentelemetry_http::HeaderInjector;
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use tracing::{Span, warn};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use ureq::{
    Agent, Body, RequestBuilder,
    http::{HeaderMap, HeaderValue, Response, Uri, header},
    tls::{RootCerts, TlsConfig},
};
use url::form_urlencoded;
use uuid::Uuid;

use self::error::WaitingFor;
pub use self::{
    error::{Error, Failure, Trouble, succeeded},
    submission::News,
};
use crate::{
    api::http::{Job, Page, Problem},
    filecoin::{Kind, SectorSize},
    pipeline::{Replica, Status},
    queue::JobStatus,
    secrets::masked_url,
};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// The time limit of a call that asks only whether the service can be used.
const PROBE_TIME: Duration = Duration::from_secs(5);
/// The time limit of any other call without a body.
const CALL_TIME: Duration = Duration::from_secs(40);
/// The time limit of an upload, which is the service's own default.
const UPLOAD_TIME: Duration = Duration::from_mins(10);
/// A request of this size or more is sent only once the service has answered `100 Continue`. The
/// service may refuse a request unread, and its answer would be lost when the upload broke off.
const LARGE_REQUEST_BYTES: usize = 64 << 10;
/// How long the service may leave a large request unread or unanswered, as it does with a crowd of them.
const LARGE_REQUEST_SILENCE: Duration = Duration::from_mins(2);
/// How often a command looks at its job's progress.
const PROGRESS_PERIOD: Duration = Duration::from_millis(500);

/// A proofd service or fleet.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    url: String,
    authorization: Option<HeaderValue>,
    /// The service's warnings that have been logged.
    warnings: Arc<Mutex<HashSet<String>>>,
}

/// A job as one answer shows it.
#[derive(Deserialize)]
struct Sighting {
    waiting_for: Option<WaitingFor>,
    #[serde(flatten)]
    job: Job,
}

impl Sighting {
    fn has_ended(&self) -> bool {
        !matches!(self.job.status, JobStatus::Queued | JobStatus::Running)
    }

    fn trouble(&self) -> Option<Trouble> {
        self.waiting_for.clone().map(|cause| Trouble::JobWaits { id: self.job.id, cause })
    }
}

impl Client {
    /// Fails for a URL or a token that no call could carry, since waiting would not mend those.
    pub fn new(url: &str, token: Option<&str>, roots: RootCerts) -> anyhow::Result<Self> {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}", url.trim_end_matches('/'));
        let is_http = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        ensure!(
            url.parse().is_ok_and(is_http),
            "{:?} is not an http or https URL",
            masked_url(&url)
        );
        let authorization = token.map(|token| format!("Bearer {}", token.trim()).parse());
        let Ok(authorization) = authorization.transpose() else {
            bail!("the token holds a control character")
        };
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .timeout_connect(Some(CONNECT_TIME))
            .http_status_as_error(false)
            .proxy(None);
        Ok(Self { agent: config.build().into(), url, authorization, warnings: Arc::default() })
    }

    /// The service's URL, as a message may show it.
    pub fn shown_url(&self) -> String {
        masked_url(&self.url)
    }

    /// Succeeds if the service answers, and the token may submit. The check cancels the nil id: no job
    /// has it, so nothing changes, and cancelling needs the same role as submitting.
    pub fn check_access(&self) -> Result<(), Error> {
        self.check_access_within(PROBE_TIME)
    }

    fn check_access_within(&self, limit: Duration) -> Result<(), Error> {
        match self.cancel(Uuid::nil(), limit) {
            Err(Error::Trouble(Trouble::JobLost(_))) => Ok(()),
            Err(other) => Err(other),
            Ok(_) => Err(self.foreign("it claims to have a job that cannot exist")),
        }
    }

    /// Succeeds if the service would take and prove such a job now: of any size, if none is given.
    pub fn check_ready(&self, kind: Kind, size: Option<SectorSize>) -> Result<(), Error> {
        let kind = kind.to_possible_value().expect("no kind is hidden");
        let size = size.map(|size| format!("&sector_size={size}")).unwrap_or_default();
        self.get(&format!("/readyz?for={}{size}", kind.get_name()), PROBE_TIME).map(drop)
    }

    pub fn status(&self) -> Result<Status, Error> {
        self.json(&self.get("/status", CALL_TIME)?)
    }

    /// A fleet's replicas. A single service has none.
    pub fn replicas(&self) -> Result<Vec<Replica>, Error> {
        self.json(&self.get("/replicas", CALL_TIME)?)
    }

    /// A page of the jobs that match the filters of `GET /proofs`.
    pub fn list(&self, filters: &[(&str, String)]) -> Result<Page, Error> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(filters).finish();
        self.json(&self.get(&format!("/proofs?{query}"), CALL_TIME)?)
    }

    /// Cancels a job, and returns it as it has ended, which may have been before this call.
    pub fn cancel_job(&self, id: Uuid) -> Result<Job, Error> {
        self.json(&self.cancel(id, CALL_TIME)?)
    }

    /// Pauses or resumes what `path` names.
    pub fn set_paused<T: DeserializeOwned>(&self, path: &str, paused: bool) -> Result<T, Error> {
        let url = format!("{}{path}/pause", self.url);
        self.json(&self.answer(match paused {
            true => self.prepared(self.agent.put(url), CALL_TIME).send_empty(),
            false => self.prepared(self.agent.delete(url), CALL_TIME).call(),
        })?)
    }

    pub fn timeline(&self) -> Result<String, Error> {
        String::from_utf8(self.get("/timeline", CALL_TIME)?).map_err(|error| self.foreign(error))
    }

    pub fn job(&self, id: Uuid) -> Result<Job, Error> {
        Ok(self.read(id, Duration::ZERO, CALL_TIME)?.job)
    }

    /// Submits a request as a new job, and follows the job to its end. Tries nothing twice, which suits
    /// a measurement, and a service that nothing would restart.
    ///
    /// Gives up as soon as the job waits for its key, or if it is waiting for any other dependency
    /// `patience` after it first did.
    pub fn follow_once(
        &self,
        request: &[u8],
        patience: Duration,
        mut watch: impl FnMut(&Job),
    ) -> Result<Job, Error> {
        let mut seen = self.post(request, None, UPLOAD_TIME)?;
        let (mut logged, mut first_wait) = (None, None);
        loop {
            self.take_back_if_keyless(&seen)?;
            watch(&seen.job);
            if seen.has_ended() {
                return Ok(seen.job);
            }
            if let Some(trouble) = seen.trouble() {
                if first_wait.get_or_insert_with(Instant::now).elapsed() > patience {
                    return Err(trouble.into());
                }
                (seen.waiting_for != logged).then(|| warn!("{trouble}"));
            }
            logged = seen.waiting_for;
            seen = self.read(seen.job.id, PROGRESS_PERIOD, CALL_TIME)?;
        }
    }

    /// Cancels a job that waits for its key, and then fails. Whoever runs a command has to fetch a
    /// missing key, so a command does not wait for one.
    fn take_back_if_keyless(&self, seen: &Sighting) -> Result<(), Error> {
        let Some(cause) = seen.waiting_for.as_ref().filter(|cause| cause.is_key()) else {
            return Ok(());
        };
        self.cancel(seen.job.id, CALL_TIME)?;
        Err(Trouble::Keyless(cause.detail.clone()).into())
    }

    fn cancel(&self, id: Uuid, limit: Duration) -> Result<Vec<u8>, Error> {
        let cancel = self.agent.delete(format!("{}/proofs/{id}", self.url));
        self.answer(self.prepared(cancel, limit).call())
    }

    /// Reads a job, once it has ended or after `wait`.
    fn read(&self, id: Uuid, wait: Duration, limit: Duration) -> Result<Sighting, Error> {
        self.json(&self.get(&format!("/proofs/{id}?wait={}", wait.as_secs_f64()), limit)?)
    }

    fn post(&self, request: &[u8], key: Option<&str>, limit: Duration) -> Result<Sighting, Error> {
        let mut post =
            self.agent.post(format!("{}/proofs", self.url)).content_type("application/json");
        let is_large = request.len() >= LARGE_REQUEST_BYTES;
        if let Some(key) = key {
            // A repeat is safe, and may reach another replica than one that is frozen.
            let silence = Some(if is_large { LARGE_REQUEST_SILENCE } else { CALL_TIME });
            let config = post.header("Idempotency-Key", key).config();
            post = config.timeout_per_read(silence).timeout_per_write(silence).build();
        }
        // The job continues the trace of the caller's span.
        if let Some(headers) = post.headers_mut() {
            let (context, mut headers) = (Span::current().context(), HeaderInjector(headers));
            get_text_map_propagator(|format| format.inject_context(&context, &mut headers));
        }
        if is_large {
            post = post.header(header::EXPECT, "100-continue");
        }
        self.json(&self.answer(self.prepared(post, limit).send(request))?)
    }

    fn get(&self, path: &str, limit: Duration) -> Result<Vec<u8>, Error> {
        self.answer(self.prepared(self.agent.get(format!("{}{path}", self.url)), limit).call())
    }

    fn prepared<B>(&self, mut request: RequestBuilder<B>, limit: Duration) -> RequestBuilder<B> {
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        request.config().timeout_global(Some(limit)).build()
    }

    /// Returns the body of a successful response, and turns any other into an error.
    fn answer(&self, response: Result<Response<Body>, ureq::Error>) -> Result<Vec<u8>, Error> {
        let unreachable = |cause| Trouble::Unreachable { url: self.shown_url(), cause };
        let (head, mut body) = response.map_err(unreachable)?.into_parts();
        self.log_warnings(&head.headers);
        let body = body.read_to_vec().map_err(unreachable)?;
        if head.status.is_success() {
            return Ok(body);
        }
        let problem: Problem =
            serde_json::from_slice(&body).map_err(|_| self.foreign(head.status))?;
        let seconds = head.headers.get(header::RETRY_AFTER);
        let seconds = seconds.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        Err(Error::of_answer(problem, seconds.map(Duration::from_secs)))
    }

    /// Logs each warning once, however often a request is repeated. A header is `299 proofd "TEXT"`.
    fn log_warnings(&self, headers: &HeaderMap) {
        let values = headers.get_all(header::WARNING).iter();
        for text in values.filter_map(|value| value.to_str().ok()?.split('"').nth(1)) {
            if self.warnings.lock().insert(text.into()) {
                warn!("{text}");
            }
        }
    }

    fn json<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(body).map_err(|error| self.foreign(error))
    }

    fn foreign(&self, cause: impl ToString) -> Error {
        Trouble::Foreign { url: self.shown_url(), cause: cause.to_string() }.into()
    }
}
