//! Lists the GPUs, and numbers them as nvidia-smi does.

use std::fmt;

use anyhow::{Context as _, Result, bail, ensure};
use cust::{
    CudaFlags,
    device::{Device, DeviceAttribute},
    sys::{self, CUdevice, CUresult, CUuuid},
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    super::driver_error::{DriverError, coded},
    code,
    driver::{self, NoDriver},
};

/// A GPU's UUID, which is shown as nvidia-smi shows it and CUDA_VISIBLE_DEVICES takes it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum GpuId {
    Whole(Uuid),
    /// An instance of a partitioned GPU.
    Mig(Uuid),
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Whole(uuid) => write!(f, "GPU-{uuid}"),
            Self::Mig(uuid) => write!(f, "MIG-{uuid}"),
        }
    }
}

/// What the driver says of a GPU.
#[derive(Debug)]
pub struct Identity {
    pub model: String,
    pub id: GpuId,
    pub capability: u32,
    pub memory_bytes: u64,
}

impl Identity {
    pub(super) fn of(device: Device) -> Result<Self> {
        let uuid = |query: unsafe extern "C" fn(*mut CUuuid, CUdevice) -> CUresult| {
            let mut uuid = CUuuid { bytes: [0; 16] };
            // SAFETY: both queries only write one UUID.
            let result = unsafe { query(&mut uuid, device.as_raw()) };
            ensure!(result == CUresult::CUDA_SUCCESS, "it has no UUID: {result:?}");
            Ok(Uuid::from_bytes(bytemuck::cast(uuid.bytes)))
        };
        let (model, whole) = (device.name()?, uuid(sys::cuDeviceGetUuid)?);
        // The second version differs for a MIG instance. Drivers before CUDA 11.4 lack it.
        let instance = uuid(sys::cuDeviceGetUuid_v2).ok().filter(|&instance| instance != whole);
        let id = instance.map_or(GpuId::Whole(whole), GpuId::Mig);
        Ok(Self {
            model,
            id,
            capability: capability(device)?,
            memory_bytes: device.total_memory()? as u64,
        })
    }
}

pub fn capability(device: Device) -> Result<u32> {
    let major = device.get_attribute(DeviceAttribute::ComputeCapabilityMajor)?;
    let minor = device.get_attribute(DeviceAttribute::ComputeCapabilityMinor)?;
    Ok((10 * major + minor) as u32)
}

#[derive(Debug, thiserror::Error)]
#[error("NVIDIA's driver sees no GPU")]
struct NoGpuSeen;

/// Whether a machine with no NVIDIA GPU could give this error of [`Gpu::all`].
pub fn may_mean_no_gpu(error: &anyhow::Error) -> bool {
    error.is::<NoDriver>()
        || error.is::<NoGpuSeen>()
        || error.downcast_ref::<DriverError>().is_some_and(|error| error.may_mean_no_gpu())
}

/// Starts the driver, and counts its GPUs. There is at least one.
pub fn count() -> Result<u32> {
    driver::load()?;
    coded(cust::init(CudaFlags::empty())).context("NVIDIA's driver does not start")?;
    let count = coded(Device::num_devices())?;
    ensure!(count > 0, NoGpuSeen);
    Ok(count)
}

/// A GPU that the driver sees.
#[derive(Debug)]
pub struct Gpu {
    /// What users know it as.
    pub number: u32,
    /// What the driver knows it as.
    pub ordinal: u32,
    pub identity: Result<Identity>,
}

impl Gpu {
    /// Every GPU by its number, or why there is none. With CUDA_VISIBLE_DEVICES the numbers are
    /// places in that list, which is the driver's order. Otherwise they follow the PCI bus.
    pub fn all() -> Result<Vec<Self>> {
        let ordinals = 0..count()?;
        let ordinals = match std::env::var_os("CUDA_VISIBLE_DEVICES") {
            Some(_) => ordinals.collect(),
            None => bus_order(&ordinals.map(address).collect::<Vec<_>>()),
        };
        let identity = |ordinal| Identity::of(Device::get_device(ordinal)?);
        let gpu = |(number, ordinal)| Self { number, ordinal, identity: identity(ordinal) };
        Ok((0..).zip(ordinals).map(gpu).collect())
    }

    /// What the driver says of it, or why it cannot run the kernels.
    pub fn check(&self, consumer: bool) -> Result<&Identity> {
        let Ok(identity) = &self.identity else { bail!("cannot use {self}") };
        code::fatbin(identity.capability, consumer)
            .with_context(|| format!("cannot use {self}"))?;
        Ok(identity)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.identity {
            Ok(Identity { model, id, .. }) => write!(f, "GPU {} ({model}, {id})", self.number),
            Err(error) => write!(f, "GPU {} (which cannot be queried: {error:#})", self.number),
        }
    }
}

/// A PCI domain, bus and device.
type Address = [i32; 3];

fn address(ordinal: u32) -> Option<Address> {
    use DeviceAttribute::{PciBusId, PciDeviceId, PciDomainId};
    let device = Device::get_device(ordinal).ok()?;
    let part = |attribute| device.get_attribute(attribute).ok();
    Some([part(PciDomainId)?, part(PciBusId)?, part(PciDeviceId)?])
}

/// The ordinals, sorted by their addresses. One that has no address keeps its place, which among
/// cards of one model is its place on the bus, so that the others keep their numbers.
fn bus_order(addresses: &[Option<Address>]) -> Vec<u32> {
    let mut known: Vec<_> = addresses.iter().zip(0..).filter(|(at, _)| at.is_some()).collect();
    known.sort();
    let mut known = known.into_iter().map(|(_, ordinal)| ordinal);
    let place = |(at, ordinal): (&Option<_>, _)| at.and_then(|_| known.next()).unwrap_or(ordinal);
    addresses.iter().zip(0..).map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_sorted_by_address_around_one_that_has_none() {
        let (low, high, next_domain) = (Some([0, 0x17, 0]), Some([0, 0xca, 0]), Some([1, 0, 0]));
        assert_eq!(bus_order(&[next_domain, high, low]), [2, 1, 0]);
        assert_eq!(bus_order(&[high, None, low]), [2, 1, 0]);
        assert_eq!(bus_order(&[None, low, high]), [0, 1, 2]);
        assert_eq!(bus_order(&[high, low, low]), [1, 2, 0]);
    }
}
