//! Finds a GPU, and loads the kernels on it.

mod code;
mod gpus;

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use cust::{
    context::{Context, ContextFlags, CurrentContext},
    device::{Device, DeviceAttribute},
    module::Module,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[cfg(test)]
pub use self::gpus::Identity;
pub use self::{
    code::{OldDriver, Release},
    gpus::{Gpu, GpuId, may_mean_no_gpu},
};
use super::{chains::Chaining, driver, driver_error::coded, memory, ntt, overlap};
use crate::backend::Memory;

/// What the driver's context takes of a GPU before any allocation.
const CONTEXT_BYTES: u64 = 544 << 20;
/// Left for the kernels' code and stacks, the twiddles, and the rounding of allocations.
const SLACK_BYTES: u64 = 256 << 20;

/// What a prover may take of its GPU.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Allotment {
    /// With the driver's context.
    pub limit: u64,
    /// As [`Memory::headroom`].
    pub headroom: u64,
}

impl Allotment {
    pub const ALL: Self = Self { limit: u64::MAX, headroom: 0 };
}

/// An open GPU.
pub struct Card {
    pub(super) name: String,
    pub(super) multiprocessors: usize,
    /// How much of a vector an NTT keeps in L2 between its passes, if that pays.
    pub(super) cached_bytes: Option<usize>,
    pub(super) chaining: Chaining,
    /// The last measurement.
    pub(super) memory: Mutex<Memory>,
    pub(super) module: Arc<Module>,
    /// Last, so that it outlives what belongs to it.
    pub(super) context: Context,
}

impl Card {
    /// The driver's first GPU, with all of its free memory.
    pub fn first() -> Result<Self> {
        Self::open(0, 0, Allotment::ALL, false)
    }

    /// Opens the driver's GPU `ordinal`, which users know as `number`. With `consumer` it runs what a
    /// Turing card with no HBM would.
    pub fn open(
        ordinal: u32,
        number: u32,
        Allotment { limit, headroom }: Allotment,
        consumer: bool,
    ) -> Result<Self> {
        gpus::count()?;
        let device = Device::get_device(ordinal)?;
        let kernels = if consumer { ", consumer kernels" } else { "" };
        let name = format!("GPU {number} ({}{kernels})", device.name()?);
        let fatbin = code::fatbin(gpus::capability(device)?, consumer)
            .with_context(|| format!("cannot use {name}"))?;
        let context = coded(Context::new(device)).with_context(|| format!("cannot open {name}"))?;
        context.set_flags(ContextFlags::SCHED_BLOCKING_SYNC)?;
        let module = coded(Module::from_fatbin(fatbin, &[]))
            .with_context(|| format!("{name} cannot load the kernels"))?;

        let usable = limit.min(device.total_memory()? as u64).saturating_sub(CONTEXT_BYTES);
        ensure!(usable > SLACK_BYTES, "only {} of {name} may be used", ByteSize(usable));
        let bus_bits = device.get_attribute(DeviceAttribute::GlobalMemoryBusWidth)?;
        let chaining = if consumer { Chaining::Never } else { Chaining::for_bus(bus_bits) };
        if chaining != Chaining::Never {
            overlap::share_multiprocessors(&module)?;
        }
        Ok(Self {
            name,
            multiprocessors: device.get_attribute(DeviceAttribute::MultiprocessorCount)? as usize,
            cached_bytes: ntt::cached_bytes(
                device.get_attribute(DeviceAttribute::L2CacheSize)? as usize
            ),
            chaining,
            memory: Mutex::new(Memory { headroom, ..Memory::private(usable - SLACK_BYTES) }),
            module: Arc::new(module),
            context,
        })
    }

    /// Measures its memory, or else gives the last measurement. A driver that cannot measure fails
    /// the next call too.
    pub(super) fn memory(&self) -> Memory {
        let last = &mut *self.memory.lock();
        let measure = |held: u64| {
            CurrentContext::set_current(&self.context).ok()?;
            let (free, total) = cust::memory::mem_get_info().ok()?;
            let (free, used) = (free as u64, (total - free) as u64);
            // The driver does not say whose memory is whose.
            let others = used.saturating_sub(held + CONTEXT_BYTES + SLACK_BYTES);
            let spare = free.saturating_sub(SLACK_BYTES);
            Some(Memory { held, spare, used: Some(used), others: Some(others), ..*last })
        };
        *last = memory::if_settled(measure).flatten().unwrap_or(*last);
        *last
    }
}
