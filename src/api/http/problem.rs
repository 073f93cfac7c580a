//! Errors as RFC 9457 problems: the one place where an error gets its HTTP status.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::error::ApiError,
    failure::{Failure, Retired},
    filecoin::Invalid,
    health::Fault,
    pipeline::{ReadyFor, Reason, Service, ServiceError},
};

/// The `Retry-After` of a 503. It is fixed, since the cause gives no hint of how long it will last.
const RETRY_AFTER_SECONDS: u64 = 10;

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
#[schema(example = json!({
    "title": "Unprocessable Entity", "status": 422, "code": "bad_sectors", "sectors": [7],
    "detail": "the vanilla proofs of sectors [7] are invalid (sector 7: a Merkle path does not lead to comm_r_last)",
}))]
pub struct Problem {
    /// The status's reason phrase.
    pub title: String,
    pub status: u16,
    /// A stable name for the error, for programs to match on.
    pub code: String,
    /// What is wrong, naming the field, sector or file.
    pub detail: String,
    /// With `bad_sectors`: every sector whose vanilla proof is invalid.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sectors: Vec<u64>,
    #[serde(skip)]
    retry_after_seconds: Option<u64>,
}

impl Problem {
    pub fn new(status: StatusCode, code: &str, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default().into();
        Self {
            title,
            status: status.as_u16(),
            code: code.into(),
            detail: detail.to_string(),
            sectors: Vec::new(),
            retry_after_seconds: (status == StatusCode::SERVICE_UNAVAILABLE)
                .then_some(RETRY_AFTER_SECONDS),
        }
    }

    /// Why the service is not ready, if it is not.
    pub fn of_unready(service: &Service, purpose: ReadyFor) -> Option<Self> {
        Some(match service.readiness(purpose).err()? {
            ServiceError::Fault(fault) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", fault)
            }
            other => other.into(),
        })
    }

    pub fn no_such_job() -> Self {
        ApiError::NoSuchJob.into()
    }

    pub fn malformed(detail: String) -> Self {
        ApiError::malformed(detail).into()
    }
}

fn status_of(error: &ApiError) -> StatusCode {
    match error {
        ApiError::Service(error) => match error {
            ServiceError::Failure(failure) => match failure {
                Failure::Invalid(Invalid::Malformed(_)) => StatusCode::BAD_REQUEST,
                Failure::Invalid(_)
                | Failure::TooLarge { .. }
                | Failure::Retired(Retired::Key(_)) => StatusCode::UNPROCESSABLE_ENTITY,
                Failure::KeysChanged => StatusCode::GONE,
                Failure::RequestLost(_) | Failure::Retired(Retired::Database(_)) => {
                    StatusCode::SERVICE_UNAVAILABLE
                }
                Failure::Deadly(_) | Failure::Retired(Retired::Rejected) => {
                    StatusCode::INTERNAL_SERVER_ERROR
                }
            },
            ServiceError::Forbidden(_) => StatusCode::FORBIDDEN,
            ServiceError::KeyReused => StatusCode::CONFLICT,
            ServiceError::QueueFull { .. } => StatusCode::TOO_MANY_REQUESTS,
            ServiceError::Draining | ServiceError::Fault(_) => StatusCode::SERVICE_UNAVAILABLE,
        },
        ApiError::Unauthorized(_) => StatusCode::UNAUTHORIZED,
        ApiError::NoSuchJob => StatusCode::NOT_FOUND,
        ApiError::UploadStalled(_) => StatusCode::REQUEST_TIMEOUT,
        ApiError::BodyTooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        ApiError::UnsupportedEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
    }
}

impl From<ApiError> for Problem {
    fn from(error: ApiError) -> Self {
        let mut problem = Self::new(status_of(&error), error.code(), &error);
        match error {
            ApiError::Service(ServiceError::Failure(Failure::Invalid(Invalid::BadSectors {
                sectors,
                ..
            }))) => problem.sectors = sectors,
            ApiError::Service(ServiceError::QueueFull { retry_after_seconds, .. }) => {
                problem.retry_after_seconds = Some(retry_after_seconds)
            }
            _ => {}
        }
        problem
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        ApiError::from(failure).into()
    }
}

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        ApiError::from(fault).into()
    }
}

impl From<ServiceError> for Problem {
    fn from(error: ServiceError) -> Self {
        ApiError::from(error).into()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let retry_after = self.retry_after_seconds.map(|seconds| [(header::RETRY_AFTER, seconds)]);
        (status, retry_after, [(header::CONTENT_TYPE, "application/problem+json")], Json(self))
            .into_response()
    }
}
