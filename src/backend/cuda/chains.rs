//! Adds most of a large pass into its buckets by batched affine additions.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, CHAIN_BLOCKS, ENTRY_BYTES, LINKED_SWEEPS, POINT_THREADS},
    memory::Buffer,
    queue::{Grid, launch},
    sort::{Pass, Sorted},
};
use crate::backend::Curve;

/// The four elements of Fp in which a thread keeps an addition that waits for its inverse.
const WAITING_BYTES: usize = 4 * 48;
const LINK_BYTES: usize = 4 * LINKED_SWEEPS;
/// What a thread needs for each of its chains: an addition, its links, and its carry with an entry.
const CHAIN_BYTES: usize = WAITING_BYTES + LINK_BYTES + 96 + ENTRY_BYTES;
/// The scratch that makes chains of 32 entries. With less, too few of them share an inversion.
const SCRATCH_BYTES_PER_DIGIT: usize = CHAIN_BYTES / 32;
/// A pass makes do with this much, and has no use for more than twice as much.
const ENOUGH_SCRATCH_BYTES: usize = 1024 << 20;
/// With fewer, the chains are too short or too few to repay their carries and inversions.
const MIN_DIGITS: usize = 1 << 23;
const MIN_POINTS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chaining {
    Never,
    WhenLarge,
    #[cfg(test)]
    Always,
}

impl Chaining {
    /// Only HBM, whose bus has thousands of bits, keeps up with it.
    pub fn for_bus(bits: i32) -> Self {
        if bits >= 4096 { Self::WhenLarge } else { Self::Never }
    }

    /// The scratch for passes of up to this many `digits` over `n` points: none if they are not
    /// added in chains.
    pub fn scratch_bytes(self, n: usize, digits: usize) -> RangeInclusive<usize> {
        match self {
            #[cfg(test)]
            Self::Always => 400 << 10..=400 << 10,
            Self::WhenLarge if n >= MIN_POINTS && digits >= MIN_DIGITS => {
                (SCRATCH_BYTES_PER_DIGIT * digits).min(ENOUGH_SCRATCH_BYTES)
                    ..=2 * ENOUGH_SCRATCH_BYTES
            }
            _ => 0..=0,
        }
    }

    pub fn applies(self, pass: &Pass) -> bool {
        #[cfg(test)]
        if self == Self::Always {
            return true;
        }
        pass.scratch_bytes > 0 && pass.digit_count() >= MIN_DIGITS
    }
}

/// What each chain has added to the bucket that it starts in.
pub struct Carries {
    points: Buffer,
    entries: Buffer,
    count: Buffer,
}

impl Carries {
    /// As entries, and the address of their points.
    pub fn sorted(&self) -> (Sorted, u64) {
        let (entries, count) = (self.entries.address(), self.count.address());
        (
            Sorted { entries, count, capacity: self.entries.bytes() / ENTRY_BYTES },
            self.points.address(),
        )
    }
}

impl Cuda {
    /// Returns what is left to add to the buckets.
    pub(super) fn add_chains<C: Curve>(
        &self,
        buckets: &Buffer,
        (sorted, points): (Sorted, u64),
        scratch_bytes: usize,
    ) -> Result<Carries> {
        let threads = self.card.multiprocessors * CHAIN_BLOCKS * POINT_THREADS;
        let most_each = (scratch_bytes / CHAIN_BYTES / threads).max(1);
        let count = most_each * threads / C::LANES;
        let waiting = self.work(WAITING_BYTES * most_each * threads)?;
        let links = self.work(LINK_BYTES * most_each * threads)?;
        let carries = Carries {
            points: self.work(C::BYTES * count)?,
            entries: self.work(ENTRY_BYTES * count)?,
            count: self.work(4)?,
        };
        let chains = abi::Chains {
            entries: sorted.entries,
            entry_count: sorted.count,
            points,
            buckets: buckets.address(),
            carries: carries.points.address(),
            carry_entries: carries.entries.address(),
            carry_count: carries.count.address(),
            waiting: waiting.address(),
            links: links.address(),
            most_each: most_each as u32,
        };
        let (kernel, grid) = (format!("add_chains_{}", C::NAME), Grid::of(threads, POINT_THREADS));
        // SAFETY: each buffer has room for the most chains that the kernel makes.
        unsafe { launch!(self.queue, &kernel, grid, chains)? };
        Ok(carries)
    }
}
