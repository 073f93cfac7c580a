//! Errors as RFC 9457 problems: the one place where a failure gets its status and code.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{failure::Failure, filecoin::Invalid};

/// For a 503, whose cause gives no hint of how long it lasts.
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
    /// Stable, for programs to match on.
    pub code: String,
    /// Names the field, sector or file.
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

    pub fn no_such_job() -> Self {
        Self::new(StatusCode::NOT_FOUND, "job_not_found", "no job has this id")
    }

    pub fn malformed(detail: String) -> Self {
        Failure::from(Invalid::Malformed(detail)).into()
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        let (status, code) = match failure {
            Failure::Invalid(Invalid::Malformed(_)) => {
                (StatusCode::BAD_REQUEST, "malformed_request")
            }
            Failure::Invalid(Invalid::Inconsistent(_)) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "invalid_input")
            }
            Failure::Invalid(Invalid::BadSectors { .. }) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "bad_sectors")
            }
            Failure::TooLarge { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "job_too_large"),
            Failure::Key(_) => (StatusCode::UNPROCESSABLE_ENTITY, "key_unavailable"),
            Failure::KeyReused => (StatusCode::CONFLICT, "idempotency_key_reused"),
            Failure::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
            Failure::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Failure::Storage(_) | Failure::Database(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "storage_unavailable")
            }
            Failure::Prover(_) => (StatusCode::INTERNAL_SERVER_ERROR, "prover_failed"),
            Failure::Rejected => (StatusCode::INTERNAL_SERVER_ERROR, "proof_rejected"),
        };
        let mut problem = Self::new(status, code, &failure);
        match failure {
            Failure::Invalid(Invalid::BadSectors { sectors, .. }) => problem.sectors = sectors,
            Failure::QueueFull { retry_after_seconds, .. } => {
                problem.retry_after_seconds = Some(retry_after_seconds)
            }
            _ => {}
        }
        problem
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
