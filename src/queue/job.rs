//! What is known of a job.

use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    failure::Failure,
    filecoin::{Circuit, Kind, Priority, ProofType, Subject},
    health::Fault,
};

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Progress {
    pub partitions_done: usize,
    pub partitions: usize,
}

/// The milliseconds that a job has spent in each stage so far. The stages of different jobs overlap.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Timings {
    /// From acceptance to admission.
    pub queued_ms: u64,
    /// Reading the stored request again, after a wait.
    pub parse_ms: u64,
    /// Making witnesses, which also checks the vanilla proof.
    pub witness_ms: u64,
    /// Loading a key that was not resident.
    pub key_ms: u64,
    /// Proving on a prover, summed over the partitions.
    pub prove_ms: u64,
    /// Aggregating and verifying.
    pub verify_ms: u64,
    /// From acceptance to the end; zero until then.
    pub total_ms: u64,
}

impl Timings {
    pub fn by_stage(self) -> [(&'static str, u64); 7] {
        let Self { queued_ms, parse_ms, witness_ms, key_ms, prove_ms, verify_ms, total_ms } = self;
        [
            ("queued", queued_ms),
            ("parse", parse_ms),
            ("witness", witness_ms),
            ("key", key_ms),
            ("prove", prove_ms),
            ("verify", verify_ms),
            ("total", total_ms),
        ]
    }
}

/// A variant's name in JSON.
pub fn name(variant: impl Serialize) -> String {
    let name = serde_json::to_value(variant).and_then(serde_json::from_value);
    name.expect("the variant has no fields")
}

pub fn ms(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum JobStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Queued,
    Running,
    /// Holds the proof, which upstream's verifier has accepted.
    Succeeded(#[serde(with = "hex")] Vec<u8>),
    Failed(Failure),
    Cancelled,
}

/// A job's record. The database holds it as JSON, so a new field needs a default.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Job {
    pub id: Uuid,
    pub kind: Kind,
    /// Zero for a SnapDeals that names no miner.
    pub miner_id: u64,
    #[serde(default)]
    pub subject: Subject,
    /// The name of the token that submitted the job.
    #[serde(default)]
    pub caller: Option<String>,
    pub priority: Priority,
    pub deadline: Option<Timestamp>,
    pub accepted_at: Timestamp,
    pub state: JobState,
    pub progress: Progress,
    pub timings: Timings,
    pub trace_id: String,
    pub span_id: String,
    /// Whether the job's trace was not sampled. Whichever process runs the job must then skip it too.
    #[serde(default)]
    pub unsampled: bool,
    /// The size of the request. Admission goes by this and by `witness_bytes`, the size of a partition's
    /// witness.
    pub body_bytes: u64,
    pub witness_bytes: u64,
    /// The size of a witness's file, which is less than `witness_bytes`. Earlier releases stored none.
    #[serde(default)]
    pub stored_witness_bytes: Option<u64>,
    /// The request's CRC-32. Earlier releases stored none.
    #[serde(default)]
    pub body_checksum: Option<u32>,
    /// The [`key_name`] of the key that the job is to be proved with. Earlier releases stored none in SQLite.
    #[serde(default)]
    pub key: Option<String>,
    /// The digest of the verifying key that accepted the proof. Earlier releases stored none.
    #[serde(default)]
    pub verifying_key: Option<String>,
    /// The fault that last sent the job back to the queue, or that keeps its end from being stored.
    #[serde(default)]
    pub setback: Option<Fault>,
    /// In a fleet, the name of the replica that runs the job or has ended it. Earlier releases stored none.
    #[serde(default)]
    pub replica: Option<String>,
    /// Whether the job's current state is only in this process's memory.
    #[serde(skip)]
    pub is_volatile: bool,
}

const DEV_SUFFIX: &str = ":dev";

/// A key's name in the queue, such as `porep:32GiB`, with a suffix for development keys. A service with
/// those must never take a job meant for the network's keys: its own verifier would accept the proof.
pub fn key_name(Circuit { kind, size }: Circuit, is_dev: bool) -> String {
    format!("{}:{size}{}", name(kind), if is_dev { DEV_SUFFIX } else { "" })
}

impl Job {
    /// A new job with no request, for simulations.
    pub fn blank(kind: Kind, priority: Priority, partitions: usize) -> Self {
        Self {
            id: Uuid::new_v4(),
            kind,
            miner_id: 0,
            subject: Subject::default(),
            caller: None,
            priority,
            deadline: None,
            accepted_at: Timestamp::now(),
            state: JobState::Queued,
            progress: Progress { partitions_done: 0, partitions },
            timings: Timings::default(),
            trace_id: "0".repeat(32),
            span_id: "0".repeat(16),
            unsampled: false,
            body_bytes: 0,
            witness_bytes: 0,
            stored_witness_bytes: None,
            body_checksum: None,
            key: None,
            verifying_key: None,
            setback: None,
            replica: None,
            is_volatile: false,
        }
    }

    /// The job's circuit. `None` for a job that the first release stored.
    pub fn circuit(&self) -> Option<Circuit> {
        Some(ProofType::find(self.kind, self.subject.registered_proof.as_ref()?).ok()?.circuit)
    }

    /// Whether a service with `--dev-params` accepted the job, if that is known.
    pub fn is_dev(&self) -> Option<bool> {
        Some(self.key.as_ref()?.ends_with(DEV_SUFFIX))
    }

    /// The job, reset to wait in the queue again.
    pub fn requeued(mut self) -> Self {
        (self.state, self.progress.partitions_done, self.replica) = (JobState::Queued, 0, None);
        self
    }

    pub fn status(&self) -> JobStatus {
        match self.state {
            JobState::Queued => JobStatus::Queued,
            JobState::Running => JobStatus::Running,
            JobState::Succeeded(_) => JobStatus::Succeeded,
            JobState::Failed(_) => JobStatus::Failed,
            JobState::Cancelled => JobStatus::Cancelled,
        }
    }

    pub fn miner(&self) -> Option<u64> {
        Some(self.miner_id).filter(|&id| id != 0 || self.kind != Kind::Snap)
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.state, JobState::Queued | JobState::Running)
    }

    pub fn age_ms(&self) -> u64 {
        Timestamp::now().duration_since(self.accepted_at).try_into().map_or(0, ms)
    }
}
