//! The service's state, as it reports it.

use std::{fs, process, sync::atomic::Ordering::Relaxed, time::Duration};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Service;
use crate::{
    filecoin::Kind,
    provers::{ProverState, ProverStatus},
    store::{Count, JobStatus},
};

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

impl Service {
    fn statuses(&self) -> Vec<ProverStatus> {
        self.provers.activities().into_iter().map(|activity| activity.status).collect()
    }

    fn own_census(&self) -> Vec<Count> {
        let live = self.live.lock();
        let count = |&kind: &Kind| {
            let jobs = live.values().map(|live| live.job.borrow()).filter(|job| job.kind == kind);
            let (all, queued) = jobs.fold((0, 0), |(all, queued), job| {
                (all + 1, queued + usize::from(job.status() == JobStatus::Queued))
            });
            Count { kind, queued, running: all - queued }
        };
        Kind::value_variants().iter().map(count).collect()
    }

    /// The jobs that have not ended: in a fleet, all of its, as of a few seconds ago.
    pub fn census(&self) -> Vec<Count> {
        self.fleet.as_ref().map_or_else(|| self.own_census(), |replica| replica.census())
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn status(&self) -> Status {
        let provers = self.statuses();
        let total = |field: &str, witnesses: u64| {
            let workers = provers.iter().filter_map(|prover| process_bytes(prover.pid?, field));
            Some(process_bytes(process::id(), field)? + workers.sum::<u64>() + witnesses)
        };
        Status {
            queued: match &self.fleet {
                Some(replica) => replica.census().iter().map(|count| count.queued).sum(),
                None => self.queued.load(Relaxed),
            },
            running: self.own_census().iter().map(|count| count.running).sum(),
            job_budget_bytes: self.gate.budget(),
            job_used_bytes: self.gate.used(),
            host_bytes: total("VmRSS:", self.batches.used()),
            peak_host_bytes: total("VmHWM:", self.batches.peak()),
            provers,
        }
    }

    /// Why a job would be slow to start, if it would.
    pub fn unreadiness(&self) -> Option<String> {
        if let Some(outage) = self.fleet.as_ref().and_then(|replica| replica.outage()) {
            return Some(outage.to_string());
        }
        let provers = self.statuses();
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
