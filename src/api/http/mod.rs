//! The HTTP API, and the OpenAPI document that is derived from its handlers.

mod auth;
mod job;
mod maintenance;
mod page;
mod probes;
mod problem;
mod proofs;
mod warnings;

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    middleware,
    response::IntoResponse,
    routing::get,
};
use tower::ServiceBuilder;
use tower_http::{catch_panic::CatchPanicLayer, trace::TraceLayer};
use utoipa::{
    OpenApi,
    openapi::{
        Content, Ref, ResponseBuilder,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::{router::OpenApiRouter, routes};
use utoipa_swagger_ui::{Config, SwaggerUi};

pub use self::{job::Job, page::TraceUrl, problem::Problem, proofs::Page};
use super::{
    browser::{self, LocalNames},
    guard::Guard,
    tokens::Tokens,
    upload::Uploads,
};
use crate::{
    pipeline::{Identity, Protocol, Replica, Service, ServiceError, Status},
    timeline,
};

#[derive(OpenApi)]
#[openapi(security((), ("token" = [])))]
struct Api;

/// The queue, the memory budget and the provers
#[utoipa::path(get, path = "/status", responses((status = 200, description = "The service's state", body = Status)))]
async fn status(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
) -> Json<Status> {
    Json(service.status_for(&identity))
}

/// A fleet's replicas and their provers
///
/// Each replica reports itself every third of a lease. A single service returns an empty list.
#[utoipa::path(get, path = "/replicas", responses(
    (status = 200, description = "The replicas that have reported within a lease, by name", body = [Replica]),
    (status = 503, description = "The database has a fault", body = Problem, content_type = "application/problem+json"),
))]
async fn replicas(State(service): State<Arc<Service>>) -> Result<Json<Vec<Replica>>, Problem> {
    Ok(Json(service.replicas().await?))
}

/// Figures for Prometheus
///
/// The metrics are in the OpenMetrics text format, labelled as plain text for a client that accepts only
/// that.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "The figures", content((str = "application/openmetrics-text"), (str = "text/plain")))))]
async fn metrics(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let format = match headers.get(header::ACCEPT) {
        Some(accepted) if accepted == "text/plain" => "text/plain; charset=utf-8",
        _ => "application/openmetrics-text; version=1.0.0; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, format)], service.metrics_text(&identity))
}

/// The latest stages of jobs, which `proofd timeline` draws
#[utoipa::path(get, path = "/timeline", responses((status = 200, description = "A line for each start and end", body = str, example = "TIMELINE,1204,GPU_START,6f1c2d3e-8a4b-4c5d-9e6f-7a8b9c0d1e2f,worker=0,partition=3\n")))]
async fn recent_lines(Extension(identity): Extension<Arc<Identity>>) -> Result<String, Problem> {
    if identity.is_limited() {
        let detail = "the timeline has every miner's jobs, and this token is for some miners only";
        return Err(ServiceError::Forbidden(detail.into()).into());
    }
    Ok(timeline::recent_events().iter().map(|event| format!("{event}\n")).collect())
}

/// The routes that need a token, each of which may answer 401 or 403.
fn guarded(guard: Guard) -> OpenApiRouter<Arc<Service>> {
    let mut router = OpenApiRouter::with_openapi(Api::openapi())
        .routes(routes!(proofs::submit, proofs::list))
        .routes(routes!(proofs::read, proofs::cancel))
        .routes(routes!(proofs::events))
        .routes(routes!(maintenance::pause_sealing, maintenance::resume_sealing))
        .routes(routes!(maintenance::pause_prover, maintenance::resume_prover))
        .routes(routes!(status))
        .routes(routes!(replicas))
        .routes(routes!(metrics))
        .routes(routes!(recent_lines))
        .route_layer(middleware::from_fn_with_state(guard, auth::require));
    let refusals = [
        ("401", "The service has tokens, and this is not one"),
        (
            "403",
            "The token's role or miners do not allow this, or it comes from a page of another site",
        ),
    ];
    for (status, description) in refusals {
        let problem = Content::new(Some(Ref::from_schema_name("Problem")));
        let refusal = ResponseBuilder::new().description(description);
        let refusal = refusal.content("application/problem+json", problem).build();
        for path in router.get_openapi_mut().paths.paths.values_mut() {
            let operations = [&mut path.get, &mut path.post, &mut path.put, &mut path.delete];
            for operation in operations.into_iter().flatten() {
                operation.responses.responses.insert(status.into(), refusal.clone().into());
            }
        }
    }
    router
}

pub fn router(
    service: Arc<Service>,
    tokens: Tokens,
    names: Option<LocalNames>,
    uploads: Arc<Uploads>,
    traces: TraceUrl,
) -> Router {
    let guard = Guard { protocol: Protocol::Http, tokens, service: service.clone() };
    let (router, mut document) = guarded(guard.clone()).split_for_parts();
    let (probes, theirs) = OpenApiRouter::new()
        .routes(routes!(probes::health))
        .routes(routes!(probes::ready))
        .split_for_parts();
    document.merge(theirs);
    let login = middleware::from_fn_with_state(guard.clone(), auth::require_in_browser);
    // Swagger UI's default validator is a service on the internet.
    let docs =
        SwaggerUi::new("/docs").config(Config::from("../openapi.json").validator_url("none"));
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let panicked = |_| {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the handler panicked")
            .into_response()
    };
    let router = router
        .route("/openapi.json", get(Json(document)))
        .route("/", get(page::show).route_layer(login))
        .merge(docs)
        .fallback(Problem::new(
            StatusCode::NOT_FOUND,
            "route_not_found",
            "see /openapi.json for the routes",
        ))
        .layer(
            ServiceBuilder::new()
                .layer(TraceLayer::new_for_http())
                .layer(CatchPanicLayer::custom(panicked))
                .layer(Extension(uploads))
                .layer(Extension(traces)),
        )
        // Probes need no token, and their 503s are no errors for the log.
        .merge(probes)
        .method_not_allowed_fallback(Problem::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "see /openapi.json for the methods",
        ))
        .with_state(service);
    browser::protect::<Problem>(router, guard, names)
}
