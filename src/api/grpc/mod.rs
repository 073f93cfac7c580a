//! cuzk's gRPC protocol, over the queue, limits and access rules of the HTTP API.

mod engine;
#[cfg(test)]
pub mod fuzz;
mod jobs;
mod messages;
mod standard;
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

use self::wire::GrpcError;
use super::{
    browser,
    guard::{Guard, credentials},
    tokens::Tokens,
    upload::Uploads,
};
use crate::pipeline::{Protocol, Role, Service};

const ENGINE: &str = "cuzk.v1.ProvingEngine";

async fn authorise(
    State((guard, role)): State<(Guard, Role)>,
    request: Request,
    next: Next,
) -> Result<Response, GrpcError> {
    let token = credentials(request.headers(), "bearer").map(Into::into);
    Ok(guard.pass(token, role, request, next).await?)
}

pub fn router(service: Arc<Service>, tokens: Tokens, uploads: Arc<Uploads>) -> Router {
    let guard = Guard { protocol: Protocol::Grpc, tokens, service: service.clone() };
    let methods = [
        ("SubmitProof", Role::Submit, post(jobs::submit)),
        ("AwaitProof", Role::Read, post(jobs::wait)),
        ("Prove", Role::Submit, post(jobs::prove)),
        ("CancelProof", Role::Submit, post(jobs::cancel)),
        ("GetStatus", Role::Read, post(engine::status)),
        ("GetMetrics", Role::Read, post(engine::metrics)),
        ("PreloadSRS", Role::Admin, post(engine::preload)),
        ("EvictSRS", Role::Admin, post(engine::evict)),
    ];
    let unknown =
        || async { GrpcError(Status::unimplemented(format!("it is not a call of {ENGINE}"))) };
    let router = methods
        .into_iter()
        .fold(standard::router(service.clone()), |router, (name, role, method)| {
            let authorise = middleware::from_fn_with_state((guard.clone(), role), authorise);
            router.route(&format!("/{ENGINE}/{name}"), method.route_layer(authorise))
        })
        .fallback(unknown)
        .layer(Extension(uploads))
        .with_state(service);
    // A browser speaks HTTP/2 only with TLS, whose certificate already rules out a foreign host.
    browser::protect::<GrpcError>(router, guard, None)
}
