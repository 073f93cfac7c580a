//! How the worker serves one miner.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::Scheduler;
use crate::{filecoin::Kind, hosts::readers::default_read_timeout};

/// What the log and the metrics call the miner of `MINER_API_INFO`.
pub const UNNAMED_MINER: &str = "default";

pub struct Settings {
    /// The NAME of the miner's `[miners.NAME]`, or `None` for the miner of `MINER_API_INFO`.
    pub section: Option<String>,
    /// The `HOST:PORT` that the miner is told to call.
    pub address: String,
    /// The name under which the miner lists this worker.
    pub worker_name: String,
    /// The schedulers that the worker joins.
    pub schedulers: Vec<Scheduler>,
    /// How many sealing calls the miner may have open at once.
    pub max_tasks: u16,
    pub lost_call_timeout: Duration,
    /// How many partitions are read or proved at once.
    pub max_partitions: usize,
    /// How many sectors of one partition are read at once.
    pub parallel_reads: usize,
    pub retry_timeout: Option<Duration>,
    pub read_timeout: Option<Duration>,
}

impl Settings {
    /// What the log and the metrics call the miner.
    pub fn miner_name(&self) -> &str {
        self.section.as_deref().unwrap_or(UNNAMED_MINER)
    }

    pub(super) fn call_folder(&self, data_dir: &Path) -> PathBuf {
        let ending = self.section.as_ref().map(|name| format!("-{name}"));
        data_dir.join(format!("lotus-calls{}", ending.unwrap_or_default()))
    }

    /// How long a PoSt waits out trouble of the index or the service.
    pub(super) fn retry_timeout(&self, kind: Kind) -> Duration {
        self.retry_timeout.unwrap_or(match kind {
            // A WinningPoSt's epoch lasts 30 s.
            Kind::WinningPost => Duration::from_secs(20),
            // This outlasts a restart, and leaves the miner most of the deadline to prove for itself.
            _ => Duration::from_mins(2),
        })
    }

    /// How long a PoSt waits for one copy of a sector.
    pub(super) fn read_timeout(&self, kind: Kind) -> Duration {
        self.read_timeout.unwrap_or_else(|| default_read_timeout(self.retry_timeout(kind)))
    }
}
