//! gRPC's standard services: health and reflection. Like `/readyz` and `/openapi.json`, they need no token.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use axum::Router;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::sleep;
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};
use tonic_reflection::server::Builder;

use super::{ENGINE, messages::DESCRIPTORS};
use crate::pipeline::{ReadyFor, Service};

/// The size limit of a health or reflection request, which holds only a name.
const REQUEST_BYTES: usize = 4 << 10;
const WATCH_PERIOD: Duration = Duration::from_millis(250);

struct Readiness(Arc<Service>);

fn answer(service: &Service, name: &str) -> HealthCheckResponse {
    let status = if !["", ENGINE].contains(&name) {
        ServingStatus::ServiceUnknown
    } else if service.readiness(ReadyFor::Everything).is_err() {
        ServingStatus::NotServing
    } else {
        ServingStatus::Serving
    };
    HealthCheckResponse { status: status.into() }
}

#[async_trait]
impl Health for Readiness {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match answer(&self.0, &request.get_ref().service) {
            answer if answer.status() == ServingStatus::ServiceUnknown => {
                Err(Status::not_found(format!("ask about {ENGINE}, or give no name")))
            }
            answer => Ok(answer.into()),
        }
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    /// Streams the changes in health. The stream ends once it has reported a drain, since an open call
    /// would delay the stop.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let start = (self.0.clone(), request.into_inner().service, None);
        let changes = stream::unfold(start, |(service, name, last)| async move {
            loop {
                let (is_draining, now) = (service.is_draining(), answer(&service, &name));
                if last != Some(now) {
                    return Some((Ok(now), (service, name, Some(now))));
                }
                if is_draining {
                    return None;
                }
                sleep(WATCH_PERIOD).await;
            }
        });
        Ok(changes.boxed().into())
    }
}

pub fn router<S: Clone + Send + Sync + 'static>(service: Arc<Service>) -> Router<S> {
    const SOUND: &str = "the descriptors were made by the build";
    let reflection = || {
        Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Router::new()
        .route_service(
            "/grpc.health.v1.Health/{method}",
            HealthServer::new(Readiness(service)).max_decoding_message_size(REQUEST_BYTES),
        )
        .route_service(
            "/grpc.reflection.v1.ServerReflection/{method}",
            reflection().build_v1().expect(SOUND).max_decoding_message_size(REQUEST_BYTES),
        )
        // Many clients know only this earlier name.
        .route_service(
            "/grpc.reflection.v1alpha.ServerReflection/{method}",
            reflection().build_v1alpha().expect(SOUND).max_decoding_message_size(REQUEST_BYTES),
        )
}
