//! Picks the back ends, and shares the host's memory out.

use std::path::Path;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::ValueEnum;
use sysinfo::{Process, ProcessesToUpdate, System};
use tracing::warn;

use crate::worker::{Device, WithBackend};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Choice {
    /// The GPUs if there are any, else the CPU
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct Hardware {
    /// What to prove on
    #[arg(long, env = "PROOFD_BACKEND", value_enum, default_value_t = Choice::Auto)]
    backend: Choice,

    /// The GPU of each prover, by number; on the CPU, only how many there are counts [default: every GPU]
    #[arg(long, env = "PROOFD_DEVICES", value_delimiter = ',', value_name = "N,...")]
    devices: Vec<u32>,

    /// Use less host memory than the machine or its cgroup allows, such as 8GiB
    #[arg(long, env = "PROOFD_MEMORY_LIMIT", value_name = "SIZE")]
    memory_limit: Option<ByteSize>,

    /// The most GPU memory that each prover uses; what does not fit of a key is streamed [default: all that is free]
    #[arg(long, env = "PROOFD_GPU_MEMORY_LIMIT", value_name = "SIZE")]
    gpu_memory_limit: Option<ByteSize>,
}

pub struct Shares {
    /// One for each prover.
    pub devices: Vec<Device>,
    /// The host memory that jobs share.
    pub job_bytes: u64,
}

/// What this user may still write on a folder's disk.
pub fn free_bytes(dir: &Path) -> Result<u64> {
    let disk =
        rustix::fs::statvfs(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

impl Hardware {
    /// The lowest of the machine's memory, its cgroup's limit and the setting, and which it is.
    pub fn memory(&self) -> Result<(u64, &'static str)> {
        let mut system = System::new()?;
        system.refresh_memory();
        let pid = sysinfo::get_current_pid().map_err(anyhow::Error::msg)?;
        system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
        let cgroup = system.process(pid).and_then(Process::cgroup_limits);
        let limits = [
            Some((system.total_memory(), "all that the machine has")),
            cgroup.map(|cgroup| (cgroup.total_memory, "the cgroup's limit")),
            self.memory_limit.map(|limit| (limit.0, "set by --memory-limit")),
        ];
        Ok(limits.into_iter().flatten().min_by_key(|(bytes, _)| *bytes).expect("there is a first"))
    }

    pub fn share(&self) -> Result<Shares> {
        self.share_or(|why| warn!("proving on the CPU, since {why:#}"))
    }

    /// An eighth of the memory is left for the program itself and for recording matrices. Jobs get
    /// the rest, except that on the CPU the provers' keys and vectors take five eighths.
    /// `fall_back` learns why the CPU stands in for GPUs, if it does.
    pub fn share_or(&self, fall_back: impl FnOnce(anyhow::Error)) -> Result<Shares> {
        let eighth = self.memory()?.0 / 8;
        if self.backend != Choice::Cpu {
            match self.gpus() {
                Ok(gpus) => return Ok(Shares { devices: gpus?, job_bytes: 7 * eighth }),
                Err(why) if self.backend == Choice::Cuda => {
                    return Err(why).context("no GPU can be used");
                }
                Err(why) => fall_back(why),
            }
        }
        let provers = self.devices.len().max(1);
        let cpu = Device::Cpu { capacity: 5 * eighth / provers as u64 };
        Ok(Shares { devices: vec![cpu; provers], job_bytes: 2 * eighth })
    }

    /// Opens the first device in this process.
    pub fn open(&self, user: impl WithBackend) -> Result<()> {
        self.share()?.devices[0].open(false, user)
    }

    /// The outer error is that there is no GPU; the inner, that one which is asked for is not there.
    #[cfg(feature = "cuda")]
    fn gpus(&self) -> Result<Result<Vec<Device>>> {
        let count = crate::backend::cuda::Card::count()?;
        let numbers =
            if self.devices.is_empty() { (0..count).collect() } else { self.devices.clone() };
        let gpu = |&number: &u32| {
            anyhow::ensure!(number < count, "there is no GPU {number}: the driver sees {count}");
            let sharers = numbers.iter().filter(|&&other| other == number).count() as u64;
            Ok(Device::Gpu { number, limit: self.gpu_memory_limit.map(|limit| limit.0), sharers })
        };
        Ok(numbers.iter().map(gpu).collect())
    }

    #[cfg(not(feature = "cuda"))]
    fn gpus(&self) -> Result<Result<Vec<Device>>> {
        anyhow::bail!("this program was built without `--features cuda`")
    }

    /// The flags that give another process these settings.
    pub fn flags(&self) -> Vec<String> {
        let backend = self.backend.to_possible_value().expect("no choice is hidden");
        let mut flags = vec![format!("--backend={}", backend.get_name())];
        flags.extend(self.devices.iter().map(|device| format!("--devices={device}")));
        flags.extend(self.memory_limit.map(|limit| format!("--memory-limit={}", limit.0)));
        flags.extend(self.gpu_memory_limit.map(|limit| format!("--gpu-memory-limit={}", limit.0)));
        flags
    }
}
