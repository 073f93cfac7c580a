//! Copies to the GPU through pinned memory, on a stream of their own, so that they run under the
//! kernels.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use anyhow::Result;
use cust::{context::CurrentContext, memory::LockedBuffer};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use super::{
    Card,
    memory::Buffer,
    stream::{Priority, Stream},
};

const THREADS: usize = 16;
/// What a thread reads at a time. Longer reads hold up other writes to a key's disk.
const READ_BYTES: usize = 1 << 20;
/// What goes in one copy. While kernels run, each has a fixed cost that more in flight do not hide.
const BLOCK_BYTES: usize = 16 << 20;
/// How many blocks are being read or copied at once.
const BLOCKS: usize = 4;

struct Staging(LockedBuffer<u8>);

// SAFETY: pinned memory belongs to the context, not to the thread that made it.
unsafe impl Send for Staging {}

pub struct Uploader {
    pub stream: Stream,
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
            stream: Stream::new(card.module.clone(), Priority::Uploading)?,
            staging: Mutex::new(Staging(LockedBuffer::new(&0, BLOCKS * BLOCK_BYTES)?)),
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
        self.fill_part(buffer, 0..buffer.bytes(), read)
    }

    /// The same for a part of the buffer. Offsets count from the buffer's start.
    pub fn fill_part(
        &self,
        buffer: &Buffer,
        part: Range<usize>,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (bytes, end, next) = (part.len(), part.end, AtomicUsize::new(part.start));
        self.total_bytes.fetch_add(bytes as u64, Relaxed);
        let stage = |start: usize, block: &mut [u8]| {
            let reads = block.par_chunks_mut(READ_BYTES).with_max_len(1).enumerate();
            self.pool.install(|| reads.try_for_each(|(i, out)| read(start + i * READ_BYTES, out)))
        };
        let copy = |area: &mut [u8]| -> Result<()> {
            CurrentContext::set_current(&self.card.context)?;
            while let start = next.fetch_add(BLOCK_BYTES, Relaxed)
                && start < end
            {
                let block = &mut area[..BLOCK_BYTES.min(end - start)];
                stage(start, block).inspect_err(|_| next.store(end, Relaxed))?;
                // SAFETY: the area is not written again before this wait, or the one below.
                unsafe { self.stream.upload(buffer, start, block)? };
                self.stream.mark()?.synchronize()?;
            }
            Ok(())
        };
        let mut staging = self.staging.lock();
        let mut areas = staging.0.chunks_mut(BLOCK_BYTES).take(bytes.div_ceil(BLOCK_BYTES));
        let copied = thread::scope(|scope| {
            let own = areas.next();
            let others: Vec<_> = areas.map(|area| scope.spawn(|| copy(area))).collect();
            own.map_or(Ok(()), copy)?;
            others.into_iter().try_for_each(|other| other.join().expect("a copy panicked"))
        });
        self.stream.finish().and(copied)
    }

    /// Fills `part` with copies of the `period` bytes before it, and waits until they are there. Each
    /// copy is on the device, and twice as long as the last.
    pub fn repeat(&self, buffer: &Buffer, part: Range<usize>, period: usize) -> Result<()> {
        let (first, mut filled) = (part.start - period, part.start);
        while filled < part.end {
            let bytes = (filled - first).min(part.end - filled);
            self.stream.copy_within(buffer, first..first + bytes, filled)?;
            filled += bytes;
        }
        self.stream.finish()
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
