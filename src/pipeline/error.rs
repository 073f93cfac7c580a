//! Why the service does not do what a call asks.

use crate::{
    failure::{Failure, JobError},
    filecoin::Invalid,
    health::Fault,
};

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    /// The request itself is the cause.
    #[error(transparent)]
    Failure(#[from] Failure),
    /// The machine is the cause, so the same call may succeed later.
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error("{waiting} jobs are waiting, which is the limit for this kind")]
    QueueFull { waiting: usize, retry_after_seconds: u64 },
    #[error("the service is stopping, and takes only PoSts")]
    Draining,
    #[error("this Idempotency-Key came before with another body")]
    KeyReused,
    /// The caller is not allowed to make this call.
    #[error("{0}")]
    Forbidden(String),
}

impl From<Invalid> for ServiceError {
    fn from(invalid: Invalid) -> Self {
        Self::Failure(invalid.into())
    }
}

impl From<JobError> for ServiceError {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Failure(failure) => failure.into(),
            JobError::Fault(fault) => fault.into(),
        }
    }
}

impl ServiceError {
    /// Whether the same call may succeed later.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Fault(_) | Self::Draining | Self::QueueFull { .. })
    }
}
