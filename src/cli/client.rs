//! A client of the HTTP API.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use ureq::{
    Agent, Body, RequestBuilder,
    http::{Response, header::AUTHORIZATION},
};

use crate::{
    http::{Job, Problem},
    pipeline::Status,
    store::JobStatus,
};

#[derive(clap::Args)]
pub struct Token {
    /// The service's bearer token; of several, the first
    #[arg(
        long,
        env = "PROOFD_TOKEN",
        value_delimiter = ',',
        hide_env_values = true,
        hide_default_value = true
    )]
    token: Vec<String>,
}

impl Token {
    pub fn client(&self, url: &str) -> Client {
        Client::new(url, self.token.first().map(String::as_str))
    }
}

pub struct Client {
    agent: Agent,
    pub url: String,
    authorization: Option<String>,
}

impl Client {
    pub fn new(url: &str, token: Option<&str>) -> Self {
        let agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let scheme = if url.contains("://") { "" } else { "http://" };
        let authorization = token.map(|token| format!("Bearer {}", token.trim()));
        Self { agent, url: format!("{scheme}{}", url.trim_end_matches('/')), authorization }
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        self.authorization
            .iter()
            .fold(request, |request, value| request.header(AUTHORIZATION, value))
    }

    fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.answer(self.authorized(self.agent.get(format!("{}{path}", self.url))).call())
    }

    fn answer<T: DeserializeOwned>(
        &self,
        response: Result<Response<Body>, ureq::Error>,
    ) -> Result<T> {
        let mut response =
            response.with_context(|| format!("cannot reach proofd at {}", self.url))?;
        let (status, body) = (response.status(), response.body_mut().read_to_vec()?);
        let strange = || format!("{} answered {status}, but not as proofd does", self.url);
        if !status.is_success() {
            let problem: Problem = serde_json::from_slice(&body).with_context(strange)?;
            bail!("{} ({})", problem.detail, problem.code);
        }
        serde_json::from_slice(&body).with_context(strange)
    }

    pub fn status(&self) -> Result<Status> {
        self.get("/status")
    }

    /// Submits a request and follows its job until it has succeeded.
    pub fn prove(&self, request: &[u8], mut watch: impl FnMut(&Job)) -> Result<Job> {
        let post = self.agent.post(format!("{}/proofs", self.url)).content_type("application/json");
        let mut job: Job = self.answer(self.authorized(post).send(request))?;
        loop {
            watch(&job);
            if let Some(problem) = &job.error {
                bail!("job {} failed: {} ({})", job.id, problem.detail, problem.code);
            }
            match job.status {
                JobStatus::Succeeded => return Ok(job),
                JobStatus::Cancelled => bail!("job {} was cancelled", job.id),
                _ => job = self.get(&format!("/proofs/{}?wait=0.5", job.id))?,
            }
        }
    }
}
