//! The service's state, as it reports it.

use std::{fs, process};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::admission::Admission;
use crate::{provers::ProverStatus, queue::Queue};

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Status {
    /// Jobs that wait for admission. In a fleet, those that wait for any replica.
    pub queued: usize,
    /// Jobs that run in this process.
    #[serde(default)]
    pub running: usize,
    /// The host memory that jobs share.
    pub job_budget_bytes: u64,
    /// How much of it is taken.
    pub job_used_bytes: u64,
    /// What the service and its workers have resident, and the witnesses that they share.
    pub host_bytes: Option<u64>,
    /// The sum of the peaks of those.
    pub peak_host_bytes: Option<u64>,
    pub provers: Vec<ProverStatus>,
}

/// A figure of `/proc/PID/status`.
fn process_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}

impl Status {
    pub(super) fn of(queue: &Queue, admission: &Admission, provers: Vec<ProverStatus>) -> Self {
        let total = |field: &str, witnesses: u64| {
            let workers = provers.iter().filter_map(|prover| process_bytes(prover.pid?, field));
            Some(process_bytes(process::id(), field)? + workers.sum::<u64>() + witnesses)
        };
        Self {
            queued: queue.store.census().iter().map(|count| count.queued).sum(),
            running: queue.running_here(),
            job_budget_bytes: admission.memory.budget(),
            job_used_bytes: admission.memory.used(),
            host_bytes: total("VmRSS:", admission.batches.used()),
            peak_host_bytes: total("VmHWM:", admission.batches.peak()),
            provers,
        }
    }
}
