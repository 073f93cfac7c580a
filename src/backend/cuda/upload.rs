//! Copies to the GPU through pinned memory, on a stream of their own, so that they run under the
//! kernels. Each host thread has its own staging area, so none waits for another's read.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use anyhow::Result;
use cust::{context::CurrentContext, memory::LockedBuffer};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use super::{Card, memory::Buffer, queue::Queue};

const THREADS: usize = 16;
/// A thread stages between these many bytes at a time. While kernels run, each copy has a fixed
/// cost that more copies in flight do not hide: at 1 MiB, a PoRep in 15 GiB takes a quarter longer.
const LEAST_BYTES: usize = 256 << 10;
const MOST_BYTES: usize = 4 << 20;
/// Pieces of a key must not wait to be decoded. A stream with a lower number goes first.
const PRIORITY: i32 = -2;

struct Staging(LockedBuffer<u8>);

// SAFETY: pinned memory belongs to the context, not to the thread that made it.
unsafe impl Send for Staging {}

pub struct Uploader {
    pub queue: Queue,
    staging: Mutex<Staging>,
    pool: ThreadPool,
    /// By every lane of the card.
    pub total_bytes: Arc<AtomicU64>,
    card: Arc<Card>,
}

impl Uploader {
    pub fn new(card: Arc<Card>, total_bytes: Arc<AtomicU64>) -> Result<Self> {
        let pool =
            ThreadPoolBuilder::new().num_threads(THREADS).thread_name(|i| format!("gpu-copy-{i}"));
        Ok(Self {
            queue: Queue::new(card.module.clone(), PRIORITY)?,
            staging: Mutex::new(Staging(LockedBuffer::new(&0, THREADS * MOST_BYTES)?)),
            pool: pool.build()?,
            total_bytes,
            card,
        })
    }

    /// Fills `buffer` with what `read(offset, out)` gives, and waits until it is there.
    pub fn fill(
        &self,
        buffer: &Buffer,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (bytes, next) = (buffer.bytes(), AtomicUsize::new(0));
        self.total_bytes.fetch_add(bytes as u64, Relaxed);
        let step = (bytes / THREADS).next_multiple_of(LEAST_BYTES).clamp(LEAST_BYTES, MOST_BYTES);
        let copy = |area: &mut [u8]| -> Result<()> {
            CurrentContext::set_current(&self.card.context)?;
            while let start = next.fetch_add(step, Relaxed)
                && start < bytes
            {
                let staged = &mut area[..step.min(bytes - start)];
                read(start, staged).inspect_err(|_| next.store(bytes, Relaxed))?;
                // SAFETY: the area is not written again before this wait, or the one below.
                unsafe { self.queue.upload(buffer, start, staged)? };
                self.queue.mark()?.synchronize()?;
            }
            Ok(())
        };
        let mut staging = self.staging.lock();
        let areas = staging.0.par_chunks_mut(MOST_BYTES).take(bytes.div_ceil(step));
        let copied = self.pool.install(|| areas.with_max_len(1).try_for_each(copy));
        self.queue.finish().and(copied)
    }

    /// A new allocation that holds `bytes`.
    pub fn copy(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = Buffer::new(bytes.len())?;
        self.fill(&buffer, |offset, out| {
            out.copy_from_slice(&bytes[offset..offset + out.len()]);
            Ok(())
        })?;
        Ok(buffer)
    }
}
