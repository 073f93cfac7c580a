//! What is known of a job.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::Failure;
use crate::filecoin::{Kind, Priority};

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Progress {
    pub partitions_done: usize,
    pub partitions: usize,
}

/// Milliseconds in each stage so far. The stages of different jobs overlap.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Timings {
    /// Waiting for admission.
    pub queued_ms: u64,
    /// Reading the stored request again, after a wait.
    pub parse_ms: u64,
    /// Making witnesses, which also checks the vanilla proof.
    pub witness_ms: u64,
    /// Loading a key that was not resident.
    pub key_ms: u64,
    /// On a prover, summed over the partitions.
    pub prove_ms: u64,
    /// Aggregating and verifying.
    pub verify_ms: u64,
    /// From acceptance to the end; zero until then.
    pub total_ms: u64,
}

pub(super) fn ms(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

#[derive(Clone, Debug)]
pub enum State {
    Queued,
    Running,
    /// With a proof that upstream's verifier has accepted.
    Succeeded(Vec<u8>),
    Failed(Failure),
}

#[derive(Clone, Debug)]
pub struct Job {
    pub id: Uuid,
    pub kind: Kind,
    pub priority: Priority,
    pub state: State,
    pub progress: Progress,
    pub timings: Timings,
    pub trace_id: String,
}

impl Job {
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Succeeded(_) | State::Failed(_))
    }
}
