//! A stream, and the work that is queued on it.

use std::{ffi::c_void, ops::Range, sync::Arc};

use anyhow::{Context, Result};
use cust::{
    event::{Event, EventFlags},
    module::Module,
    stream::{self, StreamFlags, StreamWaitEventFlags},
    sys,
};
use tracing::Level;

use super::{abi::POINT_THREADS, driver_error::check, memory::Buffer};
use crate::backend::Curve;

/// Queues a kernel: `launch!(stream, name, grid, arguments...)`. Unsafe as [`Stream::launch`] is.
macro_rules! launch {
    ($stream:expr, $name:expr, $grid:expr $(, $argument:expr)* $(,)?) => {
        $stream.launch($name, $grid, &[$(std::ptr::from_ref(&$argument).cast_mut().cast()),*])
    };
}
pub(super) use launch;

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: (usize, usize),
    pub block: usize,
}

impl Grid {
    /// At least `threads` threads, in blocks of `block`.
    pub fn of(threads: usize, block: usize) -> Self {
        Self { blocks: (threads.div_ceil(block), 1), block }
    }

    /// For a kernel in which each of `count` workers holds a point.
    pub fn of_points<C: Curve>(count: usize) -> Self {
        Self::of(C::LANES * count, POINT_THREADS)
    }
}

/// Blocks of a stream that is later in this list start first.
#[derive(Clone, Copy)]
pub enum Priority {
    /// It takes the room that its lane's additions leave.
    Sorting,
    Computing,
    /// A lane with no NTTs has only small kernels, which fit between another's large ones.
    SmallKernels,
    /// Pieces of a key must not wait to be decoded.
    Uploading,
}

pub struct Stream {
    raw: stream::Stream,
    module: Arc<Module>,
}

impl Stream {
    pub fn new(module: Arc<Module>, priority: Priority) -> Result<Self> {
        Ok(Self {
            raw: stream::Stream::new(StreamFlags::NON_BLOCKING, Some(-(priority as i32)))?,
            module,
        })
    }

    /// With the log target `kernels` at trace level, also waits for the kernel and logs its time.
    ///
    /// # Safety
    /// `arguments` point to values laid out as the kernel's parameters, and the addresses in them
    /// are of buffers as large as the kernel assumes.
    pub unsafe fn launch(&self, name: &str, grid: Grid, arguments: &[*mut c_void]) -> Result<()> {
        let Grid { blocks: (x, y), block } = grid;
        if x * y == 0 {
            return Ok(());
        }
        let function = self.module.get_function(name).with_context(|| format!("kernel {name}"))?;
        let start =
            tracing::enabled!(target: "kernels", Level::TRACE).then(|| self.mark()).transpose()?;
        // SAFETY: the caller's promise.
        unsafe { self.raw.launch(&function, (x as u32, y as u32), block as u32, 0, arguments) }
            .with_context(|| format!("kernel {name}"))?;
        if let Some(start) = start {
            let end = self.mark()?;
            end.synchronize()?;
            tracing::trace!(target: "kernels", kernel = name, ms = end.elapsed_time_f32(&start)?);
        }
        Ok(())
    }

    /// An event that completes when everything queued so far has.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new(EventFlags::BLOCKING_SYNC)?;
        event.record(&self.raw)?;
        Ok(event)
    }

    /// Holds back what is queued from now on until `event`, which may be another queue's.
    pub fn wait_for(&self, event: Event) -> Result<()> {
        Ok(self.raw.wait_event(event, StreamWaitEventFlags::DEFAULT)?)
    }

    pub fn finish(&self) -> Result<()> {
        self.raw.synchronize().context("a kernel failed")
    }

    /// The same without sleeping, so that the time of a thread's waking is not measured.
    pub fn spin(&self) -> Result<()> {
        let event = Event::new(EventFlags::DISABLE_TIMING)?;
        event.record(&self.raw)?;
        event.synchronize().context("a kernel failed")
    }

    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<()> {
        // SAFETY: the range is the buffer.
        check(unsafe {
            sys::cuMemsetD8Async(buffer.address(), byte, buffer.bytes(), self.raw.as_inner())
        })
    }

    /// # Safety
    /// `bytes` stay alive and unchanged until the copy has run.
    pub unsafe fn upload(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= buffer.bytes());
        let to = buffer.address() + offset as u64;
        // SAFETY: the range is checked above.
        check(unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw.as_inner())
        })
    }

    /// Copies some of a buffer to a later place in it.
    pub fn copy_within(&self, buffer: &Buffer, from: Range<usize>, to: usize) -> Result<()> {
        assert!(from.end <= to && to + from.len() <= buffer.bytes());
        let [source, target] = [from.start, to].map(|offset| buffer.address() + offset as u64);
        // SAFETY: the ranges are checked above, and do not overlap.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(target, source, from.len(), self.raw.as_inner()) })
    }

    /// Waits for the stream, and copies the start of the buffer into `out`.
    pub fn download(&self, buffer: &Buffer, out: &mut [u8]) -> Result<()> {
        assert!(out.len() <= buffer.bytes());
        // A copy to pageable memory would wait by spinning.
        self.finish()?;
        // SAFETY: the range is checked above, and `out` is borrowed until the copy has run.
        check(unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                out.as_mut_ptr().cast(),
                buffer.address(),
                out.len(),
                self.raw.as_inner(),
            )
        })?;
        self.finish()
    }
}
