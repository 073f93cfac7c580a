//! Why a call is refused, in any protocol.

use crate::{failure::Failure, filecoin::Invalid, pipeline::Reason};

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    Failure(#[from] Failure),
    #[error("{0}")]
    Unauthorized(&'static str),
    #[error("no job has this id")]
    NoSuchJob,
    #[error("{0}")]
    UploadStalled(String),
    #[error("the body is larger than {0}")]
    BodyTooLarge(bytesize::ByteSize),
    #[error("Content-Encoding must be gzip or zstd, or be left out")]
    UnsupportedEncoding,
}

impl ApiError {
    pub fn malformed(detail: impl Into<String>) -> Self {
        Failure::from(Invalid::Malformed(detail.into())).into()
    }
}

impl Reason for ApiError {
    fn code(&self) -> &'static str {
        match self {
            Self::Failure(failure) => match failure {
                Failure::Invalid(Invalid::Malformed(_)) => "malformed_request",
                Failure::Invalid(Invalid::Inconsistent(_)) => "invalid_input",
                Failure::Invalid(Invalid::BadSectors { .. }) => "bad_sectors",
                Failure::TooLarge { .. } => "job_too_large",
                Failure::Key(_) => "key_unavailable",
                Failure::KeyReused => "idempotency_key_reused",
                Failure::Draining => "draining",
                Failure::QueueFull { .. } => "queue_full",
                Failure::Storage(_) | Failure::Database(_) => "storage_unavailable",
                Failure::Prover(_) => "prover_failed",
                Failure::Rejected => "proof_rejected",
                Failure::Forbidden(_) => "forbidden",
            },
            Self::Unauthorized(_) => "unauthorized",
            Self::NoSuchJob => "job_not_found",
            Self::UploadStalled(_) => "upload_stalled",
            Self::BodyTooLarge(_) => "body_too_large",
            Self::UnsupportedEncoding => "unsupported_encoding",
        }
    }
}
