//! The service's state, as it reports it.

use std::{collections::BTreeMap, fs, process};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Denial, Refusal};
use crate::{filecoin::Kind, health::Fault, provers::ProverStatus};

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Status {
    /// The program's version.
    #[schema(example = "0.2.0")]
    pub version: String,
    /// This replica's name in its fleet. Null for a single service.
    pub replica: Option<String>,
    /// Whether the service accepts development keys, whose proofs the network rejects.
    pub dev_params: bool,
    /// What the service proves on: `cuda` or `cpu`.
    #[schema(example = "cuda")]
    pub backend: String,
    /// The jobs that have succeeded in this process in the last hour.
    pub proofs_last_hour: usize,
    /// Jobs that wait for admission. In a fleet, those that wait for any replica.
    pub queued: usize,
    /// Jobs that run in this process.
    pub running: usize,
    /// Whether this process starts only PoSts, until sealing is resumed.
    pub sealing_paused: bool,
    /// The host memory that jobs share.
    pub job_budget_bytes: u64,
    /// How much of `job_budget_bytes` is in use.
    pub job_used_bytes: u64,
    /// The resident memory of the service and its workers, plus the witnesses that they share.
    pub host_bytes: Option<u64>,
    /// The sum of the peaks of each part of `host_bytes`.
    pub peak_host_bytes: Option<u64>,
    pub provers: Vec<ProverStatus>,
    /// Each kind and sector size that has or has had a key here. No other can be proved.
    pub keys: Vec<KeyStatus>,
    /// The `queued` jobs, counted by kind.
    pub queued_by_kind: BTreeMap<String, usize>,
    /// How many waiting jobs no prover can take, here or in the fleet, for each key, such as `porep:32GiB`.
    pub stranded: BTreeMap<String, usize>,
    /// What is wrong with the data disk, the keys' disk and the database.
    pub faults: Vec<Fault>,
    /// How many PoSts have their current state only in this process's memory.
    pub volatile_posts: usize,
    /// The host memory that arriving bodies and the requests of PoSts take.
    pub body_bytes: u64,
    /// Submissions whose bodies are arriving, or wait to be checked.
    pub uploads: usize,
    /// The last submissions that this process refused, newest first.
    pub refusals: Vec<Refusal>,
    /// The calls that this process denied, most recent first.
    pub denials: Vec<Denial>,
}

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct KeyStatus {
    pub kind: Kind,
    #[schema(example = "32GiB")]
    pub sector_size: String,
    /// Why jobs of this kind and sector size cannot be proved here. Null if they can.
    pub fault: Option<String>,
    /// Whether jobs of this kind and sector size are proved with a derived key.
    pub derived: bool,
    /// What a derived key would save, and the command that makes one. Null if there is none to make.
    pub advice: Option<String>,
}

/// A replica of a fleet, as it last reported itself.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Replica {
    #[schema(example = "proofd-0")]
    pub name: String,
    #[schema(example = "0.2.0")]
    pub version: String,
    /// Whether this is the replica that answered the request.
    pub is_this: bool,
    pub provers: Vec<ProverStatus>,
}

/// Reads a size from `/proc/PID/status`, such as `VmRSS:`, in bytes. The `procfs` crate gives no size
/// unless the file has every field of Linux's own, which a sandbox's kernel may omit.
fn process_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}

/// A size from `/proc/PID/status`, summed over the service and its provers' workers.
pub(super) fn all_processes_bytes(provers: &[ProverStatus], field: &str) -> Option<u64> {
    let workers = provers.iter().filter_map(|prover| process_bytes(prover.pid?, field));
    Some(process_bytes(process::id(), field)? + workers.sum::<u64>())
}
