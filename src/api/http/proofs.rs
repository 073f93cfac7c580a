//! The routes under `/proofs`.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{HeaderMap, StatusCode, Uri, header},
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use clap::ValueEnum;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::{
    job::Job,
    problem::Problem,
    warnings::{self, Warnings},
};
use crate::{
    api::upload::{Uploads, caller_context},
    failure::Failure,
    filecoin::{self, Invalid, Kind, ProofType, Remarks, RequestBody, Subject},
    pipeline::{Identity, Service},
    queue::{Filter, JobStatus},
};

const MAX_PAGE: u16 = 1000;

type Id = Result<Path<Uuid>, PathRejection>;

fn parsed(id: Id) -> Result<Uuid, Problem> {
    id.map(|Path(id)| id).map_err(|_| Problem::no_such_job())
}

/// Submit a job
///
/// The body is read as JSON whatever its content type. A defect that only hashing the Merkle paths can
/// find does not refuse the submission, but fails the job later.
#[utoipa::path(
    post,
    path = "/proofs",
    request_body(content = RequestBody, description = "`proofd sample` prints whole ones", examples(
        ("porep" = (value = json!({"kind": "porep", "registered_proof": "StackedDrg32GiBV1_1", "miner_id": 1000, "sector_number": 1, "vanilla_proof": "eyJyZWdpc3RlcmVk"}))),
        ("snap" = (value = json!({"kind": "snap", "registered_proof": "StackedDrg32GiBV1", "miner_id": "f01000", "comm_r_old": "11".repeat(32), "comm_r_new": "22".repeat(32), "comm_d_new": "33".repeat(32), "vanilla_proofs": ["ZWFjaCBwYXJ0aXRpb24="]}))),
        ("window_post" = (value = json!({"kind": "window_post", "registered_proof": 13, "miner_id": 1000, "randomness": "ab".repeat(32), "deadline": "2030-01-01T00:30:00Z", "vanilla_proofs": ["ZWFjaCBzZWN0b3I="]}))),
        ("winning_post" = (value = json!({"kind": "winning_post", "registered_proof": "StackedDrgWinning32GiBV1", "miner_id": 1000, "randomness": "ab".repeat(32), "vanilla_proofs": ["b25lIHNlY3Rvcg=="]}))),
    )),
    params(("Idempotency-Key" = Option<String>, Header, min_length = 1, max_length = 255, description = "With the same body, it gives the same job")),
    responses(
        (status = 202, description = "The job. It is on the disk, unless it is a PoSt and `durable` is false", body = Job, headers(("Location" = String, description = "The job's path"))),
        (status = 400, description = "Malformed", body = Problem, content_type = "application/problem+json"),
        (status = 408, description = "The upload stalled, or took too long", body = Problem, content_type = "application/problem+json"),
        (status = 409, description = "The Idempotency-Key came before with another body", body = Problem, content_type = "application/problem+json"),
        (status = 413, description = "The body is over the limit", body = Problem, content_type = "application/problem+json"),
        (status = 415, description = "The Content-Encoding is not gzip or zstd", body = Problem, content_type = "application/problem+json"),
        (status = 422, description = "Inconsistent, or too large ever to fit this machine", body = Problem, content_type = "application/problem+json"),
        (status = 429, description = "The queue is full", body = Problem, content_type = "application/problem+json", headers(("Retry-After" = u32))),
        (status = 503, description = "Sealing, while the service is stopping or cannot store the job", body = Problem, content_type = "application/problem+json", headers(("Retry-After" = u32))),
    )
)]
pub async fn submit(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    Extension(uploads): Extension<Arc<Uploads>>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> impl IntoResponse {
    let remarks = Arc::<Remarks>::default();
    warnings::note_query(&remarks, &uri, &[]);
    let receive = uploads.receive(&service.intake, &headers, body);
    let job = service.submit(identity, caller_context(&headers), remarks.clone(), receive);
    let answer = job.await.map(|job| {
        let location = [(header::LOCATION, format!("/proofs/{}", job.id))];
        (StatusCode::ACCEPTED, location, Json(Job::from(job)))
    });
    (warnings::of(&remarks), answer.map_err(Problem::from))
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
        (status = 503, description = "The store has a fault", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn read(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    id: Id,
    uri: Uri,
    query: Result<Query<Wait>, QueryRejection>,
) -> Result<(Warnings, Json<Job>), Problem> {
    let seconds = query.ok().map(|query| query.wait.unwrap_or(0.0));
    let seconds = seconds.filter(|seconds| (0.0..f64::INFINITY).contains(seconds));
    let wait = seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    let wait = wait.ok_or_else(|| Problem::malformed("wait is not a number of seconds".into()))?;
    let job = service.job(&identity, parsed(id)?, wait).await?.ok_or_else(Problem::no_such_job)?;
    let job = Job::with_forecasts(&service, vec![job]).await.remove(0);
    Ok((warnings::of_query::<Wait>(&uri), Json(job)))
}

/// Cancel a job
///
/// A job that has already ended stays as it is.
#[utoipa::path(
    delete,
    path = "/proofs/{id}",
    params(("id" = Uuid, Path)),
    responses(
        (status = 200, description = "The job, which has ended", body = Job),
        (status = 404, description = "There is no such job", body = Problem, content_type = "application/problem+json"),
        (status = 503, description = "The store has a fault, so the job's end cannot be stored", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn cancel(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    id: Id,
) -> Result<Json<Job>, Problem> {
    Ok(Json(service.cancel(&identity, parsed(id)?).await?.ok_or_else(Problem::no_such_job)?.into()))
}

/// Follow a job
///
/// Each server-sent event's data is the job: first as it is, then as it changes, until it has ended.
#[utoipa::path(
    get,
    path = "/proofs/{id}/events",
    params(("id" = Uuid, Path)),
    responses(
        (status = 200, description = "The events", body = str, content_type = "text/event-stream"),
        (status = 404, description = "There is no such job", body = Problem, content_type = "application/problem+json"),
        (status = 503, description = "The store has a fault", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn events(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    id: Id,
) -> Result<impl IntoResponse, Problem> {
    let mut changes =
        service.follow(&identity, parsed(id)?).await?.ok_or_else(Problem::no_such_job)?;
    let first = changes.borrow_and_update().clone();
    let events = stream::unfold(Some((Some(first), changes, service)), |state| async {
        let (first, mut changes, service) = state?;
        let job = match first {
            Some(job) => job,
            None => {
                changes.changed().await.ok()?;
                changes.borrow_and_update().clone()
            }
        };
        let (goes_on, event) =
            (!job.has_ended(), Event::default().json_data(Job::from(service.show(job))));
        Some((event, goes_on.then_some((None, changes, service))))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Listing {
    #[param(inline)]
    status: Option<JobStatus>,
    #[param(inline)]
    kind: Option<Kind>,
    /// The miner's id: a number, or an ID address such as `f01000`.
    #[param(pattern = "^([ft]0)?[0-9]{1,19}$")]
    miner_id: Option<String>,
    /// The proof type's name or, if `kind` is given, its number on the chain.
    registered_proof: Option<String>,
    sector_number: Option<u64>,
    partition_index: Option<u32>,
    request_id: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<u16>,
    /// The `next_cursor` of the page before.
    cursor: Option<i64>,
}

/// The name that jobs record for the proof type in `text`. A number needs `kind`, since it means a
/// different type in each kind.
fn type_name(kind: Option<Kind>, text: &str) -> Result<String, Invalid> {
    let found = match kind {
        Some(kind) => ProofType::find(kind, text)?,
        None if text.trim().parse::<u64>().is_ok() => {
            return Err(Invalid::Malformed(
                "registered_proof is a number, so it needs kind".into(),
            ));
        }
        None => {
            let tries = Kind::value_variants().iter().map(|&kind| ProofType::find(kind, text));
            tries
                .reduce(|first, next| first.or_else(|error| next.or(Err(error))))
                .expect("there are kinds")?
        }
    };
    Ok(found.to_string())
}

impl TryFrom<Listing> for Filter {
    type Error = Invalid;

    fn try_from(listing: Listing) -> Result<Self, Invalid> {
        let Listing { status, kind, sector_number, partition_index, request_id, cursor, .. } =
            listing;
        let miner = listing.miner_id.map(|text| filecoin::miner_id(&text.into())).transpose()?;
        let registered_proof =
            listing.registered_proof.map(|text| type_name(kind, &text)).transpose()?;
        let limit = listing.limit.unwrap_or(100);
        if !(1..=MAX_PAGE).contains(&limit) {
            return Err(Invalid::Malformed(format!("limit is not from 1 to {MAX_PAGE}")));
        }
        let subject = Subject { registered_proof, sector_number, partition_index, request_id };
        let miners = miner.map(|miner| vec![miner]);
        Ok(Self { status, kind, miners, subject, cursor, limit, ..Self::default() })
    }
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct Page {
    /// The jobs, newest first.
    pub jobs: Vec<Job>,
    /// The `cursor` of the next page. Null on the last page.
    pub next_cursor: Option<i64>,
}

/// List jobs
#[utoipa::path(
    get,
    path = "/proofs",
    params(Listing),
    responses(
        (status = 200, description = "A page of jobs", body = Page),
        (status = 400, description = "A parameter cannot be read", body = Problem, content_type = "application/problem+json"),
        (status = 503, description = "The store has a fault", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn list(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    uri: Uri,
    query: Result<Query<Listing>, QueryRejection>,
) -> Result<(Warnings, Json<Page>), Problem> {
    let Query(listing) = query.map_err(|error| Problem::malformed(error.body_text()))?;
    let filter = Filter::try_from(listing).map_err(Failure::from)?;
    let (jobs, next_cursor) = service.list(&identity, filter).await?;
    let page = Page { jobs: Job::with_forecasts(&service, jobs).await, next_cursor };
    Ok((warnings::of_query::<Listing>(&uri), Json(page)))
}
