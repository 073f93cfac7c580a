//! GPU memory: allocated when a key loads, then handed out in pieces without calling the driver,
//! whose allocations stall every stream.

use std::{
    collections::BTreeMap,
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use cust::memory::{DeviceBuffer, LockedBuffer};
use parking_lot::{Mutex, RwLock};

/// What every piece's address and size is a multiple of.
pub const ALIGN: usize = 256;

/// The bytes of this process's allocations on its GPU. Those that are being made or freed share the
/// lock, so whoever has it alone finds the count and the driver's figures in step.
static ALLOCATED: RwLock<AtomicU64> = RwLock::new(AtomicU64::new(0));

/// Calls `measure` with the bytes that are allocated, unless that is changing. It does not wait,
/// because freeing waits for every kernel that is queued.
pub fn if_settled<T>(measure: impl FnOnce(u64) -> T) -> Option<T> {
    ALLOCATED.try_write().map(|bytes| measure(bytes.load(Relaxed)))
}

struct Allocation(ManuallyDrop<DeviceBuffer<u8>>);

impl Allocation {
    fn new(bytes: usize) -> Result<Self> {
        let allocated = ALLOCATED.read();
        // SAFETY: any bytes are valid `u8`s, and only the GPU reads them.
        let buffer = unsafe { DeviceBuffer::uninitialized(bytes) }?;
        allocated.fetch_add(bytes as u64, Relaxed);
        Ok(Self(ManuallyDrop::new(buffer)))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let allocated = ALLOCATED.read();
        allocated.fetch_sub(self.0.len() as u64, Relaxed);
        // SAFETY: the buffer is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

enum Place {
    Device(Allocation),
    /// Pinned, so kernels reach it over the bus at the same addresses.
    Host(LockedBuffer<u8>),
    /// From this offset of another arena.
    Overlay(Arc<Arena>, usize),
}

// SAFETY: each belongs to the context, not to a thread, and only the GPU reads or writes it.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

pub struct Arena {
    place: Place,
    size: usize,
    /// The start and end of each piece in use.
    taken: Mutex<BTreeMap<usize, usize>>,
}

/// A piece of an arena. Dropping it with kernels still queued is sound if the piece's next user
/// queues behind them: each arena is written through one stream, or after that stream has drained.
pub struct Buffer {
    arena: Arc<Arena>,
    start: usize,
    bytes: usize,
}

fn rounded(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(ALIGN)
}

impl Arena {
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        let memory = Allocation::new(rounded(bytes))
            .with_context(|| format!("cannot allocate {} on the GPU", ByteSize(bytes as u64)))?;
        Ok(Self::of(Place::Device(memory), bytes))
    }

    pub fn on_host(bytes: usize) -> Result<Arc<Self>> {
        // SAFETY: any bytes are valid `u8`s, and only the GPU reads them.
        let memory = unsafe { LockedBuffer::uninitialized(rounded(bytes)) }
            .with_context(|| format!("cannot pin {} of host memory", ByteSize(bytes as u64)))?;
        Ok(Self::of(Place::Host(memory), bytes))
    }

    /// Arenas of these sizes, end to end in this one's memory, which does not count them as taken.
    pub fn overlays<const N: usize>(self: &Arc<Self>, sizes: [u64; N]) -> [Arc<Self>; N] {
        let mut end = 0;
        sizes.map(|bytes| {
            let (start, bytes) = (end, bytes as usize);
            end += rounded(bytes);
            assert!(end <= self.size, "the overlays are larger than their arena");
            Self::of(Place::Overlay(self.clone(), start), bytes)
        })
    }

    fn address(&self) -> u64 {
        match &self.place {
            Place::Device(memory) => memory.0.as_device_ptr().as_raw(),
            Place::Host(memory) => memory.as_ptr() as u64,
            Place::Overlay(arena, start) => arena.address() + *start as u64,
        }
    }

    fn of(place: Place, bytes: usize) -> Arc<Self> {
        Arc::new(Self { place, size: rounded(bytes), taken: Mutex::default() })
    }

    /// The bytes after the last piece in use.
    pub fn tail(&self) -> usize {
        self.size - self.taken.lock().last_key_value().map_or(0, |(_, &end)| end)
    }

    pub fn is_unused(&self) -> bool {
        self.taken.lock().is_empty()
    }

    /// The first gap that holds `bytes`.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let mut taken = self.taken.lock();
        let mut start = 0;
        for (&next, &end) in taken.iter() {
            if next - start >= rounded(bytes) {
                break;
            }
            start = end;
        }
        let size = self.size;
        if start + rounded(bytes) > size {
            return Err(anyhow!("{bytes} bytes do not fit the {size} reserved on the GPU"));
        }
        taken.insert(start, start + rounded(bytes));
        Ok(Buffer { arena: self.clone(), start, bytes })
    }
}

impl Buffer {
    /// An allocation of its own.
    pub fn new(bytes: usize) -> Result<Self> {
        Arena::new(bytes)?.take(bytes)
    }

    pub fn address(&self) -> u64 {
        self.arena.address() + self.start as u64
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.arena.taken.lock().remove(&self.start);
    }
}
