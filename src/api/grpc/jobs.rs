//! The calls that submit, await and cancel jobs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Extension,
    extract::{Request, State},
};
use tokio::time::sleep;
use uuid::Uuid;

use super::{
    messages::{CancelReply, Ending, JobRequest, Outcome, ProveReply, SubmitReply},
    submission::{self, Method},
    wire::{Message, Reply, describe},
};
use crate::{
    api::{
        error::ApiError,
        upload::{Uploads, caller_context},
    },
    pipeline::{Identity, Service},
    queue::{self, Job, JobStatus},
};

/// The pause between reads of a job from a store that has a fault.
const STORE_PAUSE: Duration = Duration::from_secs(1);

async fn accept(
    service: &Service,
    identity: &Arc<Identity>,
    uploads: &Uploads,
    method: Method,
    request: Request,
) -> Result<Job, ApiError> {
    let parent = caller_context(request.headers());
    let receive = submission::receive(&service.intake, uploads, method, request.into_body());
    service.submit(identity.clone(), parent, Arc::default(), receive).await
}

async fn outcome(
    service: &Service,
    identity: &Identity,
    id: Uuid,
    wait: Duration,
) -> Result<Outcome, ApiError> {
    let start = Instant::now();
    let Job { state, timings, .. } = loop {
        match service.job(identity, id, wait.saturating_sub(start.elapsed())).await {
            Err(_) if start.elapsed() + STORE_PAUSE < wait => sleep(STORE_PAUSE).await,
            job => break job?.ok_or(ApiError::NoSuchJob)?,
        }
    };
    let (status, proof, error_message) = match state {
        queue::JobState::Succeeded(proof) => (Ending::Completed, proof, String::new()),
        queue::JobState::Failed(failure) => (Ending::Failed, Vec::new(), describe(&failure.into())),
        queue::JobState::Cancelled => (Ending::Cancelled, Vec::new(), String::new()),
        queue::JobState::Queued | queue::JobState::Running => {
            (Ending::Timeout, Vec::new(), String::new())
        }
    };
    Ok(Outcome {
        job_id: id.to_string(),
        status: status.into(),
        proof,
        error_message,
        queue_wait_ms: timings.queued_ms,
        srs_load_ms: timings.key_ms,
        synthesis_ms: timings.witness_ms,
        gpu_compute_ms: timings.prove_ms,
        total_ms: timings.total_ms,
    })
}

fn id_of(request: &JobRequest) -> Result<Uuid, ApiError> {
    request.job_id.trim().parse().map_err(|_| ApiError::NoSuchJob)
}

pub async fn submit(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    Extension(uploads): Extension<Arc<Uploads>>,
    request: Request,
) -> Reply<SubmitReply> {
    let waiting = service.queue.census().iter().map(|count| count.queued as u32).sum();
    let job = accept(&service, &identity, &uploads, Method::Submit, request).await?;
    Ok(Message(SubmitReply { job_id: job.id.to_string(), queue_position: waiting }))
}

/// Submits a job and waits for its end. The job goes on if the caller hangs up, and repeating the call
/// finds it.
pub async fn prove(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    Extension(uploads): Extension<Arc<Uploads>>,
    request: Request,
) -> Reply<ProveReply> {
    let job = accept(&service, &identity, &uploads, Method::Prove, request).await?;
    Ok(Message(ProveReply {
        result: Some(outcome(&service, &identity, job.id, Duration::MAX).await?),
    }))
}

pub async fn wait(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    Message(request): Message<JobRequest>,
) -> Reply<Outcome> {
    let wait = match request.timeout_ms {
        0 => Duration::MAX,
        ms => Duration::from_millis(ms),
    };
    Ok(Message(outcome(&service, &identity, id_of(&request)?, wait).await?))
}

pub async fn cancel(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    Message(request): Message<JobRequest>,
) -> Reply<CancelReply> {
    let id = id_of(&request)?;
    let before = service.job(&identity, id, Duration::ZERO).await?.ok_or(ApiError::NoSuchJob)?;
    service.cancel(&identity, id).await?;
    Ok(Message(CancelReply { was_running: before.status() == JobStatus::Running }))
}
