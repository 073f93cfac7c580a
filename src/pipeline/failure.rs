//! Why a request is refused, or a job fails.

use bytesize::ByteSize;

use crate::filecoin::Invalid;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{what} needs {} ({needed} bytes) of {memory}, and {} ({available} bytes) is available", ByteSize(*needed), ByteSize(*available))]
    TooLarge { what: String, memory: String, needed: u64, available: u64 },
    #[error("{0} jobs are waiting, which is the limit for this kind")]
    QueueFull(usize),
    /// A key is missing, damaged, or not the network's.
    #[error("{0}")]
    Key(String),
    #[error("the request cannot be stored: {0}")]
    Storage(String),
    #[error("proving failed: {0}")]
    Prover(String),
    #[error("upstream's verifier rejected the proof: check the key, and the GPU's memory")]
    Rejected,
}

impl Failure {
    pub(super) fn key(error: anyhow::Error) -> Self {
        Self::Key(format!("{error:#}"))
    }

    pub(super) fn prover(error: impl Into<anyhow::Error>) -> Self {
        Self::Prover(format!("{:#}", error.into()))
    }

    pub fn storage(error: std::io::Error) -> Self {
        Self::Storage(error.to_string())
    }
}
