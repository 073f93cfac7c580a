//! Why a job fails. Trouble of the machine is a [`Fault`], which a job waits out.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::{filecoin::Invalid, health::Fault};

/// A job's own reason for ending without a proof, which no wait can mend. Failed jobs are stored with
/// these names.
#[derive(Clone, Debug, thiserror::Error, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{what} needs {} ({needed} bytes) of {memory}, and {} ({available} bytes) is available", ByteSize(*needed), ByteSize(*available))]
    TooLarge { what: String, memory: String, needed: u64, available: u64 },
    /// The job kills provers that are sound, or the service itself.
    #[error("proving failed: {0}")]
    #[serde(rename = "prover")]
    Deadly(String),
    /// A store that works has lost the job's request, so only the client can bring it again.
    #[error("the data folder cannot be used: {0}")]
    #[serde(rename = "storage")]
    RequestLost(String),
    /// How a service shows a job that succeeded under keys other than its own. It is never stored.
    #[error("its proof was made with other keys than this service has: post the request again")]
    KeysChanged,
    #[error(transparent)]
    #[serde(untagged)]
    Retired(Retired),
}

/// Failures that only the stores of earlier releases hold.
#[derive(Clone, Debug, thiserror::Error, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Retired {
    #[error("{0}")]
    Key(String),
    #[error("the database cannot be used: {0}")]
    Database(String),
    #[error("upstream's verifier rejected the proof: check the key, and the GPU's memory")]
    Rejected,
}

/// Why a step of a job has no result. A failure ends the job, and a fault queues it again.
#[derive(Clone, Debug, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Failure(#[from] Failure),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl From<Invalid> for JobError {
    fn from(invalid: Invalid) -> Self {
        Self::Failure(invalid.into())
    }
}
