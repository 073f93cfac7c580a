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

use crate::{failure::Failure, http::Problem};

/// Of a message that holds no vanilla proof.
const SMALL_BYTES: usize = 16 << 10;

pub struct Message<T>(pub T);

pub type Reply<T> = Result<Message<T>, Refusal>;

pub struct Refusal(pub Status);

impl<S: Sync, T: prost::Message + Default + 'static> FromRequest<S> for Message<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Reply<T> {
        let decoder = ProstCodec::<(), T>::default().decoder();
        let mut messages =
            Streaming::new_request(decoder, request.into_body(), None, Some(SMALL_BYTES));
        let message = messages.message().await.map_err(Refusal)?;
        Ok(Self(message.ok_or_else(|| Problem::malformed("the call has no message".into()))?))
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

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.0.into_http::<Body>()
    }
}

/// As a failed job gives it, too.
pub fn describe(problem: &Problem) -> String {
    format!("{}: {}", problem.code, problem.detail)
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        let code = match (problem.status, problem.code.as_str()) {
            (_, "key_unavailable" | "job_too_large") => Code::FailedPrecondition,
            (400 | 422, _) => Code::InvalidArgument,
            (401, _) => Code::Unauthenticated,
            (404, _) => Code::NotFound,
            (408, _) => Code::DeadlineExceeded,
            (413 | 429, _) => Code::ResourceExhausted,
            (503, _) => Code::Unavailable,
            _ => Code::Internal,
        };
        // It travels in a header, and clients refuse more than 8 KiB of those.
        let mut text = describe(&problem);
        text.truncate(text.floor_char_boundary(2000));
        Self(Status::new(code, text))
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Problem::from(failure).into()
    }
}
