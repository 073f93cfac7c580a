//! One pass of an MSM: sorts digits by bucket, fills the buckets and folds them.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, launch},
};
use crate::backend::Curve;

const SORT_THREADS: usize = 512;
const TILE_DIGITS: usize = 32 * SORT_THREADS;
const BIN_BITS: u32 = 11;
const CARRIES_PER_THREAD: usize = 8;
const MIN_STRETCH: usize = 16;
const MAX_STRETCH: usize = 128;
/// Enough threads for several waves on the largest GPU, so that the last wave's idle time is small.
const THREADS: usize = 1 << 19;

pub struct Pass {
    /// `n` for each window.
    pub digits: Buffer,
    pub n: usize,
    /// The address of each digit's point number, or zero for the digit's own index.
    pub point_of: u64,
    pub windows: u32,
    /// A window has 2^bits buckets.
    pub bits: u32,
    /// Whether a few buckets take most of the points. One block sorts a bin, so each gets its own.
    pub skewed: bool,
}

/// What a pass takes besides its digits, in the larger group.
pub fn working_bytes(digits: usize, buckets: usize) -> usize {
    const XYZZ: usize = 384;
    let threads = (digits / MIN_STRETCH).min(THREADS).max(digits / MAX_STRETCH) + 1;
    16 * digits + XYZZ * buckets + (XYZZ + 4) * (threads + threads / 4)
}

/// Entries sorted by bucket, and the bins' ends, of which the last is the number of entries.
struct Sorted {
    entries: Buffer,
    ends: Buffer,
}

struct CarryList {
    points: Buffer,
    buckets: Buffer,
}

impl CarryList {
    fn count(&self) -> usize {
        self.buckets.bytes() / 4
    }

    fn view(&self) -> layout::Carries {
        layout::Carries {
            points: self.points.address(),
            buckets: self.buckets.address(),
            count: self.count() as u32,
        }
    }
}

impl Cuda {
    fn sort(&self, pass: &Pass) -> Result<Sorted> {
        let total = pass.n * pass.windows as usize;
        let buckets = (pass.windows as usize) << pass.bits;
        let bucket_bits = buckets.next_power_of_two().ilog2();
        let bin_bits =
            if pass.skewed { BIN_BITS } else { (total / TILE_DIGITS).max(1).ilog2().min(BIN_BITS) };
        let fine_bits = bucket_bits.saturating_sub(bin_bits).min(BIN_BITS);

        let ends = self.work(4 << BIN_BITS)?;
        let binned = self.work(8 * total)?;
        let digits = layout::Digits { digits: pass.digits.address(), n: pass.n as u32, fine_bits };
        let tiles = Grid {
            blocks: (pass.n.div_ceil(TILE_DIGITS), pass.windows as usize),
            block: SORT_THREADS,
        };
        self.queue.fill(&ends, 0)?;
        // SAFETY: `fine_bits` leaves at most 2^BIN_BITS bins, and there is an entry for each digit.
        unsafe {
            launch!(self.queue, "count_bins", tiles, ends.address(), digits)?;
            launch!(self.queue, "place_bins", Grid::of(1, SORT_THREADS), ends.address())?;
            launch!(
                self.queue,
                "fill_bins",
                tiles,
                binned.address(),
                ends.address(),
                digits,
                pass.point_of
            )?;
        }
        if fine_bits == 0 {
            return Ok(Sorted { entries: binned, ends });
        }
        let entries = self.work(8 * total)?;
        let bins = Grid { blocks: (buckets.div_ceil(1 << fine_bits), 1), block: SORT_THREADS };
        // SAFETY: as above.
        unsafe {
            launch!(
                self.queue,
                "sort_bins",
                bins,
                entries.address(),
                binned.address(),
                ends.address(),
                fine_bits
            )?
        };
        Ok(Sorted { entries, ends })
    }

    fn carry_list<C: Curve>(&self, count: usize) -> Result<CarryList> {
        Ok(CarryList { points: self.work(2 * C::BYTES * count)?, buckets: self.work(4 * count)? })
    }

    /// Writes `bits + 1` Jacobian points for each window to `out`: the sum of the buckets that have
    /// each bit in their number, then the sum of all.
    pub(super) fn sum_buckets<C: Curve>(
        &self,
        points: &Buffer,
        pass: Pass,
        out: u64,
    ) -> Result<()> {
        let kernel = |name: &str| format!("{name}_{}", C::NAME);
        let Pass { windows, bits, .. } = pass;
        let Sorted { entries, ends } = self.sort(&pass)?;
        let buckets = self.work((2 * C::BYTES * windows as usize) << bits)?;
        self.queue.fill(&buckets, 0)?;

        let total = pass.n * windows as usize;
        let stretch = total.div_ceil(THREADS).clamp(MIN_STRETCH, MAX_STRETCH);
        let mut carries = self.carry_list::<C>(total.div_ceil(stretch))?;
        let entry_count = ends.address() + ends.bytes() as u64 - 4;
        // SAFETY: entries name buckets and points that exist, and each thread has a carry.
        unsafe {
            let grid = Grid::of(carries.count(), 128);
            launch!(
                self.queue,
                &kernel("accumulate"),
                grid,
                buckets.address(),
                carries.view(),
                entries.address(),
                entry_count,
                stretch as u32,
                points.address()
            )?;
        }
        while carries.count() > 1 {
            let next = self.carry_list::<C>(carries.count().div_ceil(CARRIES_PER_THREAD))?;
            let grid = Grid::of(next.count(), 128);
            // SAFETY: each thread has a carry in `next`.
            unsafe {
                launch!(
                    self.queue,
                    &kernel("merge_carries"),
                    grid,
                    buckets.address(),
                    next.view(),
                    carries.view()
                )?
            };
            carries = next;
        }

        for log_half in (0..bits).rev() {
            let grid = Grid::of(((windows * (bits - log_half)) as usize) << log_half, 128);
            // SAFETY: a step stays inside each window's buckets.
            unsafe {
                launch!(
                    self.queue,
                    &kernel("fold"),
                    grid,
                    buckets.address(),
                    windows,
                    bits,
                    log_half
                )?
            };
        }
        let grid = Grid::of((windows * (bits + 1)) as usize, 128);
        // SAFETY: the caller has room for that many points at `out`.
        unsafe {
            launch!(self.queue, &kernel("gather"), grid, out, buckets.address(), windows, bits)
        }
    }
}
