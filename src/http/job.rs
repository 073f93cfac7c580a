//! A job as the API shows it.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::Problem;
use crate::{
    filecoin::{Kind, Priority},
    store::{self, JobStatus, Progress, State, Timings},
};

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Job {
    pub id: Uuid,
    pub kind: Kind,
    pub miner_id: u64,
    pub priority: Priority,
    #[schema(value_type = String, format = DateTime)]
    pub accepted_at: Timestamp,
    pub status: JobStatus,
    /// Base64 of the bytes that upstream's matching call returns, once its verifier has accepted them.
    pub proof: Option<String>,
    pub error: Option<Problem>,
    pub progress: Progress,
    pub timings: Timings,
    pub trace_id: String,
}

impl From<store::Job> for Job {
    fn from(job: store::Job) -> Self {
        let status = job.status();
        let store::Job {
            id,
            kind,
            miner_id,
            priority,
            accepted_at,
            state,
            progress,
            timings,
            trace_id,
            ..
        } = job;
        let (proof, error) = match state {
            State::Succeeded(proof) => (Some(BASE64_STANDARD.encode(proof)), None),
            State::Failed(failure) => (None, Some(failure.into())),
            State::Queued | State::Running | State::Cancelled => (None, None),
        };
        Self {
            id,
            kind,
            miner_id,
            priority,
            accepted_at,
            status,
            proof,
            error,
            progress,
            timings,
            trace_id,
        }
    }
}
