//! The HTTP API, and the OpenAPI document that is derived from its handlers.

mod problem;
mod proofs;
mod upload;

use std::sync::Arc;

use axum::{Json, Router, extract::State, http::StatusCode, response::IntoResponse, routing::get};
use tower::ServiceBuilder;
use tower_http::{catch_panic::CatchPanicLayer, trace::TraceLayer};
use utoipa::OpenApi;
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::{
    problem::Problem,
    proofs::{Job, JobStatus},
};
use crate::pipeline::{Service, Status};

#[derive(OpenApi)]
struct Api;

/// The queue, the memory budget and the provers
#[utoipa::path(get, path = "/status", responses((status = 200, description = "The service's state", body = Status)))]
async fn status(State(service): State<Arc<Service>>) -> Json<Status> {
    Json(service.status())
}

/// Whether the service is up
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "It is", body = str)))]
async fn health() -> &'static str {
    "ok\n"
}

pub fn router(service: Arc<Service>) -> Router {
    let (router, document) = OpenApiRouter::with_openapi(Api::openapi())
        .routes(routes!(proofs::submit))
        .routes(routes!(proofs::read))
        .routes(routes!(status))
        .routes(routes!(health))
        .split_for_parts();
    let panicked = |_| {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the handler panicked")
            .into_response()
    };
    router
        .route("/openapi.json", get(Json(document)))
        .fallback(Problem::new(
            StatusCode::NOT_FOUND,
            "route_not_found",
            "see /openapi.json for the routes",
        ))
        .method_not_allowed_fallback(Problem::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "see /openapi.json for the methods",
        ))
        .layer(
            ServiceBuilder::new()
                .layer(TraceLayer::new_for_http())
                .layer(CatchPanicLayer::custom(panicked)),
        )
        .with_state(service)
}
