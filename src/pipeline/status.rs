//! The service's state, as it reports it.

use std::{fs, process, sync::atomic::Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ProverState, ProverStatus, Service};

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Status {
    /// Jobs that wait for admission.
    pub queued: usize,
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

impl Service {
    fn provers(&self) -> Vec<ProverStatus> {
        self.posts.iter().map(|post| post.health.lock().status.clone()).collect()
    }

    pub fn status(&self) -> Status {
        let provers = self.provers();
        let total = |field: &str, witnesses: u64| {
            let workers = provers.iter().filter_map(|prover| process_bytes(prover.pid?, field));
            Some(process_bytes(process::id(), field)? + workers.sum::<u64>() + witnesses)
        };
        Status {
            queued: self.queued.load(Relaxed),
            job_budget_bytes: self.gate.budget(),
            job_used_bytes: self.gate.used(),
            host_bytes: total("VmRSS:", self.batches.used()),
            peak_host_bytes: total("VmHWM:", self.batches.peak()),
            provers,
        }
    }

    /// Why a job would be slow to start, if it would.
    pub fn unreadiness(&self) -> Option<String> {
        let provers = self.provers();
        let (prover, what) =
            match provers.iter().find(|prover| prover.state == ProverState::Preloading) {
                Some(prover) => (prover, "is preloading keys"),
                None if provers.iter().any(|prover| prover.state != ProverState::SetAside) => {
                    return None;
                }
                None => (&provers[0], "is set aside, and no other prover is in service"),
            };
        let fault = prover.last_fault.as_ref().map(|fault| format!(": {fault}"));
        Some(format!("{} {what}{}", prover.name, fault.unwrap_or_default()))
    }
}
