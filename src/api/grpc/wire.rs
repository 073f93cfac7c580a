//! Unary calls as axum's extractors and responses, in tonic's framing.

use axum::{
    body::Body,
    extract::{FromRequest, Request},
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use tonic::{
    Code, Status, Streaming,
    codec::{Codec, EncodeBody},
    metadata::GRPC_CONTENT_TYPE,
};
use tonic_prost::ProstCodec;

use crate::{
    api::error::ApiError,
    failure::Failure,
    health::{Dependency, Fault},
    pipeline::{Reason, ServiceError},
};

/// The size limit of a message that holds no vanilla proof.
const SMALL_BYTES: usize = 16 << 10;

pub struct Message<T>(pub T);

pub type Reply<T> = Result<Message<T>, GrpcError>;

pub struct GrpcError(pub Status);

impl<S: Sync, T: prost::Message + Default + 'static> FromRequest<S> for Message<T> {
    type Rejection = GrpcError;

    async fn from_request(request: Request, _: &S) -> Reply<T> {
        let decoder = ProstCodec::<(), T>::default().decoder();
        let mut messages =
            Streaming::new_request(decoder, request.into_body(), None, Some(SMALL_BYTES));
        let message = messages.message().await.map_err(GrpcError)?;
        Ok(Self(message.ok_or_else(|| ApiError::malformed("the call has no message"))?))
    }
}

impl<T: prost::Message + 'static> IntoResponse for Message<T> {
    fn into_response(self) -> Response {
        let (encoder, messages) = (ProstCodec::<T, ()>::default().encoder(), [Ok(self.0)]);
        let body =
            EncodeBody::new_server(encoder, stream::iter(messages), None, Default::default(), None);
        ([(header::CONTENT_TYPE, GRPC_CONTENT_TYPE)], Body::new(body)).into_response()
    }
}

impl IntoResponse for GrpcError {
    fn into_response(self) -> Response {
        self.0.into_http::<Body>()
    }
}

/// The text of a refusal, and of a failed job's `error_message`.
pub fn describe(error: &ApiError) -> String {
    format!("{}: {error}", error.code())
}

fn code_of(error: &ApiError) -> Code {
    match error {
        ApiError::Service(error) => match error {
            ServiceError::Failure(Failure::Invalid(_)) => Code::InvalidArgument,
            ServiceError::Failure(Failure::TooLarge { .. })
            | ServiceError::Fault(Fault { dependency: Dependency::Key, .. }) => {
                Code::FailedPrecondition
            }
            ServiceError::Forbidden(_) => Code::PermissionDenied,
            ServiceError::QueueFull { .. } => Code::ResourceExhausted,
            ServiceError::Draining | ServiceError::Fault(_) => Code::Unavailable,
            ServiceError::KeyReused | ServiceError::Failure(_) => Code::Internal,
        },
        ApiError::Unauthorized(_) => Code::Unauthenticated,
        ApiError::NoSuchJob => Code::NotFound,
        ApiError::UploadStalled(_) => Code::DeadlineExceeded,
        ApiError::BodyTooLarge(_) => Code::ResourceExhausted,
        ApiError::UnsupportedEncoding => Code::InvalidArgument,
    }
}

impl From<ApiError> for GrpcError {
    fn from(error: ApiError) -> Self {
        // The text travels in a header, and clients refuse more than 8 KiB of headers.
        let mut text = describe(&error);
        text.truncate(text.floor_char_boundary(2000));
        Self(Status::new(code_of(&error), text))
    }
}

impl From<Fault> for GrpcError {
    fn from(fault: Fault) -> Self {
        ApiError::from(fault).into()
    }
}
