//! The calls that submit, await and cancel jobs.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{Request, State},
};
use blake2b_simd::blake2b;
use tracing::{Instrument, debug_span};
use uuid::Uuid;

use super::{
    messages::{AboutJob, Cancelled, Ending, Outcome, Proved, Submitted},
    submission::{self, Method},
    wire::{Message, Reply, describe},
};
use crate::{
    failure::Failure,
    http::{Problem, Uploads, caller_context},
    pipeline::{Service, Upload, job_span},
    store::{self, Job, JobStatus},
};

/// Curio names a request after its sector, and uses the name again for another seed, and to try again
/// after a failure. So a job is repeated only for the same name and body, and only while it may succeed:
/// each one that has failed gives the key of the next.
async fn key_by_attempt(service: &Service, upload: &mut Upload) -> Result<(), Failure> {
    let Some(fingerprint) = &mut upload.fingerprint else { return Ok(()) };
    let mut before = fingerprint.body_digest.clone();
    loop {
        let key = blake2b(&[&before[..], &fingerprint.idempotency_key].concat());
        fingerprint.idempotency_key = key.as_bytes().to_vec();
        match service.store.repeated(fingerprint.clone()).await? {
            Some(job) if matches!(job.status(), JobStatus::Failed | JobStatus::Cancelled) => {
                before = job.id.into()
            }
            _ => return Ok(()),
        }
    }
}

async fn accept(
    service: Arc<Service>,
    uploads: &Uploads,
    method: Method,
    request: Request,
) -> Result<Job, Problem> {
    let id = Uuid::new_v4();
    let span = job_span(caller_context(request.headers()), id);
    let receive = submission::receive(&service, uploads, method, request.into_body());
    let (mut upload, _turn) = receive.instrument(debug_span!(parent: &span, "receive")).await?;
    key_by_attempt(&service, &mut upload).await?;
    Ok(service.submit(id, upload).instrument(span).await?)
}

async fn outcome(service: &Service, id: Uuid, wait: Duration) -> Result<Outcome, Problem> {
    let Job { state, timings, .. } =
        service.job(id, wait).await?.ok_or_else(Problem::no_such_job)?;
    let (status, proof, error_message) = match state {
        store::State::Succeeded(proof) => (Ending::Completed, proof, String::new()),
        store::State::Failed(failure) => (Ending::Failed, Vec::new(), describe(&failure.into())),
        store::State::Cancelled => (Ending::Cancelled, Vec::new(), String::new()),
        store::State::Queued | store::State::Running => {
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

fn id_of(about: &AboutJob) -> Result<Uuid, Problem> {
    about.job_id.trim().parse().map_err(|_| Problem::no_such_job())
}

pub async fn submit(
    State(service): State<Arc<Service>>,
    Extension(uploads): Extension<Arc<Uploads>>,
    request: Request,
) -> Reply<Submitted> {
    let waiting = service.census().iter().map(|count| count.queued as u32).sum();
    let job = accept(service, &uploads, Method::Submit, request).await?;
    Ok(Message(Submitted { job_id: job.id.to_string(), queue_position: waiting }))
}

/// The job goes on if the caller hangs up, and the same call finds it again.
pub async fn prove(
    State(service): State<Arc<Service>>,
    Extension(uploads): Extension<Arc<Uploads>>,
    request: Request,
) -> Reply<Proved> {
    let job = accept(service.clone(), &uploads, Method::Prove, request).await?;
    Ok(Message(Proved { result: Some(outcome(&service, job.id, Duration::MAX).await?) }))
}

pub async fn wait(
    State(service): State<Arc<Service>>,
    Message(about): Message<AboutJob>,
) -> Reply<Outcome> {
    let wait = match about.timeout_ms {
        0 => Duration::MAX,
        ms => Duration::from_millis(ms),
    };
    Ok(Message(outcome(&service, id_of(&about)?, wait).await?))
}

pub async fn cancel(
    State(service): State<Arc<Service>>,
    Message(about): Message<AboutJob>,
) -> Reply<Cancelled> {
    let id = id_of(&about)?;
    let before = service.job(id, Duration::ZERO).await?.ok_or_else(Problem::no_such_job)?;
    service.cancel(id).await?;
    Ok(Message(Cancelled { was_running: before.status() == JobStatus::Running }))
}
