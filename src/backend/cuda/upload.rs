//! Copies to the GPU through pinned memory, on a stream of their own, so that they run under the
//! kernels. Each host thread has its own staging area, so none waits for another's read.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use anyhow::Result;
use cust::{context::CurrentContext, event::Event, memory::LockedBuffer};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use super::{Card, memory::Buffer, queue::Queue};

const THREADS: usize = 16;
/// A thread stages between these many bytes at a time. Larger reads of a cold key would fill the
/// disk's queue, and hold up the syncs of a WinningPoSt's job.
const LEAST_BYTES: usize = 256 << 10;
const MOST_BYTES: usize = 1 << 20;
/// A thread's copies in flight. With one, it would spend longer waking up than reading.
const RING: usize = 4;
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
            staging: Mutex::new(Staging(LockedBuffer::new(&0, THREADS * RING * MOST_BYTES)?)),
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
            let mut copies: [Option<Event>; RING] = Default::default();
            for slot in (0..RING).cycle() {
                copies[slot].take().as_ref().map(Event::synchronize).transpose()?;
                let start = next.fetch_add(step, Relaxed);
                if start >= bytes {
                    break;
                }
                let staged = &mut area[slot * MOST_BYTES..][..step.min(bytes - start)];
                read(start, staged).inspect_err(|_| next.store(bytes, Relaxed))?;
                // SAFETY: the slot is not written again before the wait for its copy, or for the queue.
                unsafe { self.queue.upload(buffer, start, staged)? };
                copies[slot] = Some(self.queue.mark()?);
            }
            Ok(())
        };
        let mut staging = self.staging.lock();
        let areas = staging.0.par_chunks_mut(RING * MOST_BYTES).take(bytes.div_ceil(step));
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
