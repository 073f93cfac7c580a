//! Shrinks a large pass to an eighth by batched affine additions.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, GROUP, POINT_BLOCKS, POINT_THREADS},
    memory::Buffer,
    queue::{Grid, launch},
    sort::{Groups, Pass},
};
use crate::backend::Curve;

/// The scratch is rows of one element of Fp for each thread of a block.
const ROW_BYTES: usize = 48 * POINT_THREADS;
const MOST_SCRATCH_BYTES: usize = 2560 << 20;
/// With less, the threads share their inversions among too few additions.
const SCRATCH_BYTES_PER_DIGIT: usize = 30;
/// With fewer, a thread has too few additions to share an inversion among.
const MIN_DIGITS: usize = 1 << 23;
const MIN_POINTS: usize = 1 << 20;
/// With fewer, too many entries are left over from the groups.
const MIN_DIGITS_PER_BUCKET: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    Never,
    WhenLarge,
    #[cfg(test)]
    Always,
}

impl Pairing {
    /// Only HBM, whose bus has thousands of bits, keeps up with it.
    pub fn for_bus(bits: i32) -> Self {
        if bits >= 4096 { Self::WhenLarge } else { Self::Never }
    }

    /// The scratch for passes of up to this many `digits` over `n` points: none if they are not
    /// paired.
    pub fn scratch_bytes(self, n: usize, digits: usize) -> RangeInclusive<usize> {
        match self {
            // So little that a small pass takes several turns.
            #[cfg(test)]
            Self::Always => 1 << 20..=1 << 20,
            Self::WhenLarge if n >= MIN_POINTS && digits >= MIN_DIGITS => {
                (SCRATCH_BYTES_PER_DIGIT * digits).min(MOST_SCRATCH_BYTES)..=MOST_SCRATCH_BYTES
            }
            _ => 0..=0,
        }
    }

    pub fn applies(self, pass: &Pass) -> bool {
        #[cfg(test)]
        if self == Self::Always {
            return true;
        }
        pass.scratch_bytes > 0
            && pass.digit_count() >= MIN_DIGITS.max(MIN_DIGITS_PER_BUCKET * pass.bucket_count())
    }
}

impl Cuda {
    /// The sum of each group.
    pub(super) fn add_pairs<C: Curve>(
        &self,
        groups: Groups,
        points: u64,
        scratch_bytes: usize,
    ) -> Result<Buffer> {
        let blocks = self.card.multiprocessors * POINT_BLOCKS;
        let rows = scratch_bytes / ROW_BYTES / blocks;
        let sums = self.work(C::BYTES * (groups.entries.bytes() / 8 / GROUP))?;
        let scratch = self.work(blocks * rows * ROW_BYTES)?;
        let claimed = self.work(4)?;
        self.queue.fill(&claimed, 0)?;
        let pairs = abi::Pairs {
            entries: groups.entries.address(),
            entry_count: groups.count,
            points,
            sums: sums.address(),
            claimed: claimed.address(),
            scratch: scratch.address(),
            scratch_rows: rows as u32,
        };
        let (kernel, grid) =
            (format!("add_pairs_{}", C::NAME), Grid::of(blocks * POINT_THREADS, POINT_THREADS));
        // SAFETY: there is room for every group, and the kernel keeps to its rows.
        unsafe { launch!(self.queue, &kernel, grid, pairs)? };
        Ok(sums)
    }
}
