//! Pippenger's method: scalars to digits, digits to buckets, buckets to one point a bit, and those
//! to the result on the host.

use anyhow::Result;
use blst::blst_fr;
use blstrs::Scalar;

use super::{
    Cuda, buckets,
    layout::{self, Windows, point_bytes_mut},
    memory::Buffer,
    pairs::{self, Pairing},
    queue::{Grid, launch},
    r1cs::{GpuMask, GpuWitness},
    sort::Pass,
};
use crate::backend::{Curve, MAX_BATCH, Selection};

/// Scalars are halved by their sign to 254 bits, and signed digits need one more.
const SCALAR_BITS: u32 = 255;
const MAX_WINDOWS: u32 = 64;
const MAX_WIDTH: u32 = 22;

/// The most digits that one pass over `n` points sorts. Small MSMs take many windows in a pass, to
/// fill the GPU.
fn pass_digits(n: usize) -> usize {
    n.max((MAX_WINDOWS as usize * n).min(1 << 25))
}

/// The most digits that are cut from one reading of the scalars.
fn group_digits(n: usize) -> usize {
    pass_digits(n).max(3 * n)
}

/// The most buckets that a pass over `n` points fills.
fn pass_buckets(n: usize) -> usize {
    (pass_digits(n) / 4).clamp(1 << MAX_BATCH, 1 << (MAX_WIDTH - 1))
}

/// The working memory of any MSM over at most `n` points.
pub fn working_bytes<C: Curve>(n: usize, pairing: Pairing) -> usize {
    const SMALL_BUFFERS: usize = 32 << 20;
    let (digits, buckets) =
        (pass_digits(n), buckets::working_bytes::<C>(pass_digits(n), pass_buckets(n)));
    let sorted_and_summed = match pairing.may_apply(n) {
        true => pairs::working_bytes::<C>(digits, pass_buckets(n), buckets),
        false => 16 * digits + buckets,
    };
    4 * group_digits(n) + sorted_and_summed + SMALL_BUFFERS
}

/// The windows of each group. Widths differ by at most one, so no window is nearly empty.
fn plan(n: usize, paired: bool) -> Vec<Windows> {
    // In multiplications. A bucket costs two additions of 14, and their traffic.
    let (point, bucket) = (if paired { 8 } else { 10 }, 40);
    let cost = |windows: u32| {
        let (narrow, wider) = (SCALAR_BITS / windows, SCALAR_BITS % windows);
        point * n * windows as usize + bucket * (((windows + wider) as usize) << (narrow - 1))
    };
    let fits = |windows: &u32| 1 << (SCALAR_BITS.div_ceil(*windows) - 1) <= pass_buckets(n);
    let candidates = (SCALAR_BITS.div_ceil(MAX_WIDTH)..MAX_WINDOWS).filter(fits);
    let windows = candidates.min_by_key(|&windows| cost(windows)).unwrap_or(MAX_WINDOWS);

    let (narrow, wider) = (SCALAR_BITS / windows, SCALAR_BITS % windows);
    let (mut groups, mut first_bit) = (Vec::new(), 0);
    for (width, mut left) in [(narrow, windows - wider), (narrow + 1, wider)] {
        while left > 0 {
            let per_pass = (pass_digits(n) / n).min(pass_buckets(n) >> (width - 1)) as u32;
            let count = left.min((group_digits(n) / n) as u32 / per_pass * per_pass);
            groups.push(Windows { first_bit, width, count, per_pass });
            first_bit += count * width;
            left -= count;
        }
    }
    groups
}

/// The scalars of an MSM, on the GPU.
pub struct Scalars<'a> {
    pub address: u64,
    pub count: usize,
    /// Which point each is for, if not the one of its own index.
    pub points: Option<&'a Buffer>,
}

impl Cuda {
    pub(super) fn pippenger<C: Curve>(&self, points: &Buffer, scalars: Scalars) -> Result<C> {
        let n = scalars.count;
        if n == 0 {
            return Ok(C::identity());
        }
        let groups = plan(n, self.pairing.may_apply(n));
        // A window of `width` bits gives `width` points, which land at its place among these.
        let results = self.work(SCALAR_BITS as usize * size_of::<C>())?;
        let point_of = scalars.points.map_or(0, Buffer::address);
        for windows in &groups {
            let digits = self.work(4 * n * windows.count as usize)?;
            let grid = Grid::of(n, 256);
            // SAFETY: there are `n` scalars, and `n` digits for each window.
            unsafe {
                launch!(
                    self.queue,
                    "window_digits",
                    grid,
                    digits.address(),
                    scalars.address,
                    point_of,
                    n as u32,
                    *windows
                )?;
            }
            for first in (0..windows.count).step_by(windows.per_pass as usize) {
                let pass = Pass {
                    digits: digits.address() + 4 * n as u64 * u64::from(first),
                    n,
                    point_of,
                    windows: windows.per_pass.min(windows.count - first),
                    bits: windows.width - 1,
                };
                let bit = windows.first_bit + first * windows.width;
                self.sum_buckets::<C>(
                    points,
                    &pass,
                    results.address() + u64::from(bit) * size_of::<C>() as u64,
                )?;
            }
        }
        let mut sums = vec![C::identity(); SCALAR_BITS as usize];
        self.queue.download(&results, point_bytes_mut(&mut sums))?;

        // Bucket b holds digit b + 1, so a window's sum of all counts once, with its lowest bit.
        for Windows { first_bit, width, count, .. } in groups {
            for first in (0..count).map(|window| (first_bit + window * width) as usize) {
                let all = std::mem::replace(&mut sums[first + width as usize - 1], C::identity());
                sums[first] += all;
            }
        }
        let sum = sums.iter().rfold(C::identity(), |total, sum| total.double() + sum);
        // `window_digits` says why. In Montgomery form, these limbs are 2^-256.
        Ok(if scalars.points.is_none() {
            sum * Scalar::from(blst_fr { l: [1, 0, 0, 0] })
        } else {
            sum
        })
    }

    /// For each witness, the sum of the points whose variables are boolean ones.
    fn subset_sums<C: Curve>(
        &self,
        points: &Buffer,
        selection: &layout::Selection,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        let n = points.bytes() / C::BYTES;
        let mut batch = layout::Batch { ones: [0; MAX_BATCH], count: witnesses.len() as u32 };
        for (index, witness) in witnesses.iter().enumerate() {
            batch.ones[index] = witness.view.ones;
        }
        let mut sums = vec![C::identity(); witnesses.len() + 1];
        let results = self.work(size_of_val(&sums[..]))?;
        let digits = self.work(4 * n)?;
        let grid = Grid::of((selection.end - selection.first) as usize, 256);
        // SAFETY: the selection has a variable for each of the `n` points.
        unsafe {
            launch!(self.queue, "pattern_digits", grid, digits.address(), *selection, batch)?
        };
        let pass = Pass { digits: digits.address(), n, point_of: 0, windows: 1, bits: batch.count };
        self.sum_buckets::<C>(points, &pass, results.address())?;
        self.queue.download(&results, point_bytes_mut(&mut sums))?;
        sums.pop();
        Ok(sums)
    }

    pub(super) fn witness_sums<C: Curve>(
        &self,
        points: &Buffer,
        Selection { used, variables }: Selection<GpuMask>,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        let selection = layout::Selection {
            used: used.view,
            first: variables.start as u32,
            end: variables.end as u32,
        };
        let words = variables.start / 64..variables.end.div_ceil(64);
        let mut sums = self.subset_sums::<C>(points, &selection, witnesses)?;
        for (sum, witness) in sums.iter_mut().zip(witnesses) {
            let first = witness.wide_ranks[words.start];
            let count = (witness.wide_ranks[words.end] - first) as usize;
            let point_of = self.work(4 * count)?;
            let grid = Grid::of(words.len(), 256);
            // SAFETY: `count` is the number of wide variables in those words.
            unsafe {
                launch!(
                    self.queue,
                    "wide_points",
                    grid,
                    point_of.address(),
                    selection,
                    witness.view.wide
                )?
            };
            let address = witness.view.values + 32 * u64::from(first);
            *sum +=
                self.pippenger::<C>(points, Scalars { address, count, points: Some(&point_of) })?;
        }
        Ok(sums)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plan_covers_the_scalar_within_its_memory() {
        for n in (0..=28).flat_map(|log| [1 << log, (3 << log) / 2 + 1]) {
            let mut bit = 0;
            for windows in plan(n, n % 2 == 0) {
                assert_eq!(windows.first_bit, bit);
                assert!(windows.count as usize * n <= group_digits(n));
                assert!(windows.per_pass as usize * n <= pass_digits(n));
                assert!((windows.per_pass as usize) << (windows.width - 1) <= pass_buckets(n));
                bit += windows.count * windows.width;
            }
            assert_eq!(bit, SCALAR_BITS);
        }
    }
}
