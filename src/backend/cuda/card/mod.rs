//! Finds a GPU, and loads the kernels on it.

mod code;
mod gpus;

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use cust::{
    context::{Context, ContextFlags},
    device::{Device, DeviceAttribute},
    module::Module,
};

#[cfg(test)]
pub use self::gpus::Identity;
pub use self::{
    code::{OldDriver, Release},
    gpus::{Gpu, GpuId},
};
use super::{chains::Chaining, driver, overlap};

/// What the driver's context takes of a GPU before any allocation.
const CONTEXT_BYTES: u64 = 544 << 20;
/// Left for the kernels' code and stacks, the twiddles, and the rounding of allocations.
const SLACK_BYTES: u64 = 256 << 20;

/// An open GPU.
pub struct Card {
    pub(super) name: String,
    pub(super) multiprocessors: usize,
    pub(super) chaining: Chaining,
    /// The bytes that keys and working memory may take together.
    pub(super) capacity: u64,
    pub(super) module: Arc<Module>,
    /// Last, so that it outlives what belongs to it.
    pub(super) context: Context,
}

impl Card {
    /// The largest `limit` that the driver's GPU `ordinal` has room for now.
    pub fn room(ordinal: u32) -> Result<u64> {
        let _context = Context::new(Device::get_device(ordinal)?)?;
        Ok(cust::memory::mem_get_info()?.0 as u64 + CONTEXT_BYTES)
    }

    /// The `limit` that gives this capacity.
    pub fn limit_for(capacity: u64) -> u64 {
        capacity + CONTEXT_BYTES + SLACK_BYTES
    }

    /// The driver's first GPU, with all of its free memory.
    pub fn first() -> Result<Self> {
        Self::open(0, 0, None, 1, false)
    }

    /// Opens the driver's GPU `ordinal`, which users know as `number`, for one of `sharers` provers.
    /// It uses its share of the free memory, or at most `limit` bytes.
    /// With `consumer` it runs what a Turing card with no HBM would.
    pub fn open(
        ordinal: u32,
        number: u32,
        limit: Option<u64>,
        sharers: u64,
        consumer: bool,
    ) -> Result<Self> {
        gpus::count()?;
        let device = Device::get_device(ordinal)?;
        let kernels = if consumer { ", consumer kernels" } else { "" };
        let name = format!("GPU {number} ({}{kernels})", device.name()?);
        let fatbin = code::fatbin(gpus::capability(device)?, consumer)
            .with_context(|| format!("cannot use {name}"))?;
        let context = Context::new(device).with_context(|| format!("cannot open {name}"))?;
        context.set_flags(ContextFlags::SCHED_BLOCKING_SYNC)?;
        let module = Module::from_fatbin(fatbin, &[])
            .with_context(|| format!("{name} cannot load the kernels"))?;

        let (free, _) = cust::memory::mem_get_info()?;
        let usable =
            limit.unwrap_or(u64::MAX).saturating_sub(CONTEXT_BYTES).min(free as u64 / sharers);
        ensure!(usable > SLACK_BYTES, "only {} of {name} may be used", ByteSize(usable));
        let bus_bits = device.get_attribute(DeviceAttribute::GlobalMemoryBusWidth)?;
        let chaining = if consumer { Chaining::Never } else { Chaining::for_bus(bus_bits) };
        if chaining != Chaining::Never {
            overlap::share_multiprocessors(&module)?;
        }
        Ok(Self {
            name,
            multiprocessors: device.get_attribute(DeviceAttribute::MultiprocessorCount)? as usize,
            chaining,
            capacity: usable - SLACK_BYTES,
            module: Arc::new(module),
            context,
        })
    }
}
