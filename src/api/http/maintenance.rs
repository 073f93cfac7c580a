//! The routes that pause sealing or a prover, and resume it. They act on this process alone.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
};

use super::problem::Problem;
use crate::{
    pipeline::{Identity, Service, Status},
    provers::ProverStatus,
};

type Index = Result<Path<usize>, PathRejection>;

/// Pause sealing
///
/// PoReps and SnapDeals that have started go on. The others, and new ones, wait. PoSts are still proved.
#[utoipa::path(put, path = "/sealing/pause", responses((status = 200, description = "The service's state", body = Status)))]
pub async fn pause_sealing(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
) -> Json<Status> {
    service.set_sealing_paused(&identity, true);
    Json(service.status_for(&identity))
}

/// Resume sealing
#[utoipa::path(delete, path = "/sealing/pause", responses((status = 200, description = "The service's state", body = Status)))]
pub async fn resume_sealing(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
) -> Json<Status> {
    service.set_sealing_paused(&identity, false);
    Json(service.status_for(&identity))
}

fn set_prover(
    service: &Service,
    identity: &Identity,
    index: Index,
    paused: bool,
) -> Result<Json<ProverStatus>, Problem> {
    let status =
        index.ok().and_then(|Path(index)| service.set_prover_paused(identity, index, paused));
    status.map(Json).ok_or_else(|| {
        let detail = format!("the provers are numbered from 0 to {}", service.provers.count() - 1);
        Problem::new(StatusCode::NOT_FOUND, "prover_not_found", detail)
    })
}

/// Pause a prover
///
/// The prover finishes its tasks, and then stops its worker. Once `/status` shows it as `paused`, its GPU
/// is free.
#[utoipa::path(
    put,
    path = "/provers/{index}/pause",
    params(("index" = u32, Path, description = "Its place in the `provers` of `/status`, from 0")),
    responses(
        (status = 200, description = "The prover", body = ProverStatus),
        (status = 404, description = "There is no such prover", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn pause_prover(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    index: Index,
) -> Result<Json<ProverStatus>, Problem> {
    set_prover(&service, &identity, index, true)
}

/// Resume a prover
#[utoipa::path(
    delete,
    path = "/provers/{index}/pause",
    params(("index" = u32, Path, description = "Its place in the `provers` of `/status`, from 0")),
    responses(
        (status = 200, description = "The prover", body = ProverStatus),
        (status = 404, description = "There is no such prover", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn resume_prover(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    index: Index,
) -> Result<Json<ProverStatus>, Problem> {
    set_prover(&service, &identity, index, false)
}
