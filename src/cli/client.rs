//! A client of the HTTP API.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use ureq::{Agent, Body, http::Response};

use crate::{
    http::{Job, JobStatus, Problem},
    pipeline::Status,
};

pub struct Client {
    agent: Agent,
    url: String,
}

impl Client {
    pub fn new(url: &str) -> Self {
        let agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let scheme = if url.contains("://") { "" } else { "http://" };
        Self { agent, url: format!("{scheme}{}", url.trim_end_matches('/')) }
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
        self.answer(self.agent.get(format!("{}/status", self.url)).call())
    }

    /// Submits a request and follows its job until it has succeeded.
    pub fn prove(&self, request: &[u8], mut watch: impl FnMut(&Job)) -> Result<Job> {
        let post = self.agent.post(format!("{}/proofs", self.url)).content_type("application/json");
        let mut job: Job = self.answer(post.send(request))?;
        loop {
            watch(&job);
            if let Some(problem) = &job.error {
                bail!("job {} failed: {} ({})", job.id, problem.detail, problem.code);
            }
            if job.status == JobStatus::Succeeded {
                return Ok(job);
            }
            job = self.answer(
                self.agent.get(format!("{}/proofs/{}?wait=0.5", self.url, job.id)).call(),
            )?;
        }
    }
}
