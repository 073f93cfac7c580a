//! Pippenger's method: scalars to digits, digits to buckets, buckets to one point a bit, and those
//! to the result on the host.

use anyhow::{Context, Result, ensure};
use blst::blst_fr;
use blstrs::Scalar;
use rayon::prelude::*;

use super::{
    Cuda,
    abi::{self, Windows},
    budget::{Budget, MAX_WIDTH, MAX_WINDOWS},
    bytes::point_bytes_mut,
    memory::{ALIGN, Buffer},
    queue::{Grid, launch},
    sort::Pass,
};
use crate::backend::{Curve, MAX_BATCH};

/// Scalars are halved by their sign to 254 bits, and signed digits need one more.
const SCALAR_BITS: u32 = 255;

/// The windows of each group, for `n` scalars in all of `sets` MSMs. Widths differ by at most one, so
/// no window is nearly empty.
fn plan(n: usize, sets: usize, budget: Budget) -> Vec<Windows> {
    // In multiplications. A bucket costs two additions of 14 and their traffic.
    let (point, bucket) = (if budget.scratch_bytes > 0 { 7 } else { 10 }, 48);
    let cost = |windows: u32| {
        let (narrow, wider) = (SCALAR_BITS / windows, SCALAR_BITS % windows);
        point * n * windows as usize
            + bucket * sets * (((windows + wider) as usize) << (narrow - 1))
    };
    let fits = |windows: &u32| sets << (SCALAR_BITS.div_ceil(*windows) - 1) <= budget.buckets;
    let candidates = (SCALAR_BITS.div_ceil(MAX_WIDTH)..MAX_WINDOWS).filter(fits);
    let windows = candidates.min_by_key(|&windows| cost(windows)).unwrap_or(MAX_WINDOWS);

    let (narrow, wider) = (SCALAR_BITS / windows, SCALAR_BITS % windows);
    let (mut groups, mut first_bit) = (Vec::new(), 0);
    for (width, mut left) in [(narrow, windows - wider), (narrow + 1, wider)] {
        while left > 0 {
            let per_pass =
                (budget.pass_digits / n).min((budget.buckets / sets) >> (width - 1)) as u32;
            let count = left.min((budget.group_digits / n) as u32 / per_pass * per_pass);
            groups.push(Windows { first_bit, width, count, per_pass });
            first_bit += count * width;
            left -= count;
        }
    }
    groups
}

/// The scalars of an MSM, on the GPU.
pub struct Scalars {
    pub address: u64,
    pub count: usize,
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
            let points = points.address() + (start * C::BYTES) as u64;
            Ok(self.pippenger::<C>(points, &[Scalars { address, count: end - start }], None)?[0])
        };
        (0..chunks).map(sum).sum()
    }

    /// An MSM for each of `sets`. They share their passes, so that small ones fill the GPU.
    /// `point_of` has the point of every scalar, set after set, if not the one of its own index.
    pub(super) fn pippenger<C: Curve>(
        &self,
        points: u64,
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
        // A window of `width` bits gives each set `width` points, at its place among these.
        let bit_bytes = sets.len() * size_of::<C>();
        let results = self.work(SCALAR_BITS as usize * bit_bytes)?;
        for windows in &groups {
            let digits = self.digits(sets, point_of, n, *windows)?;
            for first in (0..windows.count).step_by(windows.per_pass as usize) {
                let pass = Pass {
                    digits: digits.address() + 4 * n as u64 * u64::from(first),
                    n,
                    point_of: point_of.map_or(0, Buffer::address),
                    windows: windows.per_pass.min(windows.count - first),
                    sets: sets.len() as u32,
                    bits: windows.width - 1,
                    scratch_bytes: budget.scratch_bytes,
                };
                let bit = u64::from(windows.first_bit + first * windows.width);
                self.sum_buckets::<C>(points, &pass, results.address() + bit * bit_bytes as u64)?;
            }
        }
        let mut sums = vec![C::identity(); SCALAR_BITS as usize * sets.len()];
        self.queue.download(&results, point_bytes_mut(&mut sums))?;

        // `window_digits` says why. In Montgomery form, these limbs are 2^-256.
        let scale = point_of.is_none().then(|| Scalar::from(blst_fr { l: [1, 0, 0, 0] }));
        let totals =
            (0..sets.len()).into_par_iter().map(|set| total(&groups, &sums, set, sets.len()));
        Ok(totals.map(|total| scale.map_or(total, |scale| total * scale)).collect())
    }

    /// For each window, the `n` digits of all the sets.
    fn digits(
        &self,
        sets: &[Scalars],
        point_of: Option<&Buffer>,
        n: usize,
        windows: Windows,
    ) -> Result<Buffer> {
        let (digits, mut offset) = (self.work(4 * n * windows.count as usize)?, 0);
        for (index, &Scalars { address, count }) in sets.iter().enumerate() {
            let set = abi::ScalarSet {
                scalars: address,
                points: point_of.map_or(0, |points| points.address() + offset),
                count: count as u32,
                stride: n as u32,
                index: index as u32,
                sets: sets.len() as u32,
            };
            // SAFETY: the sets have `n` scalars in all, and each window has that many digits.
            unsafe {
                launch!(
                    self.queue,
                    "window_digits",
                    Grid::of(count, 256),
                    digits.address() + offset,
                    set,
                    windows
                )?
            };
            offset += 4 * count as u64;
        }
        Ok(digits)
    }
}

#[cfg(test)]
mod tests {
    use blstrs::G1Projective;

    use super::*;
    use crate::backend::cuda::chains::Chaining;

    #[test]
    fn every_plan_covers_the_scalar_within_its_memory() {
        let sizes = (0..=28).flat_map(|log| [1 << log, (3 << log) / 2 + 1]);
        for (n, sets) in sizes.flat_map(|n| [(n, 1), (n, MAX_BATCH)]) {
            let (mut bit, free) = (0, (8 << 20) + if n % 2 == 0 { 80 * n } else { 4000 * n });
            let budget = Budget::within::<G1Projective>(n, free, Chaining::WhenLarge).unwrap();
            for windows in plan(n, sets, budget) {
                assert_eq!(windows.first_bit, bit);
                assert!(windows.count as usize * n <= budget.group_digits);
                assert!(windows.per_pass as usize * n <= budget.pass_digits);
                assert!(
                    (windows.per_pass as usize * sets) << (windows.width - 1) <= budget.buckets
                );
                bit += windows.count * windows.width;
            }
            assert_eq!(bit, SCALAR_BITS);
        }
    }
}
