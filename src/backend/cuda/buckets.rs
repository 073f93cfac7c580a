//! One pass of an MSM: fills the buckets from its sorted digits, and folds them.

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, ACCUMULATE_BLOCKS, CARRIES_PER_THREAD, POINT_THREADS, Points},
    memory::Buffer,
    sort::{ListSize, Pass, Sorted, radix_sort},
    stream::{Grid, launch},
};
use crate::backend::Curve;

const MIN_STRETCH: usize = 16;
/// How many times over the blocks fill the multiprocessors.
const WAVES: usize = 3;
const MAX_THREADS: usize = 1 << 18;

/// What the buckets and carries of a pass take.
pub fn working_bytes<C: Curve>(digits: usize, buckets: usize) -> usize {
    let threads = (digits / MIN_STRETCH).min(MAX_THREADS) + 1;
    (2 * C::BYTES + 4) * (buckets + threads + threads.div_ceil(CARRIES_PER_THREAD))
}

/// Where a pass's results go. Each row has `bits + 1` Jacobian points: the sum of the buckets that have
/// each bit in their number, then the sum of all. With [`Pass::totals_only`], they may be any points
/// that give the same total.
#[derive(Clone, Copy)]
pub struct BitSums {
    address: u64,
    rows: u32,
    bits: u32,
}

impl BitSums {
    pub fn of(pass: &Pass, address: u64) -> Self {
        Self { address, rows: pass.rows, bits: pass.bits }
    }
}

fn kernel<C: Curve>(name: &str) -> String {
    format!("{name}_{}", C::NAME)
}

pub struct CarryList {
    points: Buffer,
    buckets: Buffer,
}

impl CarryList {
    fn count(&self) -> usize {
        self.buckets.bytes() / 4
    }

    fn view(&self) -> abi::Carries {
        abi::Carries {
            points: self.points.address(),
            buckets: self.buckets.address(),
            count: self.count() as u32,
        }
    }
}

impl Cuda {
    /// Sorts a pass, and then does as [`Self::sum_sorted`].
    pub(super) fn sum_buckets<C: Curve>(
        &self,
        points: Points,
        pass: &Pass,
        out: BitSums,
    ) -> Result<()> {
        // What outlives the sort is allocated first, so that the rest leaves one gap.
        let list = || self.list(ListSize::sorted(pass.digit_count(), pass.bucket_count()));
        let entries = list()?;
        let sorted = radix_sort(&self.stream, pass, &entries, &list()?)?;
        self.sum_sorted::<C>((sorted, points), pass, out)
    }

    /// Writes a sorted pass's results to `out`. Chains, where they apply, shorten the pass first.
    pub(super) fn sum_sorted<C: Curve>(
        &self,
        (sorted, points): (Sorted, Points),
        pass: &Pass,
        out: BitSums,
    ) -> Result<()> {
        if self.chaining::<C>().applies(pass) {
            let shorter = self.add_chains::<C>((sorted, points), pass)?;
            return self.sum_buckets::<C>(Points::at(shorter.points.address()), &shorter.pass, out);
        }
        let (buckets, carries) = self.accumulate::<C>((sorted, points), pass)?;
        self.merge_carries::<C>(&buckets, carries)?;
        self.fold::<C>(&buckets, pass, out)
    }

    fn carry_list<C: Curve>(&self, count: usize) -> Result<CarryList> {
        Ok(CarryList { points: self.work(2 * C::BYTES * count)?, buckets: self.work(4 * count)? })
    }

    /// Adds each entry's point to its bucket, or to a carry for that bucket.
    pub(super) fn accumulate<C: Curve>(
        &self,
        (sorted, points): (Sorted, Points),
        pass: &Pass,
    ) -> Result<(Buffer, CarryList)> {
        let buckets = self.work(2 * C::BYTES * pass.bucket_count())?;
        self.stream.fill(&buckets, 0)?;

        let threads = (WAVES * ACCUMULATE_BLOCKS * POINT_THREADS * self.card.multiprocessors)
            .min(MAX_THREADS)
            / C::LANES;
        let carries = self.carry_list::<C>(sorted.capacity.div_ceil(MIN_STRETCH).min(threads))?;
        let grid = Grid::of_points::<C>(carries.count());
        // SAFETY: entries name buckets and points that exist, and each thread has a carry.
        unsafe {
            launch!(
                self.stream,
                &kernel::<C>("accumulate"),
                grid,
                buckets.address(),
                carries.view(),
                sorted.entries,
                sorted.count,
                points
            )?;
        }
        Ok((buckets, carries))
    }

    fn merge_carries<C: Curve>(&self, buckets: &Buffer, mut carries: CarryList) -> Result<()> {
        while carries.count() > 1 {
            let next = self.carry_list::<C>(carries.count().div_ceil(CARRIES_PER_THREAD))?;
            let grid = Grid::of_points::<C>(next.count());
            // SAFETY: each thread has a carry in `next`.
            unsafe {
                launch!(
                    self.stream,
                    &kernel::<C>("merge_carries"),
                    grid,
                    buckets.address(),
                    next.view(),
                    carries.view()
                )?
            };
            carries = next;
        }
        Ok(())
    }

    fn fold<C: Curve>(&self, buckets: &Buffer, pass: &Pass, out: BitSums) -> Result<()> {
        let (rows, bits) = (pass.rows, pass.bits);
        for log_half in (0..bits).rev() {
            let grid = Grid::of_points::<C>(((rows * (bits - log_half)) as usize) << log_half);
            // SAFETY: a step stays inside each row's buckets.
            unsafe {
                launch!(
                    self.stream,
                    &kernel::<C>("fold"),
                    grid,
                    buckets.address(),
                    rows,
                    bits,
                    log_half
                )?
            };
        }
        let grid = Grid::of_points::<C>((out.rows * (out.bits + 1)) as usize);
        // SAFETY: the caller has room for that many points.
        unsafe {
            launch!(
                self.stream,
                &kernel::<C>("gather"),
                grid,
                out.address,
                buckets.address(),
                out.rows,
                out.bits,
                bits
            )
        }
    }
}
