//! Copies to the GPU through pinned memory, on a stream of their own, so that they run under the
//! kernels. Host threads fill one half of the staging area while the other half is in flight.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use cust::{event::Event, memory::LockedBuffer};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use super::{memory::Buffer, queue::Queue};

const HALF_BYTES: usize = 32 << 20;
const TASK_BYTES: usize = 1 << 20;
const THREADS: usize = 16;

struct Half {
    bytes: LockedBuffer<u8>,
    in_flight: Option<Event>,
}

// SAFETY: pinned memory and events belong to the context, not to the thread that made them.
unsafe impl Send for Half {}

pub struct Uploader {
    pub queue: Queue,
    halves: Mutex<[Half; 2]>,
    pool: ThreadPool,
    total_bytes: AtomicU64,
}

impl Uploader {
    pub fn new(queue: Queue) -> Result<Self> {
        let half =
            || anyhow::Ok(Half { bytes: LockedBuffer::new(&0, HALF_BYTES)?, in_flight: None });
        let pool =
            ThreadPoolBuilder::new().num_threads(THREADS).thread_name(|i| format!("gpu-copy-{i}"));
        Ok(Self {
            queue,
            halves: Mutex::new([half()?, half()?]),
            pool: pool.build()?,
            total_bytes: AtomicU64::new(0),
        })
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes.load(Relaxed)
    }

    /// Fills `buffer` with what `read(offset, out)` gives, and waits until it is there.
    pub fn fill(
        &self,
        buffer: &Buffer,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        self.total_bytes.fetch_add(buffer.bytes() as u64, Relaxed);
        let mut halves = self.halves.lock();
        let queued = (0..buffer.bytes()).step_by(HALF_BYTES).try_for_each(|start| {
            let half = &mut halves[start / HALF_BYTES % 2];
            if let Some(copy) = half.in_flight.take() {
                copy.synchronize()?;
            }
            let staged = &mut half.bytes[..HALF_BYTES.min(buffer.bytes() - start)];
            let tasks = staged.par_chunks_mut(TASK_BYTES).enumerate();
            self.pool.install(|| {
                tasks.try_for_each(|(task, out)| read(start + task * TASK_BYTES, out))
            })?;
            // SAFETY: this half is not written again before its event, or the wait below.
            unsafe { self.queue.upload(buffer, start, staged)? };
            half.in_flight = Some(self.queue.mark()?);
            Ok(())
        });
        self.queue.finish().and(queued)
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
