//! Picks the back ends, and shares the host's memory out.

mod limit;
mod presence;
mod selector;

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use clap::ValueEnum;
use sysinfo::{Process, ProcessesToUpdate, System};
use tracing::warn;

use self::{limit::Limit, selector::Selector};
#[cfg(feature = "cuda")]
use crate::backend::cuda::{Allotment, Gpu, may_mean_no_gpu};
use crate::{
    exit::Exit,
    worker::{Device, Kernels, OpenedFor, WithBackend},
};

/// The default headroom: the GPU memory that upstream's PreCommit2 takes.
#[cfg(feature = "cuda")]
const HEADROOM: u64 = 6 << 30;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum BackendChoice {
    /// The GPUs, or the CPU if the machine has no NVIDIA GPU
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct Hardware {
    /// What to prove on
    #[arg(long, env = "PROOFD_BACKEND", value_enum, default_value_t = BackendChoice::Auto)]
    backend: BackendChoice,

    /// The GPU of each prover, by nvidia-smi's number or UUID; on the CPU, only how many there are counts [default: every GPU]
    #[arg(long, env = "PROOFD_DEVICES", value_delimiter = ',', value_name = "GPU,...")]
    devices: Vec<Selector>,

    /// Use less host memory than the machine or its cgroup allows, such as 8GiB
    #[arg(long, env = "PROOFD_MEMORY_LIMIT", value_name = "SIZE")]
    memory_limit: Option<ByteSize>,

    /// The most GPU memory that a prover uses, once for all or for each: a size, `all` that is free, or `auto`, which leaves 6 GiB of that to other programs [default: auto]
    #[arg(long, env = "PROOFD_GPU_MEMORY_LIMIT", value_delimiter = ',', value_name = "SIZE,...")]
    gpu_memory_limit: Vec<Limit>,

    /// Which kernels the GPUs run
    #[arg(long, env = "PROOFD_KERNELS", value_enum, default_value_t = Kernels::Auto)]
    kernels: Kernels,
}

pub struct Shares {
    /// The device of each prover.
    pub devices: Vec<Device>,
    /// The host memory that jobs share.
    pub job_bytes: u64,
    /// The host memory for arriving bodies, and for the requests of PoSts.
    pub body_bytes: u64,
}

/// The most that any one prover may have, if provers with these limits are to fit in `bytes`. What the
/// provers with small limits leave is divided equally among the others.
fn ceiling(mut limits: Vec<u64>, mut bytes: u64) -> u64 {
    limits.sort_unstable();
    for (&limit, left) in limits.iter().zip((1..=limits.len() as u64).rev()) {
        if limit > bytes / left {
            return bytes / left;
        }
        bytes -= limit;
    }
    u64::MAX
}

/// Takes the reason that no GPU is seen, and returns it as `Ok` if the machine has no GPU or the user
/// has hidden them. Otherwise fails: the CPU takes hours over a proof, so it must not stand in for a
/// GPU whose driver is broken.
fn only_with_no_gpu(why: anyhow::Error) -> Result<anyhow::Error> {
    #[cfg(feature = "cuda")]
    let (is_absence, fix) = (
        may_mean_no_gpu(&why),
        "install or load the driver, give a container its GPUs, or check CUDA_VISIBLE_DEVICES",
    );
    #[cfg(not(feature = "cuda"))]
    let (is_absence, fix) = (true, "build it with that");
    match presence::gpu_on_the_bus() {
        _ if presence::are_gpus_hidden() => Ok(why),
        _ if !is_absence => Err(why).context("no GPU can be used"),
        Some(address) => Err(anyhow!(
            "the NVIDIA GPU at {address} cannot be used, since {why:#}: {fix}. `--backend cpu` proves without it"
        )),
        None => Ok(why),
    }
}

fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is hidden").get_name().into()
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

    /// Whether the CPU was asked for, and does not just stand in for a GPU.
    pub fn is_cpu_chosen(&self) -> bool {
        self.backend == BackendChoice::Cpu
    }

    /// Whether `--gpu-memory-limit` says that no other program needs the GPUs' memory.
    pub fn takes_all(&self) -> bool {
        !self.gpu_memory_limit.is_empty()
            && self.gpu_memory_limit.iter().all(|&limit| limit == Limit::All)
    }

    /// As [`Self::share_or`], but logs why the CPU stands in for GPUs. `dev_params` is whether the keys
    /// are development keys.
    pub fn share(&self, dev_params: bool) -> Result<Shares> {
        self.share_or(dev_params, |why| warn!("proving on the CPU, since {why:#}"))
    }

    /// Picks each prover's device, and divides the host's memory. An eighth is left for the program
    /// itself and for recording matrices, an eighth is for bodies, and jobs get the rest. On the CPU,
    /// bodies get a sixteenth and jobs a quarter, and the provers' keys and vectors take the rest.
    /// `fall_back` learns why the CPU stands in for GPUs, if it does.
    ///
    /// A burst of hundreds of uploads takes the program itself to about 170 MiB, which is its eighth of
    /// the 1.4 GiB that the docs give as the least memory.
    pub fn share_or(
        &self,
        dev_params: bool,
        fall_back: impl FnOnce(anyhow::Error),
    ) -> Result<Shares> {
        let eighth = self.memory()?.0 / 8;
        if !self.devices.is_empty() {
            // A wrong count is refused even where the limits go unused.
            self.limits(self.devices.len())?;
        }
        if self.backend != BackendChoice::Cpu {
            match self.gpus() {
                Ok(gpus) => {
                    return Ok(Shares {
                        devices: gpus?,
                        job_bytes: 6 * eighth,
                        body_bytes: eighth,
                    });
                }
                Err(why) if self.backend == BackendChoice::Cuda => {
                    return Err(why).context("no GPU can be used");
                }
                // With development keys and a build that has no kernels, falling back to the CPU loses
                // nothing.
                Err(why) if dev_params && !cfg!(feature = "cuda") => fall_back(why),
                Err(why) => fall_back(only_with_no_gpu(why)?),
            }
        }
        let provers = self.devices.len().max(1);
        // The limits cap provers on a CPU that was asked for, but not on one that stands in for GPUs.
        let limits = if self.backend == BackendChoice::Cpu {
            self.limits(provers)?
        } else {
            vec![Limit::All; provers]
        };
        let limits: Vec<_> = limits.into_iter().map(Limit::bytes).collect();
        let most = ceiling(limits.clone(), 9 * eighth / 2);
        let devices = limits.into_iter().map(|limit| Device::Cpu { capacity: limit.min(most) });
        Ok(Shares { devices: devices.collect(), job_bytes: 2 * eighth, body_bytes: eighth / 2 })
    }

    /// The `--gpu-memory-limit` of each prover.
    fn limits(&self, provers: usize) -> Result<Vec<Limit>> {
        match &self.gpu_memory_limit[..] {
            [] => Ok(vec![Limit::Auto; provers]),
            [all] => Ok(vec![*all; provers]),
            each if each.len() == provers => Ok(each.into()),
            each => Err(Exit::Usage.with(anyhow!(
                "--gpu-memory-limit has {} sizes for {provers} prover{}: give one size for all, \
                 or one for each in the order of --devices",
                each.len(),
                if provers == 1 { "" } else { "s" }
            ))),
        }
    }

    /// Opens the first device in this process, to make keys on.
    pub fn open(&self, dev_params: bool, user: impl WithBackend) -> Result<()> {
        self.share(dev_params)?.devices[0].open(OpenedFor::MakingKeys, user)
    }

    /// Each prover's GPU. The outer error means that no GPU is seen, and the inner that the GPUs cannot
    /// be used as asked.
    #[cfg(feature = "cuda")]
    fn gpus(&self) -> Result<Result<Vec<Device>>> {
        Ok(self.provers_on(&Gpu::all()?))
    }

    /// Each prover's device among `gpus`. A GPU that cannot run the kernels is left out, and it is an
    /// error if none can.
    #[cfg(feature = "cuda")]
    fn provers_on(&self, gpus: &[Gpu]) -> Result<Vec<Device>> {
        let chosen = selector::select(&self.devices, gpus)?;
        let limits = self.limits(chosen.len())?;
        let (mut devices, mut left_out) = (vec![None; chosen.len()], Vec::new());
        for gpu in gpus {
            let places = (0..chosen.len()).filter(|&place| chosen[place].number == gpu.number);
            let places: Vec<_> = places.collect();
            if places.is_empty() {
                continue;
            }
            match self.provers_sharing(gpu, places.iter().map(|&place| limits[place]).collect()) {
                Ok(provers) => {
                    places.into_iter().zip(provers).for_each(|(at, it)| devices[at] = Some(it));
                }
                Err(why) => left_out.push(why),
            }
        }
        let devices: Vec<_> = devices.into_iter().flatten().collect();
        let fatal = left_out.pop_if(|_| devices.is_empty());
        left_out.iter().for_each(|why| warn!("{why:#}"));
        fatal.map_or(Ok(devices), Err)
    }

    /// The devices of the provers that share one GPU, one for each limit. Several limits are fitted to
    /// the card here, so that the order in which the provers start does not matter.
    #[cfg(feature = "cuda")]
    fn provers_sharing(&self, gpu: &Gpu, limits: Vec<Limit>) -> Result<Vec<Device>> {
        let consumer = self.kernels == Kernels::Consumer;
        let (&Gpu { number, ordinal, .. }, identity) = (gpu, gpu.check(consumer)?);
        let most =
            ceiling(limits.iter().map(|limit| limit.bytes()).collect(), identity.memory_bytes);
        if limits.len() > 1
            && limits.iter().any(|&limit| matches!(limit, Limit::Bytes(size) if size > most))
        {
            warn!("the limits do not fit in {gpu}, so no prover gets over {}", ByteSize(most));
        }
        let prover = |limit: Limit| {
            let headroom = if limit == Limit::Auto { HEADROOM } else { 0 };
            let allotment = Allotment { limit: limit.bytes().min(most), headroom };
            Device::Gpu { number, ordinal, id: identity.id, allotment, kernels: self.kernels }
        };
        Ok(limits.into_iter().map(prover).collect())
    }

    /// Why each GPU that is asked for and cannot run the kernels is left out.
    #[cfg(feature = "cuda")]
    pub fn left_out(&self, gpus: &[Gpu]) -> Result<Vec<anyhow::Error>> {
        let chosen = selector::select(&self.devices, gpus)?.into_iter();
        Ok(chosen.filter_map(|gpu| gpu.check(self.kernels == Kernels::Consumer).err()).collect())
    }

    #[cfg(not(feature = "cuda"))]
    fn gpus(&self) -> Result<Result<Vec<Device>>> {
        anyhow::bail!("this program was built without `--features cuda`")
    }

    /// The flags that give another process these settings.
    pub fn flags(&self) -> Vec<String> {
        let mut flags = vec![
            format!("--backend={}", name(self.backend)),
            format!("--kernels={}", name(self.kernels)),
        ];
        flags.extend(self.devices.iter().map(|device| format!("--devices={device}")));
        flags.extend(self.memory_limit.map(|limit| format!("--memory-limit={}B", limit.0)));
        let limits = self.gpu_memory_limit.iter();
        flags.extend(limits.map(|limit| format!("--gpu-memory-limit={limit}")));
        flags
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        hardware: Hardware,
    }

    #[test]
    fn only_the_largest_limits_are_lowered_and_only_if_they_do_not_fit() {
        assert_eq!(ceiling(vec![30, 8], 38), u64::MAX);
        assert_eq!(ceiling(vec![30, 8], 24), 16);
        assert_eq!(ceiling(vec![30, 8], 10), 5);
        assert_eq!(ceiling(vec![u64::MAX, 2, u64::MAX], 10), 4);
    }

    #[test]
    fn the_flags_give_the_same_settings_again() {
        let flags = |words: &str| Command::parse_from(words.split(' ')).hardware.flags().join(" ");
        let given = "proofd --backend=cuda --kernels=consumer --devices=1,gpu-AB \
                     --memory-limit=9B --gpu-memory-limit=1KiB,All,auto";
        let passed = "--backend=cuda --kernels=consumer --devices=1 --devices=GPU-ab \
                      --memory-limit=9B --gpu-memory-limit=1024B --gpu-memory-limit=all --gpu-memory-limit=auto";
        assert_eq!(flags(given), passed);
        assert_eq!(flags(&format!("proofd {passed}")), passed);
    }
}
