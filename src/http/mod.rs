//! The HTTP API, and the OpenAPI document that is derived from its handlers.

mod auth;
mod job;
mod problem;
mod proofs;
mod upload;

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{StatusCode, header},
    middleware,
    response::IntoResponse,
    routing::get,
};
use tower::ServiceBuilder;
use tower_http::{
    catch_panic::CatchPanicLayer, decompression::RequestDecompressionLayer, trace::TraceLayer,
};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::{auth::Tokens, job::Job, problem::Problem, upload::Uploads};
use crate::{
    pipeline::{Service, Status},
    store::Failure,
};

#[derive(OpenApi)]
#[openapi(security((), ("token" = [])))]
struct Api;

/// The queue, the memory budget and the provers
#[utoipa::path(get, path = "/status", responses((status = 200, description = "The service's state", body = Status)))]
async fn status(State(service): State<Arc<Service>>) -> Json<Status> {
    Json(service.status())
}

/// Figures for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "In the OpenMetrics text format", body = str, content_type = "application/openmetrics-text")))]
async fn metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text = service.metrics.encode(&service.status()).expect("a string takes any text");
    ([(header::CONTENT_TYPE, FORMAT)], text)
}

/// Whether the service is up
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "It is", body = str)))]
async fn health() -> &'static str {
    "ok\n"
}

/// Whether the service takes jobs
#[utoipa::path(
    get,
    path = "/readyz",
    responses(
        (status = 200, description = "It does", body = str),
        (status = 503, description = "It is stopping", body = Problem, content_type = "application/problem+json"),
    )
)]
async fn ready(State(service): State<Arc<Service>>) -> Result<&'static str, Problem> {
    if service.is_draining() { Err(Failure::Draining.into()) } else { Ok("ok\n") }
}

pub fn router(service: Arc<Service>, tokens: Tokens, uploads: Uploads) -> Router {
    let (router, mut document) = OpenApiRouter::with_openapi(Api::openapi())
        .routes(routes!(proofs::submit, proofs::list))
        .routes(routes!(proofs::read, proofs::cancel))
        .routes(routes!(proofs::events))
        .routes(routes!(status))
        .routes(routes!(metrics))
        .route_layer(middleware::from_fn_with_state(tokens, auth::require))
        // Probes have no token.
        .routes(routes!(health))
        .routes(routes!(ready))
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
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
                .layer(CatchPanicLayer::custom(panicked))
                .layer(Extension(Arc::new(uploads)))
                .layer(RequestDecompressionLayer::new().pass_through_unaccepted(true)),
        )
        .with_state(service)
}
