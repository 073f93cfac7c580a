//! Turns a large pass into a far shorter one, by batched affine additions.

use std::ops::RangeInclusive;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    Cuda,
    abi::{self, CHAIN_BLOCKS, ENTRY_BYTES, LINKED_SWEEPS, POINT_THREADS, Points},
    buckets,
    memory::Buffer,
    sort::{Pass, Sorted},
    stream::{Grid, launch},
};
use crate::backend::Curve;

const LINK_BYTES: usize = 4 * LINKED_SWEEPS;
/// What the shorter pass takes for each sum besides its point: two digits, each in two lists.
const LISTED_BYTES: usize = 2 * (4 + 2 * ENTRY_BYTES);
/// The scratch that makes chains of about 32 entries. With less, too few of them share an inversion.
const SCRATCH_BYTES_PER_DIGIT: usize = 12;
/// A pass makes do with this much, and has no use for more than twice as much.
const ENOUGH_SCRATCH_BYTES: usize = 1024 << 20;
/// With fewer, the chains are too short or too few to repay their last sums and inversions.
const MIN_DIGITS: usize = 1 << 23;
const MIN_POINTS: usize = 1 << 20;

fn waiting_bytes<C: Curve>() -> usize {
    [abi::WAITING_BYTES_G1, abi::WAITING_BYTES_G2][C::LANES - 1]
}

/// What a thread needs for each of its chains: an addition, its links, and its last sum.
fn chain_bytes<C: Curve>() -> usize {
    waiting_bytes::<C>() + LINK_BYTES + 96 + LISTED_BYTES
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Chaining {
    #[serde(rename = "xyzz")]
    Never,
    #[serde(rename = "chains")]
    WhenLarge,
    #[cfg(test)]
    Always,
}

impl Chaining {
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
            return pass.scratch_bytes > 0;
        }
        // An MSM's plan counts on chains for its many buckets.
        pass.scratch_bytes > 0 && (pass.totals_only || pass.digit_count() >= MIN_DIGITS)
    }
}

/// What a pass takes besides its scratch: a sum for each bucket, and the shorter passes' own buckets.
pub fn working_bytes<C: Curve>(digits: usize, buckets: usize) -> usize {
    // A pass in chains has at most 32 windows of 16 MSMs. The halves of those rows have 64 times the
    // root of its buckets, and each of theirs takes a sum too.
    let later_buckets = buckets.min(128 * buckets.isqrt());
    (C::BYTES + LISTED_BYTES) * buckets + buckets::working_bytes::<C>(digits, later_buckets)
}

/// The sums that chains leave, as a pass of their own.
pub struct Shorter {
    pub pass: Pass,
    pub points: Buffer,
    _digits: Buffer,
}

impl Cuda {
    pub(super) fn chaining<C: Curve>(&self) -> Chaining {
        self.card.methods().of::<C>()
    }

    pub(super) fn add_chains<C: Curve>(
        &self,
        (sorted, points): (Sorted, Points),
        pass: &Pass,
    ) -> Result<Shorter> {
        let threads = self.card.multiprocessors * CHAIN_BLOCKS * POINT_THREADS;
        let workers = threads / C::LANES;
        // The kernel makes the same choice for the digits that are not zero. Chains come in groups,
        // with one for each lane.
        let wanted = 1 + (2 * sorted.capacity / workers).isqrt() / C::LANES;
        let groups = pass.scratch_bytes / chain_bytes::<C>() / threads / C::LANES;
        let most_each = groups.clamp(1, wanted) * C::LANES;
        let n = pass.bucket_count() + most_each * workers;
        let (sums, digits) = (self.work(C::BYTES * n)?, self.work(2 * 4 * n)?);
        let waiting = self.work(waiting_bytes::<C>() * most_each * threads)?;
        let links = self.work(LINK_BYTES * most_each * threads)?;
        let chains = abi::Chains {
            entries: sorted.entries,
            entry_count: sorted.count,
            points,
            sums: sums.address(),
            digits: digits.address(),
            waiting: waiting.address(),
            links: links.address(),
            buckets: pass.bucket_count() as u32,
            row_bits: if pass.totals_only { pass.bits } else { 0 },
            most_each: most_each as u32,
        };
        let (kernel, grid) = (format!("add_chains_{}", C::NAME), Grid::of(threads, POINT_THREADS));
        self.stream.fill(&digits, 0xff)?;
        // SAFETY: each buffer has room for the most chains that the kernel makes.
        unsafe { launch!(self.stream, &kernel, grid, chains)? };

        let mut shorter = Pass {
            digits: digits.address(),
            n,
            point_of: 0,
            windows: 1,
            totals_only: false,
            scratch_bytes: 0,
            ..*pass
        };
        if pass.totals_only {
            // Halves have so few buckets that folding them costs little. Their chains take the room of
            // this pass's additions and links.
            let (bits, scratch_bytes) = (pass.bits.div_ceil(2), pass.scratch_bytes / 2);
            shorter = Pass { windows: 2, rows: 2 * pass.rows, bits, scratch_bytes, ..shorter };
            // SAFETY: there is room for two digits for each sum.
            unsafe {
                launch!(
                    self.stream,
                    "halve_digits",
                    Grid::of(n, 256),
                    digits.address(),
                    n as u32,
                    pass.bits,
                    bits
                )?
            };
        }
        Ok(Shorter { pass: shorter, points: sums, _digits: digits })
    }
}
