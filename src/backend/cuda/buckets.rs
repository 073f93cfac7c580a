//! One pass of an MSM: fills the buckets from its sorted digits, and folds them.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, launch},
    sort::Pass,
};
use crate::backend::Curve;

const CARRIES_PER_THREAD: usize = 8;
const MIN_STRETCH: usize = 16;
const MAX_STRETCH: usize = 256;
/// Enough threads for several waves on the largest GPU, so that the last wave's idle time is small.
const THREADS: usize = 1 << 19;

/// What the buckets and carries of a pass take, in the group with the largest buckets.
pub fn working_bytes(digits: usize, buckets: usize) -> usize {
    const BUCKET: usize = 384;
    let threads = (digits / MIN_STRETCH).min(THREADS).max(digits / MAX_STRETCH) + 1;
    (BUCKET + 4) * (buckets + threads + threads / 4)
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
    /// Writes `bits + 1` Jacobian points for each window to `out`: the sum of the buckets that have
    /// each bit in their number, then the sum of all.
    pub(super) fn sum_buckets<C: Curve>(
        &self,
        points: &Buffer,
        pass: &Pass,
        out: u64,
    ) -> Result<()> {
        let bucket_bytes = 2 * C::BYTES;
        let kernel = |name: &str| format!("{name}_{}", C::NAME);
        let carry_list = |count: usize| {
            anyhow::Ok(CarryList {
                points: self.work(bucket_bytes * count)?,
                buckets: self.work(4 * count)?,
            })
        };
        let paired = self.pairing.in_group::<C>().applies(pass);
        let (mut sorted, mut sums) = (self.sort(pass, paired)?, None);
        if paired {
            let (entries, points) = self.add_pairs(&sorted, points)?;
            (sorted, sums) = (entries, Some(points));
        }
        let points = sums.as_ref().unwrap_or(points);
        let buckets = self.work(bucket_bytes * pass.bucket_count())?;
        self.queue.fill(&buckets, 0)?;

        let stretch = sorted.capacity().div_ceil(THREADS).clamp(MIN_STRETCH, MAX_STRETCH);
        let mut carries = carry_list(sorted.capacity().div_ceil(stretch))?;
        let grid = Grid::of(carries.count(), 128);
        // SAFETY: entries name buckets and points that exist, and each thread has a carry.
        unsafe {
            launch!(
                self.queue,
                &kernel("accumulate"),
                grid,
                buckets.address(),
                carries.view(),
                sorted.entries.address(),
                sorted.count(),
                stretch as u32,
                points.address()
            )?;
        }
        while carries.count() > 1 {
            let next = carry_list(carries.count().div_ceil(CARRIES_PER_THREAD))?;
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

        let Pass { windows, bits, .. } = *pass;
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
