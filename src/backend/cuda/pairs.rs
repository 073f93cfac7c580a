//! Shrinks a large pass to an eighth by batched affine additions.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, POINT_BLOCKS, POINT_THREADS, launch},
    sort::{self, Groups, Pass},
};
use crate::backend::Curve;

/// The entries that become one.
pub const GROUP: usize = 8;

/// The scratch is rows of one element of Fp for each thread of a block.
const ROW_BYTES: usize = 48 * POINT_THREADS;
const SCRATCH_BYTES: usize = 2560 << 20;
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

    fn scratch_bytes(self) -> usize {
        // So little that a small pass takes several turns.
        #[cfg(test)]
        if self == Self::Always {
            return 1 << 20;
        }
        SCRATCH_BYTES
    }

    /// Whether an MSM of `n` points may have a pass that is paired.
    pub fn may_apply(self, n: usize) -> bool {
        self != Self::Never && n >= MIN_POINTS
    }

    pub fn applies(self, pass: &Pass) -> bool {
        #[cfg(test)]
        if self == Self::Always {
            return true;
        }
        self.may_apply(pass.n)
            && pass.digit_count() >= MIN_DIGITS.max(MIN_DIGITS_PER_BUCKET * pass.bucket_count())
    }
}

/// What a paired pass takes besides its digits: two whole lists of entries while it sorts, the split
/// and its second list, the groups' sums, and first the scratch, then the buckets.
pub fn working_bytes<C: Curve>(digits: usize, buckets: usize, bucket_bytes: usize) -> usize {
    let split = 16 * buckets + 8 * sort::rest_capacity(digits, buckets);
    16 * digits + split + C::BYTES * digits / GROUP + SCRATCH_BYTES.max(bucket_bytes)
}

impl Cuda {
    /// The sum of each group.
    pub(super) fn add_pairs<C: Curve>(&self, groups: Groups, points: &Buffer) -> Result<Buffer> {
        let blocks = self.card.multiprocessors * POINT_BLOCKS;
        let rows = self.card.pairing.scratch_bytes() / ROW_BYTES / blocks;
        let sums = self.work(C::BYTES * (groups.entries.bytes() / 8 / GROUP))?;
        let scratch = self.work(blocks * rows * ROW_BYTES)?;
        let claimed = self.work(4)?;
        self.queue.fill(&claimed, 0)?;
        let pairs = layout::Pairs {
            entries: groups.entries.address(),
            entry_count: groups.count,
            points: points.address(),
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
