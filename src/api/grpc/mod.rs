//! cuzk's gRPC protocol, over the queue, limits and access rules of the HTTP API.

mod engine;
mod jobs;
mod messages;
mod submission;
mod wire;

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
    routing::post,
};
use tonic::Status;

use self::wire::Refusal;
use super::{
    guard::{Guard, credentials},
    tokens::Tokens,
    upload::Uploads,
};
use crate::pipeline::Service;

async fn authorise(
    State(guard): State<Guard>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    guard.admit(credentials(request.headers(), "bearer"))?;
    Ok(next.run(request).await)
}

pub fn router(service: Arc<Service>, tokens: Tokens, uploads: Arc<Uploads>) -> Router {
    let guard = Guard { tokens, metrics: service.metrics.clone() };
    let methods = [
        ("SubmitProof", post(jobs::submit)),
        ("AwaitProof", post(jobs::wait)),
        ("Prove", post(jobs::prove)),
        ("CancelProof", post(jobs::cancel)),
        ("GetStatus", post(engine::status)),
        ("GetMetrics", post(engine::metrics)),
        ("PreloadSRS", post(engine::preload)),
        ("EvictSRS", post(engine::evict)),
    ];
    let unknown = || async { Refusal(Status::unimplemented("only cuzk.v1.ProvingEngine is here")) };
    methods
        .into_iter()
        .fold(Router::new(), |router, (name, method)| {
            router.route(&format!("/cuzk.v1.ProvingEngine/{name}"), method)
        })
        .route_layer(middleware::from_fn_with_state(guard, authorise))
        .fallback(unknown)
        .layer(Extension(uploads))
        .with_state(service)
}
