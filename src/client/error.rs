//! Why a call to the service gave no result: trouble that can pass, or the request's own fault.

use std::{fmt, time::Duration};

use anyhow::Context;
use serde::Deserialize;
use uuid::Uuid;

use crate::{
    api::http::{Job, Problem},
    queue::JobStatus,
};

/// The error codes that blame the request. Any other, known or not, is the service's trouble.
const OWN_FAULTS: [&str; 5] =
    ["malformed_request", "invalid_input", "bad_sectors", "body_too_large", "prover_failed"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trouble(#[from] Trouble),
    #[error(transparent)]
    Failure(#[from] Failure),
}

/// An error that is not the request's fault: the same request can get its proof later.
#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("cannot reach proofd at {url}: {cause}")]
    Unreachable { url: String, cause: ureq::Error },
    /// The answer is not proofd's, as from a wrong URL, or from a proxy whose service is down.
    #[error("{url} does not answer as proofd does ({cause})")]
    Foreign { url: String, cause: String },
    /// The service is full, stopping or unwell.
    #[error("{}", Shown(problem))]
    Unavailable { problem: Box<Problem>, retry_after: Option<Duration> },
    #[error("proofd refuses the token: {}", Shown(.0))]
    Unauthorized(Box<Problem>),
    /// The service is not set up for this request, as when no prover is large enough.
    #[error("{}", Shown(.0))]
    Unsuited(Box<Problem>),
    /// The service lacks the request's key, and the command has cancelled its job.
    #[error("{0}")]
    Keyless(String),
    /// The service no longer has the job, or has ended it for a cause of its own.
    #[error("the job is lost: {}", Shown(.0))]
    JobLost(Box<Problem>),
    /// The service keeps the job, and cannot go on with it.
    #[error("job {id} waits for the {}: {}", cause.dependency.replace('_', " "), cause.detail)]
    JobWaits { id: Uuid, cause: WaitingFor },
}

/// A job's `waiting_for`. The dependency stays text, so that a newer service may name others.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct WaitingFor {
    pub dependency: String,
    pub detail: String,
}

impl WaitingFor {
    pub fn is_key(&self) -> bool {
        self.dependency == "key"
    }
}

/// An error that is final: the same request would end in the same way, or is no longer wanted.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", Shown(.0))]
    Request(Box<Problem>),
    #[error("job {0} was cancelled")]
    Cancelled(Uuid),
}

struct Shown<'a>(&'a Problem);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.0.detail, self.0.code)
    }
}

impl Error {
    /// Classifies the problem with which the service has answered a call.
    pub(super) fn of_answer(problem: Problem, retry_after: Option<Duration>) -> Self {
        let problem = Box::new(problem);
        match (&*problem.code, problem.status) {
            (code, _) if OWN_FAULTS.contains(&code) => Failure::Request(problem).into(),
            ("job_not_found", _) => Trouble::JobLost(problem).into(),
            (_, 401 | 403) => Trouble::Unauthorized(problem).into(),
            (_, 408 | 429 | 500..) => Trouble::Unavailable { problem, retry_after }.into(),
            _ => Trouble::Unsuited(problem).into(),
        }
    }

    /// Classifies the problem with which a job has failed.
    pub fn of_job(problem: Problem) -> Self {
        let problem = Box::new(problem);
        match &*problem.code {
            code if OWN_FAULTS.contains(&code) => Failure::Request(problem).into(),
            "job_too_large" => Trouble::Unsuited(problem).into(),
            _ => Trouble::JobLost(problem).into(),
        }
    }
}

impl Trouble {
    /// Whether the trouble lasts until someone changes a setting.
    pub(super) fn needs_operator(&self) -> bool {
        matches!(self, Self::Unauthorized(_) | Self::Unsuited(_) | Self::Keyless(_))
    }
}

/// Returns an ended job if it succeeded, and otherwise the error that says why it has no proof.
pub fn succeeded(job: Job) -> anyhow::Result<Job> {
    match job.error {
        Some(problem) => Err(Error::of_job(problem)).context(format!("job {} failed", job.id)),
        None if job.status == JobStatus::Succeeded => Ok(job),
        None => Err(Error::from(Failure::Cancelled(job.id)).into()),
    }
}
