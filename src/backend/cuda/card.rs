//! Finds a GPU, and loads the kernels on it.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use cust::{
    CudaFlags,
    context::{Context, ContextFlags},
    device::{Device, DeviceAttribute},
    module::Module,
};

use super::{driver, pairs::Pairing};

static KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

/// What the driver's context takes of a GPU before any allocation.
const CONTEXT_BYTES: u64 = 544 << 20;
/// Left for the kernels' code and stacks, the twiddles, and the rounding of allocations.
const SLACK_BYTES: u64 = 256 << 20;

/// An open GPU.
pub struct Card {
    pub(super) name: String,
    pub(super) multiprocessors: usize,
    pub(super) pairing: Pairing,
    /// The bytes that keys and working memory may take together.
    pub(super) capacity: u64,
    pub(super) module: Arc<Module>,
    /// Last, so that it outlives what belongs to it.
    pub(super) context: Context,
}

impl Card {
    /// The number of GPUs, which is at least one, or why none can be used.
    pub fn count() -> Result<u32> {
        driver::load()?;
        cust::init(CudaFlags::empty()).context("NVIDIA's driver does not start")?;
        let count = Device::num_devices()?;
        ensure!(count > 0, "NVIDIA's driver sees no GPU");
        Ok(count)
    }

    /// The latest release of CUDA that the driver runs, as its major and minor numbers.
    pub fn release() -> Result<(i32, i32)> {
        driver::load()?;
        let version = cust::CudaApiVersion::get()?;
        Ok((version.major(), version.minor()))
    }

    /// The `limit` that gives this capacity.
    pub fn limit_for(capacity: u64) -> u64 {
        capacity + CONTEXT_BYTES + SLACK_BYTES
    }

    /// The driver's first GPU, with all of its free memory.
    #[allow(dead_code, reason = "tests and benchmarks use it")]
    pub fn first() -> Result<Self> {
        Self::open(0, 0, None, 1)
    }

    /// Opens the driver's GPU `ordinal`, which users know as `number`, for one of `sharers` provers.
    /// It uses its share of the free memory, or at most `limit` bytes.
    pub fn open(ordinal: u32, number: u32, limit: Option<u64>, sharers: u64) -> Result<Self> {
        Self::count()?;
        let device = Device::get_device(ordinal)?;
        let name = format!("GPU {number} ({})", device.name()?);
        let context = Context::new(device).with_context(|| format!("cannot open {name}"))?;
        context.set_flags(ContextFlags::SCHED_BLOCKING_SYNC)?;
        let module = Module::from_fatbin(KERNELS, &[])
            .with_context(|| format!("{name} cannot load the kernels"))?;

        let (free, _) = cust::memory::mem_get_info()?;
        let usable =
            limit.unwrap_or(u64::MAX).saturating_sub(CONTEXT_BYTES).min(free as u64 / sharers);
        ensure!(usable > SLACK_BYTES, "only {} of {name} may be used", ByteSize(usable));
        Ok(Self {
            name,
            multiprocessors: device.get_attribute(DeviceAttribute::MultiprocessorCount)? as usize,
            pairing: Pairing::for_bus(device.get_attribute(DeviceAttribute::GlobalMemoryBusWidth)?),
            capacity: usable - SLACK_BYTES,
            module: Arc::new(module),
            context,
        })
    }
}
