//! Why a call is refused, in any protocol.

use crate::{
    failure::{Failure, Retired},
    filecoin::Invalid,
    health::{Dependency, Fault},
    pipeline::{Reason, ServiceError},
};

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    Service(#[from] ServiceError),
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

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        Self::Service(failure.into())
    }
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> Self {
        Self::Service(fault.into())
    }
}

impl ApiError {
    pub fn malformed(detail: impl Into<String>) -> Self {
        Failure::from(Invalid::Malformed(detail.into())).into()
    }
}

fn code_of(failure: &Failure) -> &'static str {
    match failure {
        Failure::Invalid(Invalid::Malformed(_)) => "malformed_request",
        Failure::Invalid(Invalid::Inconsistent(_)) => "invalid_input",
        Failure::Invalid(Invalid::BadSectors { .. }) => "bad_sectors",
        Failure::TooLarge { .. } => "job_too_large",
        Failure::Deadly(_) => "prover_failed",
        Failure::RequestLost(_) | Failure::Retired(Retired::Database(_)) => "storage_unavailable",
        Failure::KeysChanged => "keys_changed",
        Failure::Retired(Retired::Key(_)) => "key_unavailable",
        Failure::Retired(Retired::Rejected) => "proof_rejected",
    }
}

impl Reason for ApiError {
    fn code(&self) -> &'static str {
        match self {
            Self::Service(error) => match error {
                ServiceError::Failure(failure) => code_of(failure),
                ServiceError::Fault(fault) => match fault.dependency {
                    Dependency::DataDisk | Dependency::Database => "storage_unavailable",
                    Dependency::KeyDisk | Dependency::Key => "key_unavailable",
                    Dependency::Prover | Dependency::Host => "not_ready",
                },
                ServiceError::KeyReused => "idempotency_key_reused",
                ServiceError::Draining => "draining",
                ServiceError::QueueFull { .. } => "queue_full",
                ServiceError::Forbidden(_) => "forbidden",
            },
            Self::Unauthorized(_) => "unauthorized",
            Self::NoSuchJob => "job_not_found",
            Self::UploadStalled(_) => "upload_stalled",
            Self::BodyTooLarge(_) => "body_too_large",
            Self::UnsupportedEncoding => "unsupported_encoding",
        }
    }
}
