//! Shrinks a large G1 pass to an eighth by batched affine additions.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, launch},
    sort::{Pass, Sorted},
};
use crate::backend::Curve;

/// The entries that become one.
pub const GROUP: usize = 8;

const THREADS: usize = 128;
const BLOCKS_PER_MULTIPROCESSOR: usize = 3;
/// What a thread keeps for each of the groups that it is working on, and all threads at most.
const GROUP_SCRATCH_BYTES: usize = 10 * 48;
const SCRATCH_BYTES: usize = 2 << 30;
/// With fewer, a thread has too few additions to share an inversion among.
const MIN_DIGITS: usize = 1 << 23;
const MIN_POINTS: usize = 1 << 20;
/// With fewer, padding costs more than pairing saves.
const MIN_DIGITS_PER_BUCKET: usize = 48;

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

    /// `add_pairs` is written for G1 alone.
    pub fn in_group<C: Curve>(self) -> Self {
        if C::NAME == "g1" { self } else { Self::Never }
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

/// What a paired pass takes besides its digits: two lists of entries, the groups' sums with their
/// entries, and first the scratch, then the buckets.
pub fn working_bytes(digits: usize, bucket_bytes: usize) -> usize {
    let padded = digits + digits.div_ceil(MIN_DIGITS_PER_BUCKET) * (GROUP - 1);
    16 * padded + (96 + 8) * padded.div_ceil(GROUP) + SCRATCH_BYTES.max(bucket_bytes)
}

impl Cuda {
    /// An entry for each group of `padded`, and the points that those entries name.
    pub(super) fn add_pairs(&self, padded: &Sorted, points: &Buffer) -> Result<(Sorted, Buffer)> {
        let groups = padded.capacity() / GROUP;
        let threads = self.multiprocessors * BLOCKS_PER_MULTIPROCESSOR * THREADS;
        let most_groups =
            groups.div_ceil(threads).min(SCRATCH_BYTES / (threads * GROUP_SCRATCH_BYTES));
        let sorted = Sorted { entries: self.work(8 * groups)?, ends: self.work(4)? };
        let sums = self.work(96 * groups)?;
        let scratch = self.work(threads * most_groups * GROUP_SCRATCH_BYTES)?;
        let pairs = layout::Pairs {
            entries: padded.entries.address(),
            entry_count: padded.count(),
            points: points.address(),
            sums: sums.address(),
            sum_entries: sorted.entries.address(),
            sum_count: sorted.count(),
            scratch: scratch.address(),
            most_groups: most_groups as u32,
        };
        // SAFETY: there is room for every group, and scratch for `most_groups` a thread.
        unsafe { launch!(self.queue, "add_pairs", Grid::of(threads, THREADS), pairs)? };
        Ok((sorted, sums))
    }
}
