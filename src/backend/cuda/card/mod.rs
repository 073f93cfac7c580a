//! Finds a GPU, and loads the kernels on it.

mod code;
mod gpus;

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use cust::{
    context::{Context, ContextFlags, CurrentContext, ResourceLimit},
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
use super::{
    Methods, driver,
    driver_error::coded,
    memory, ntt,
    overlap::{CHAIN_KERNELS, SORT_KERNELS, share_multiprocessors},
};
use crate::backend::Memory;

/// What the driver's context takes of a GPU before any allocation.
const CONTEXT_BYTES: u64 = 544 << 20;
/// Left for the kernels' code and stacks, the twiddles, and the rounding of allocations.
const SLACK_BYTES: u64 = 256 << 20;

/// What the L2 cache reads from memory at a time. By default it takes 64 bytes, and so 128 for each
/// point of 96 that an MSM gathers.
const FETCH_BYTES: usize = 32;

/// HBM's bus has at least this many bits, and GDDR's at most 512.
const HBM_BUS_BITS: i32 = 4096;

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
    pub(super) methods: Mutex<Methods>,
    pub(super) device: Device,
    /// The kernels that it has loaded.
    pub(super) fatbin: &'static [u8],
    /// How much of a vector an NTT keeps in L2 between its passes, if that pays.
    pub(super) cached_bytes: Option<usize>,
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
    /// Turing card with no HBM would. It has the default methods for its memory.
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
        // This is only a hint, so a driver may refuse it.
        let _ =
            CurrentContext::set_resource_limit(ResourceLimit::MaxL2FetchGranularity, FETCH_BYTES);
        let module = coded(Module::from_fatbin(fatbin, &[]))
            .with_context(|| format!("{name} cannot load the kernels"))?;

        let usable = limit.min(device.total_memory()? as u64).saturating_sub(CONTEXT_BYTES);
        ensure!(usable > SLACK_BYTES, "only {} of {name} may be used", ByteSize(usable));
        let bus_bits = device.get_attribute(DeviceAttribute::GlobalMemoryBusWidth)?;
        let l2_bytes = device.get_attribute(DeviceAttribute::L2CacheSize)? as usize;
        // HBM keeps up with chains and with whole passes of an NTT. Other memory is spared what it can be.
        let (methods, cached_bytes) = match bus_bits >= HBM_BUS_BITS && !consumer {
            true => (Methods::CHAINS, None),
            false => (Methods::XYZZ, ntt::cached_bytes(l2_bytes)),
        };
        let card = Self {
            name,
            multiprocessors: device.get_attribute(DeviceAttribute::MultiprocessorCount)? as usize,
            methods: Mutex::new(methods),
            device,
            fatbin,
            cached_bytes,
            memory: Mutex::new(Memory { headroom, ..Memory::private(usable - SLACK_BYTES) }),
            module: Arc::new(module),
            context,
        };
        card.set_methods(methods)?;
        Ok(card)
    }

    pub(super) fn id(&self) -> Result<GpuId> {
        Ok(gpus::Identity::of(self.device)?.id)
    }

    pub(super) fn methods(&self) -> Methods {
        *self.methods.lock()
    }

    pub(super) fn set_methods(&self, methods: Methods) -> Result<()> {
        let shared_bytes =
            self.device.get_attribute(DeviceAttribute::MaxSharedMemoryPerMultiprocessor)?;
        share_multiprocessors(&self.module, &CHAIN_KERNELS, shared_bytes)?;
        if methods != Methods::XYZZ {
            share_multiprocessors(&self.module, &SORT_KERNELS, shared_bytes)?;
        }
        *self.methods.lock() = methods;
        Ok(())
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
