//! A job as the API shows it.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::problem::Problem;
use crate::{
    filecoin::{Kind, Priority, Subject},
    health::Fault,
    pipeline::Service,
    queue::{self, JobState, JobStatus, Progress, Timings},
};

#[derive(Debug, Deserialize, Serialize, ToSchema)]
#[schema(example = json!({
    "id": "6f1c2d3e-8a4b-4c5d-9e6f-7a8b9c0d1e2f", "kind": "porep", "miner_id": 1000, "priority": "normal",
    "registered_proof": "StackedDrg32GiBV1_1", "sector_number": 7, "partition_index": null, "request_id": "seal-7", "caller": null,
    "accepted_at": "2030-01-01T00:00:00Z", "status": "running", "queue_position": null, "estimated_end": null,
    "waiting_for": null, "durable": true, "dev_params": false, "replica": null, "proof": null, "error": null,
    "progress": {"partitions_done": 4, "partitions": 10}, "trace_id": "0af7651916cd43dd8448eb211c80319c",
    "timings": {"queued_ms": 0, "parse_ms": 0, "witness_ms": 480, "key_ms": 0, "prove_ms": 2760, "verify_ms": 0, "total_ms": 0},
}))]
pub struct Job {
    pub id: Uuid,
    pub kind: Kind,
    /// Null for a SnapDeals whose request named no miner.
    pub miner_id: Option<u64>,
    #[serde(flatten)]
    pub subject: Subject,
    /// The name of the token that submitted the job, if that token has a name.
    pub caller: Option<String>,
    pub priority: Priority,
    #[schema(value_type = String, format = DateTime)]
    pub accepted_at: Timestamp,
    pub status: JobStatus,
    /// A waiting job's place in the queue, from 1. Only reading or listing jobs gives this.
    pub queue_position: Option<usize>,
    /// When a waiting job should end. Given with `queue_position`, once a job of its kind, and of each
    /// kind ahead of it, has succeeded.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub estimated_end: Option<Timestamp>,
    /// The machine's fault that the job waits for, if it waits for more than its turn.
    pub waiting_for: Option<Fault>,
    /// False for a PoSt whose state, as shown here, is only in one process's memory and would not outlast
    /// a restart.
    #[serde(default = "is_durable_unless_said")]
    #[schema(required = true)]
    pub durable: bool,
    /// Whether a service with `--dev-params` accepted the job. Null if an earlier release did not record
    /// that.
    pub dev_params: Option<bool>,
    /// In a fleet, the name of the replica that runs the job or has proved it.
    pub replica: Option<String>,
    /// The proof, once upstream's verifier has accepted it: base64 of the bytes that upstream's matching
    /// call returns.
    pub proof: Option<String>,
    pub error: Option<Problem>,
    pub progress: Progress,
    pub timings: Timings,
    pub trace_id: String,
}

/// The default of `durable`. A client may be upgraded before its service, which then omits the field.
fn is_durable_unless_said() -> bool {
    true
}

impl Job {
    /// Converts jobs to the API's form, with the queue position and estimated end of those that wait.
    pub async fn with_forecasts(service: &Service, jobs: Vec<queue::Job>) -> Vec<Self> {
        let (forecasts, now) = (service.forecasts(&jobs).await, Timestamp::now());
        let show = |job: queue::Job| {
            let forecast = forecasts.get(&job.id);
            Self {
                queue_position: forecast.map(|forecast| forecast.position),
                estimated_end: forecast
                    .and_then(|forecast| now.checked_add(forecast.time_left?).ok()),
                ..job.into()
            }
        };
        jobs.into_iter().map(show).collect()
    }
}

impl From<queue::Job> for Job {
    fn from(job: queue::Job) -> Self {
        let (status, miner_id, dev_params) = (job.status(), job.miner(), job.is_dev());
        let queue::Job {
            id,
            kind,
            subject,
            caller,
            priority,
            accepted_at,
            state,
            progress,
            timings,
            trace_id,
            setback,
            replica,
            is_volatile,
            ..
        } = job;
        let (proof, error) = match state {
            JobState::Succeeded(proof) => (Some(BASE64_STANDARD.encode(proof)), None),
            JobState::Failed(failure) => (None, Some(failure.into())),
            JobState::Queued | JobState::Running | JobState::Cancelled => (None, None),
        };
        Self {
            id,
            kind,
            miner_id,
            subject,
            caller,
            priority,
            accepted_at,
            status,
            queue_position: None,
            estimated_end: None,
            waiting_for: setback,
            durable: !is_volatile,
            dev_params,
            replica,
            proof,
            error,
            progress,
            timings,
            trace_id,
        }
    }
}
