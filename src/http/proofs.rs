//! `POST /proofs` and `GET /proofs/{id}`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{StatusCode, header},
    response::IntoResponse,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use tracing::{Instrument, debug_span, field, info_span};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::{Problem, upload};
use crate::{
    filecoin::{Kind, Priority, RequestBody},
    pipeline::{self, Progress, Service, Timings},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Job {
    pub id: Uuid,
    pub kind: Kind,
    pub priority: Priority,
    pub status: JobStatus,
    /// Base64 of the bytes that upstream's matching call returns, once its verifier has accepted them.
    pub proof: Option<String>,
    pub error: Option<Problem>,
    pub progress: Progress,
    pub timings: Timings,
    pub trace_id: String,
}

impl From<pipeline::Job> for Job {
    fn from(job: pipeline::Job) -> Self {
        let pipeline::Job { id, kind, priority, state, progress, timings, trace_id } = job;
        let (status, proof, error) = match state {
            pipeline::State::Queued => (JobStatus::Queued, None, None),
            pipeline::State::Running => (JobStatus::Running, None, None),
            pipeline::State::Succeeded(proof) => {
                (JobStatus::Succeeded, Some(BASE64_STANDARD.encode(proof)), None)
            }
            pipeline::State::Failed(failure) => (JobStatus::Failed, None, Some(failure.into())),
        };
        Self { id, kind, priority, status, proof, error, progress, timings, trace_id }
    }
}

/// Submit a job
///
/// The body is read as JSON whatever its content type. Faults that only hashing the Merkle paths
/// can find fail the job instead, before any of it reaches a prover.
#[utoipa::path(
    post,
    path = "/proofs",
    request_body = RequestBody,
    responses(
        (status = 202, description = "Queued", body = Job, headers(("Location" = String, description = "The job's path"))),
        (status = 400, description = "Malformed", body = Problem, content_type = "application/problem+json"),
        (status = 408, description = "The upload stalled", body = Problem, content_type = "application/problem+json"),
        (status = 413, description = "The body is over 2 GiB", body = Problem, content_type = "application/problem+json"),
        (status = 422, description = "Inconsistent, too large for this machine, or without a usable key", body = Problem, content_type = "application/problem+json"),
        (status = 429, description = "The queue is full", body = Problem, content_type = "application/problem+json", headers(("Retry-After" = u32))),
        (status = 503, description = "The body cannot be stored", body = Problem, content_type = "application/problem+json", headers(("Retry-After" = u32))),
    )
)]
pub async fn submit(
    State(service): State<Arc<Service>>,
    body: Body,
) -> Result<impl IntoResponse, Problem> {
    let span = info_span!("job", id = field::Empty);
    let (body, size) = upload::receive(&service.spool, body)
        .instrument(debug_span!(parent: &span, "receive"))
        .await?;
    // A task of its own keeps the memory permit for the check even if the caller hangs up.
    let submitted = tokio::spawn(async move { service.submit(body, size).await }.instrument(span));
    let job = submitted.await.map_err(|error| pipeline::Failure::Prover(error.to_string()))??;
    Ok((
        StatusCode::ACCEPTED,
        [(header::LOCATION, format!("/proofs/{}", job.id))],
        Json(Job::from(job)),
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Answer when the job ends, or after this many seconds.
    #[param(minimum = 0)]
    wait: Option<f64>,
}

/// Read a job
#[utoipa::path(
    get,
    path = "/proofs/{id}",
    params(("id" = Uuid, Path), Wait),
    responses(
        (status = 200, description = "The job", body = Job),
        (status = 400, description = "`wait` is not a number of seconds", body = Problem, content_type = "application/problem+json"),
        (status = 404, description = "There is no such job", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn read(
    State(service): State<Arc<Service>>,
    id: Result<Path<Uuid>, PathRejection>,
    query: Result<Query<Wait>, QueryRejection>,
) -> Result<Json<Job>, Problem> {
    let wait =
        query.ok().and_then(|query| Duration::try_from_secs_f64(query.wait.unwrap_or(0.0)).ok());
    let wait = wait.ok_or_else(|| Problem::malformed("wait is not a number of seconds".into()))?;
    let missing = || Problem::new(StatusCode::NOT_FOUND, "job_not_found", "no job has this id");
    let Path(id) = id.map_err(|_| missing())?;
    Ok(Json(service.job(id, wait).await.ok_or_else(missing)?.into()))
}
