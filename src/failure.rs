//! Why a request is refused, or a job fails.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::filecoin::Invalid;

/// Failed jobs are stored with these names.
#[derive(Clone, Debug, thiserror::Error, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{what} needs {} ({needed} bytes) of {memory}, and {} ({available} bytes) is available", ByteSize(*needed), ByteSize(*available))]
    TooLarge { what: String, memory: String, needed: u64, available: u64 },
    #[error("{waiting} jobs are waiting, which is the limit for this kind")]
    QueueFull { waiting: usize, retry_after_seconds: u64 },
    #[error("the service is stopping, and takes only PoSts")]
    Draining,
    #[error("this Idempotency-Key came before with another body")]
    KeyReused,
    /// A key is missing, damaged, or not the network's.
    #[error("{0}")]
    Key(String),
    #[error("the data folder cannot be used: {0}")]
    Storage(String),
    #[error("the database cannot be used: {0}")]
    Database(String),
    #[error("proving failed: {0}")]
    Prover(String),
    #[error("upstream's verifier rejected the proof: check the key, and the GPU's memory")]
    Rejected,
    /// The caller's token does not allow it.
    #[error("{0}")]
    Forbidden(String),
}

impl Failure {
    pub fn key(error: anyhow::Error) -> Self {
        Self::Key(format!("{error:#}"))
    }

    pub fn prover(error: impl Into<anyhow::Error>) -> Self {
        Self::Prover(format!("{:#}", error.into()))
    }

    pub fn storage(error: impl Into<anyhow::Error>) -> Self {
        Self::Storage(format!("{:#}", error.into()))
    }
}
