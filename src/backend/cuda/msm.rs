//! Pippenger's method: scalars to digits, digits to buckets, buckets to one point a bit, and those
//! to the result on the host.

use anyhow::{Context, Result, ensure};
use blst::blst_fr;
use blstrs::Scalar;
use rayon::prelude::*;

use super::{
    Cuda,
    abi::{self, Points, Windows},
    buckets::BitSums,
    budget::Budget,
    bytes::point_bytes_mut,
    memory::{ALIGN, Buffer},
    plan::{SCALAR_BITS, plan},
    queue::{Grid, Queue, launch},
    sort::Pass,
};
use crate::backend::{Curve, MAX_BATCH};

/// The scalars of an MSM, on the GPU.
pub struct Scalars {
    pub address: u64,
    pub count: usize,
}

/// MSMs that share their passes.
pub struct Msms<'a> {
    pub points: Points,
    sets: &'a [Scalars],
    /// The address of the point of every scalar, set after set, or zero for that of its own index.
    point_of: u64,
    /// The scalars of all the sets.
    pub n: usize,
    pub budget: Budget,
    /// A window of `width` bits gives each set `width` points, at its first bit's place among these.
    results: &'a Buffer,
}

impl Msms<'_> {
    /// Writes, for each window, the `n` digits of all the sets.
    pub fn cut(&self, queue: &Queue, windows: Windows, digits: &Buffer) -> Result<()> {
        assert!(4 * self.n * windows.count as usize <= digits.bytes());
        let mut offset = 0;
        for (index, &Scalars { address, count }) in self.sets.iter().enumerate() {
            let set = abi::ScalarSet {
                scalars: address,
                points: if self.point_of == 0 { 0 } else { self.point_of + offset },
                count: count as u32,
                stride: self.n as u32,
                index: index as u32,
                sets: self.sets.len() as u32,
            };
            let (grid, out) = (Grid::of(count, 256), digits.address() + offset);
            // SAFETY: the sets have `n` scalars in all, and each window has that many digits.
            unsafe { launch!(queue, "window_digits", grid, out, set, windows)? };
            offset += 4 * count as u64;
        }
        Ok(())
    }

    /// The pass that starts with window `first` of a group, and the place for its results.
    pub fn pass(&self, windows: Windows, first: u32, digits: &Buffer) -> (Pass, BitSums) {
        let count = windows.per_pass.min(windows.count - first);
        let pass = Pass {
            digits: digits.address() + 4 * self.n as u64 * u64::from(first),
            n: self.n,
            point_of: self.point_of,
            windows: count,
            rows: count * self.sets.len() as u32,
            bits: windows.width - 1,
            totals_only: true,
            scratch_bytes: self.budget.scratch_bytes,
        };
        let bit_bytes = self.results.bytes() as u64 / u64::from(SCALAR_BITS);
        let offset = bit_bytes * u64::from(windows.first_bit + first * windows.width);
        (pass, BitSums::of(&pass, self.results.address() + offset))
    }
}

/// One MSM's result, from the points that `sum_buckets` left for `sets` of them.
fn total<C: Curve>(groups: &[Windows], results: &[C], set: usize, sets: usize) -> C {
    let mut total = C::identity();
    for &Windows { first_bit, width, count, .. } in groups.iter().rev() {
        for window in (0..count).rev() {
            let (first, width) = ((first_bit + window * width) as usize, width as usize);
            let (all, by_bit) = results[first * sets + set * width..][..width]
                .split_last()
                .expect("a window has bits");
            // Bucket b holds digit b + 1, so the sum of all counts once, with the lowest bit.
            total = by_bit.iter().rfold(total.double(), |total, sum| total.double() + sum) + all;
        }
    }
    total
}

impl Cuda {
    pub(super) fn budget<C: Curve>(&self, n: usize) -> Result<Budget> {
        Budget::within::<C>(n, self.reserved()?.work.tail(), self.card.chaining)
            .context("an MSM does not fit the memory reserved on the GPU")
    }

    /// The most of `n` scalars that one MSM has room for, if each needs `extra` bytes besides. That
    /// is all of them, or at least a word of each witness of a batch.
    pub(super) fn chunk<C: Curve>(&self, n: usize, extra: usize) -> Result<usize> {
        // Rounding may add to the extra bytes.
        let free = self.reserved()?.work.tail().saturating_sub(ALIGN);
        let most = Budget::most::<C>(n, extra, free, self.card.chaining);
        ensure!(most >= n.min(64 * MAX_BATCH), "no MSM fits the memory reserved on the GPU");
        Ok(most.max(1))
    }

    /// As [`Backend::msm`](crate::backend::Backend::msm), in equal chunks.
    pub(super) fn dense_msm<C: Curve>(
        &self,
        points: &Buffer,
        scalars: &Buffer,
        first: usize,
    ) -> Result<C> {
        let n = points.bytes() / C::BYTES;
        assert!(32 * (first + n) <= scalars.bytes());
        let chunks = n.div_ceil(self.chunk::<C>(n, 0)?);
        let sum = |chunk: usize| {
            let (start, end) = (chunk * n / chunks, (chunk + 1) * n / chunks);
            let address = scalars.address() + 32 * (first + start) as u64;
            let points = Points::at(points.address() + (start * C::BYTES) as u64);
            Ok(self.pippenger::<C>(points, &[Scalars { address, count: end - start }], None)?[0])
        };
        (0..chunks).map(sum).sum()
    }

    /// An MSM for each of `sets`. They share their passes, so that small ones fill the GPU.
    /// `point_of` has the point of every scalar, set after set, if not the one of its own index.
    pub(super) fn pippenger<C: Curve>(
        &self,
        points: Points,
        sets: &[Scalars],
        point_of: Option<&Buffer>,
    ) -> Result<Vec<C>> {
        assert!(point_of.is_some() || sets.len() == 1);
        let n: usize = sets.iter().map(|set| set.count).sum();
        if n == 0 {
            return Ok(vec![C::identity(); sets.len()]);
        }
        let budget = self.budget::<C>(n)?;
        let groups = plan(n, sets.len(), budget);
        let results = self.work(SCALAR_BITS as usize * sets.len() * size_of::<C>())?;
        let msms = Msms {
            points,
            sets,
            point_of: point_of.map_or(0, Buffer::address),
            n,
            budget,
            results: &results,
        };
        if budget.overlapped {
            self.overlap_passes::<C>(&msms, &groups)?;
        } else {
            groups.iter().try_for_each(|&windows| self.sum_group::<C>(&msms, windows))?;
        }
        let mut sums = vec![C::identity(); SCALAR_BITS as usize * sets.len()];
        self.queue.download(&results, point_bytes_mut(&mut sums))?;

        // `window_digits` says why. In Montgomery form, these limbs are 2^-256.
        let scale = point_of.is_none().then(|| Scalar::from(blst_fr { l: [1, 0, 0, 0] }));
        let totals =
            (0..sets.len()).into_par_iter().map(|set| total(&groups, &sums, set, sets.len()));
        Ok(totals.map(|total| scale.map_or(total, |scale| total * scale)).collect())
    }

    fn sum_group<C: Curve>(&self, msms: &Msms, windows: Windows) -> Result<()> {
        let digits = self.work(4 * msms.n * windows.count as usize)?;
        msms.cut(&self.queue, windows, &digits)?;
        (0..windows.count).step_by(windows.per_pass as usize).try_for_each(|first| {
            let (pass, out) = msms.pass(windows, first, &digits);
            self.pace()?;
            self.sum_buckets::<C>(msms.points, &pass, out)
        })
    }
}
