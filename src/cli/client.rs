//! A client of the HTTP API.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use ureq::{
    Agent, Body, RequestBuilder,
    http::{Response, header::AUTHORIZATION},
    tls::{PemItem, RootCerts, TlsConfig, parse_pem},
};
use uuid::Uuid;

use super::exit::Exit;
use crate::{
    api::{
        http::{Job, Problem},
        read_pem,
    },
    hosts,
    pipeline::Status,
    queue::JobStatus,
};

#[derive(clap::Args)]
pub struct Credentials {
    /// The service's bearer token; of several, the first
    #[arg(
        long,
        env = "PROOFD_TOKEN",
        value_delimiter = ',',
        hide_env_values = true,
        hide_default_value = true
    )]
    token: Vec<String>,

    /// For an https URL: the certificates to trust, in PEM [default: Mozilla's roots]
    #[arg(long, env = "PROOFD_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

/// Without the byte-order mark that some editors add.
fn read_roots(path: &Path) -> Result<RootCerts> {
    let pem = read_pem(path)?;
    let certificates = parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let certificates: Vec<_> = certificates.collect();
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM", path.display());
    Ok(certificates.into())
}

impl Credentials {
    pub fn client(&self, url: &str) -> Result<Client> {
        let roots = self.ca_cert.as_deref().map_or(Ok(RootCerts::WebPki), read_roots);
        let roots = roots.map_err(|error| Exit::Usage.with(error))?;
        Ok(Client::new(url, self.token.first().map(String::as_str), roots))
    }
}

#[derive(clap::Args)]
pub struct Remote {
    /// The service
    #[arg(long, env = "PROOFD_URL", default_value = "http://127.0.0.1:9830")]
    url: String,

    #[command(flatten)]
    credentials: Credentials,
}

impl Remote {
    pub fn client(&self) -> Result<Client> {
        self.credentials.client(&self.url)
    }
}

fn refusal(problem: &Problem) -> Error {
    let exit = match (&*problem.code, problem.status) {
        ("key_unavailable", _) => Exit::Keys,
        ("prover_not_found", _) => Exit::Usage,
        (_, 401 | 403) => Exit::Unauthorized,
        (_, 408 | 429 | 503) => Exit::Unavailable,
        ("job_too_large", _) | (_, 500) => Exit::NotProved,
        (_, 400 | 413 | 422) => Exit::Input,
        _ => Exit::Failure,
    };
    exit.with(anyhow!("{} ({})", problem.detail, problem.code))
}

/// A job that has ended, unless it has no proof.
pub fn succeeded(job: Job) -> Result<Job> {
    match &job.error {
        Some(problem) => Err(refusal(problem).context(format!("job {} failed", job.id))),
        None if job.status == JobStatus::Succeeded => Ok(job),
        None => Err(Exit::NotProved.with(anyhow!("job {} was cancelled", job.id))),
    }
}

pub struct Client {
    agent: Agent,
    pub url: String,
    authorization: Option<String>,
}

impl From<Client> for hosts::Service {
    fn from(Client { agent, url, authorization }: Client) -> Self {
        Self { agent, url, authorization }
    }
}

impl Client {
    pub fn new(url: &str, token: Option<&str>, roots: RootCerts) -> Self {
        let config =
            Agent::config_builder().tls_config(TlsConfig::builder().root_certs(roots).build());
        let agent = config.http_status_as_error(false).proxy(None).build().into();
        let scheme = if url.contains("://") { "" } else { "http://" };
        let authorization = token.map(|token| format!("Bearer {}", token.trim()));
        Self { agent, url: format!("{scheme}{}", url.trim_end_matches('/')), authorization }
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        self.authorization
            .iter()
            .fold(request, |request, value| request.header(AUTHORIZATION, value))
    }

    fn get(&self, path: &str) -> Result<Vec<u8>> {
        self.answer(self.authorized(self.agent.get(format!("{}{path}", self.url))).call())
    }

    fn json<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body)
            .with_context(|| format!("{} does not answer as proofd does", self.url))
            .map_err(|error| Exit::Unavailable.with(error))
    }

    fn answer(&self, response: Result<Response<Body>, ureq::Error>) -> Result<Vec<u8>> {
        let read = response.and_then(|mut got| Ok((got.status(), got.body_mut().read_to_vec()?)));
        let read = read.with_context(|| format!("cannot reach proofd at {}", self.url));
        let (status, body) = read.map_err(|error| Exit::Unavailable.with(error))?;
        if !status.is_success() {
            return Err(refusal(&self.json(&body).context(status)?));
        }
        Ok(body)
    }

    pub fn status(&self) -> Result<Status> {
        self.json(&self.get("/status")?)
    }

    /// Pauses or resumes what `path` names.
    pub fn set_paused<T: DeserializeOwned>(&self, path: &str, paused: bool) -> Result<T> {
        let url = format!("{}{path}/pause", self.url);
        self.json(&self.answer(match paused {
            true => self.authorized(self.agent.put(url)).send_empty(),
            false => self.authorized(self.agent.delete(url)).call(),
        })?)
    }

    pub fn timeline(&self) -> Result<String> {
        Ok(String::from_utf8(self.get("/timeline")?)?)
    }

    /// The job, once it has ended or after `wait` seconds.
    pub fn job(&self, id: Uuid, wait: f64) -> Result<Job> {
        self.json(&self.get(&format!("/proofs/{id}?wait={wait}"))?)
    }

    /// Submits a request and follows its job until it has ended.
    pub fn follow(&self, request: &[u8], mut watch: impl FnMut(&Job)) -> Result<Job> {
        let post = self.agent.post(format!("{}/proofs", self.url)).content_type("application/json");
        let mut job: Job = self.json(&self.answer(self.authorized(post).send(request))?)?;
        loop {
            watch(&job);
            match job.status {
                JobStatus::Queued | JobStatus::Running => job = self.job(job.id, 0.5)?,
                _ => return Ok(job),
            }
        }
    }

    pub fn prove(&self, request: &[u8], watch: impl FnMut(&Job)) -> Result<Job> {
        succeeded(self.follow(request, watch)?)
    }
}
