//! What is known of a prover, and when its faults are too many.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::filecoin::KeyId;

/// A job that kills its worker is one strike, so it cannot take a sound GPU out of service.
const STRIKES: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProverState {
    /// It has not yet loaded every key in `--preload`.
    #[default]
    Preloading,
    Ready,
    Restarting,
    /// It has failed too often, and is tried again after a pause.
    SetAside,
}

/// A prover, as of its last task.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct ProverStatus {
    pub name: String,
    pub state: ProverState,
    /// Of its worker process, while it has one.
    pub pid: Option<u32>,
    pub restarts: u64,
    pub last_fault: Option<String>,
    /// The circuits whose keys it holds.
    pub resident_keys: Vec<String>,
    /// What it may use of its device's memory.
    pub capacity_bytes: u64,
    /// What it has set aside for keys and work.
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    /// What the driver reports in use on its GPU, by any process.
    pub device_used_bytes: Option<u64>,
    /// Copied from the host to its device, since the start.
    pub uploaded_bytes: u64,
    /// Spent proving, since the start.
    pub busy_ms: u64,
}

#[derive(Default)]
pub struct Health {
    pub status: ProverStatus,
    /// Those that it holds, with the bytes that each takes on its device.
    pub keys: Vec<(KeyId, u64)>,
    pub loading: bool,
    /// The job of the task that it is on.
    pub task: Option<(Uuid, KeyId)>,
    /// The jobs that it has failed since it last had a part in a verified proof, and its failures
    /// outside any job.
    strikes: Vec<Option<Uuid>>,
    /// Whether it has failed since it was last set aside.
    fresh: bool,
}

impl Health {
    pub fn blame(&mut self, job: Option<Uuid>, fault: String) {
        if job.is_none() || !self.strikes.contains(&job) {
            self.strikes.push(job);
        }
        (self.status.last_fault, self.fresh) = (Some(fault), true);
    }

    pub fn lose_worker(&mut self) {
        let status = &mut self.status;
        (status.pid, status.resident_keys, status.reserved_bytes) = (None, Vec::new(), 0);
        status.restarts += 1;
        self.keys.clear();
    }

    pub fn credit(&mut self) {
        self.strikes.clear();
    }

    /// How long it must be set aside now, if at all. Each further strike doubles it.
    pub fn take_pause(&mut self) -> Option<Duration> {
        let beyond = self.strikes.len().checked_sub(STRIKES).filter(|_| self.fresh)?;
        self.fresh = false;
        Some((FIRST_PAUSE * (1 << beyond.min(16))).min(LONGEST_PAUSE))
    }
}
