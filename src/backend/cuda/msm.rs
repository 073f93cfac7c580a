//! Pippenger's method: scalars to digits, digits to buckets, buckets to one point a bit, and those
//! to the result on the host.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use blst::blst_fr;
use blstrs::Scalar;
use rayon::prelude::*;
use tracing::debug;

use super::{
    Cuda,
    abi::{self, Points, Windows},
    buckets::BitSums,
    budget::Budget,
    bytes::point_bytes_mut,
    memory::{ALIGN, Buffer},
    plan::{SCALAR_BITS, plan},
    sort::{List, ListSize, Pass, Sorted, Sorter, radix_sort},
    stream::{Grid, Stream, launch},
    tile_sort::{self, TileSort},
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
    /// A word that the tile sort sets if the digits are not evenly spread.
    crowded: &'a Buffer,
}

pub struct SortedPass {
    pub pass: Pass,
    pub sorted: Sorted,
    /// The place for its results.
    pub out: BitSums,
}

impl Msms<'_> {
    /// Writes, for each window, the `n` digits of all the sets.
    pub fn cut(&self, stream: &Stream, windows: Windows, digits: &List) -> Result<()> {
        if self.budget.sorter == Sorter::Tiles {
            return TileSort::new(self.n, windows.width).cut(
                stream,
                &self.sets[0],
                windows,
                digits,
            );
        }
        let digits = &digits.entries;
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
            unsafe { launch!(stream, "window_digits", grid, out, set, windows)? };
            offset += 4 * count as u64;
        }
        Ok(())
    }

    /// Sorts into `out` the pass that starts with window `first` of a group.
    pub fn sort(
        &self,
        stream: &Stream,
        (windows, first, digits): (Windows, u32, &List),
        [out, spare]: [&List; 2],
    ) -> Result<SortedPass> {
        let count = windows.per_pass.min(windows.count - first);
        let pass = Pass {
            digits: digits.entries.address() + 4 * self.n as u64 * u64::from(first),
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
        let sorted = match self.budget.sorter {
            Sorter::Radix => radix_sort(stream, &pass, out, spare)?,
            Sorter::Tiles => {
                let (sort, tiles) =
                    (TileSort::new(self.n, windows.width), (digits, first..first + count));
                sort.merge(stream, tiles, [out, spare], self.crowded)?
            }
        };
        Ok(SortedPass { pass, sorted, out: BitSums::of(&pass, self.results.address() + offset) })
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
    pub(super) fn budget<C: Curve>(&self, n: usize, sorter: Sorter) -> Result<Budget> {
        Budget::within::<C>(n, self.reserved()?.work.tail(), (sorter, self.chaining::<C>()))
            .context("an MSM does not fit the memory reserved on the GPU")
    }

    /// The most of `n` scalars that one MSM has room for, if each needs `extra` bytes besides. That
    /// is all of them, or at least a word of each witness of a batch.
    pub(super) fn chunk<C: Curve>(&self, n: usize, extra: usize, sorter: Sorter) -> Result<usize> {
        // Rounding may add to the extra bytes.
        let free = self.reserved()?.work.tail().saturating_sub(ALIGN);
        let n = if sorter == Sorter::Tiles { n.min(tile_sort::MOST_SCALARS) } else { n };
        let most = Budget::most::<C>(n, extra, free, (sorter, self.chaining::<C>()));
        ensure!(most >= n.min(64 * MAX_BATCH), "no MSM fits the memory reserved on the GPU");
        Ok(most.max(1))
    }

    /// As [`LaneBackend::msm`](crate::backend::LaneBackend::msm).
    pub(super) fn dense_msm<C: Curve>(
        &self,
        points: &Buffer,
        scalars: &Buffer,
        first: usize,
    ) -> Result<C> {
        let n = points.bytes() / C::BYTES;
        assert!(32 * (first + n) <= scalars.bytes());
        self.dense_chunks(
            (points.address(), scalars.address() + 32 * first as u64),
            0..n,
            Sorter::Tiles,
        )
    }

    /// The MSM over a `range` of the points and scalars at these addresses, in equal chunks. A chunk
    /// that is too crowded for the tile sort starts again with the radix sort.
    fn dense_chunks<C: Curve>(
        &self,
        (points, scalars): (u64, u64),
        range: Range<usize>,
        sorter: Sorter,
    ) -> Result<C> {
        let n = range.len();
        let chunks = n.div_ceil(self.chunk::<C>(n, 0, sorter)?);
        let sum = |chunk: usize| {
            let [start, end] = [chunk, chunk + 1].map(|chunk| range.start + chunk * n / chunks);
            let set = Scalars { address: scalars + 32 * start as u64, count: end - start };
            let first_point = Points::at(points + (start * C::BYTES) as u64);
            match self.pippenger::<C>(first_point, &[set], None, sorter)? {
                Some(sums) => Ok(sums[0]),
                None => {
                    debug!("an MSM of {} unevenly spread scalars starts again", end - start);
                    self.dense_chunks((points, scalars), start..end, Sorter::Radix)
                }
            }
        };
        (0..chunks).map(sum).sum()
    }

    /// An MSM for each of `sets`. They share their passes, so that small ones fill the GPU.
    /// `point_of` has the point of every scalar, set after set, if not the one of its own index.
    /// There is no result if the digits are too crowded for the `sorter`.
    pub(super) fn pippenger<C: Curve>(
        &self,
        points: Points,
        sets: &[Scalars],
        point_of: Option<&Buffer>,
        sorter: Sorter,
    ) -> Result<Option<Vec<C>>> {
        assert!(if point_of.is_some() { sorter == Sorter::Radix } else { sets.len() == 1 });
        let n: usize = sets.iter().map(|set| set.count).sum();
        if n == 0 {
            return Ok(Some(vec![C::identity(); sets.len()]));
        }
        let budget = self.budget::<C>(n, sorter)?;
        let groups = plan(n, sets.len(), budget);
        let results = self.work(SCALAR_BITS as usize * sets.len() * size_of::<C>())?;
        let crowded = self.work(4)?;
        self.stream.fill(&crowded, 0)?;
        let msms = Msms {
            points,
            sets,
            point_of: point_of.map_or(0, Buffer::address),
            n,
            budget,
            results: &results,
            crowded: &crowded,
        };
        if budget.overlapped {
            self.overlap_passes::<C>(&msms, &groups)?;
        } else {
            groups.iter().try_for_each(|&windows| self.sum_group::<C>(&msms, windows))?;
        }
        let mut is_crowded = [0; 4];
        self.stream.download(&crowded, &mut is_crowded)?;
        if is_crowded != [0; 4] {
            return Ok(None);
        }
        let mut sums = vec![C::identity(); SCALAR_BITS as usize * sets.len()];
        self.stream.download(&results, point_bytes_mut(&mut sums))?;

        // `window_digits` says why. In Montgomery form, these limbs are 2^-256.
        let scale = point_of.is_none().then(|| Scalar::from(blst_fr { l: [1, 0, 0, 0] }));
        let totals =
            (0..sets.len()).into_par_iter().map(|set| total(&groups, &sums, set, sets.len()));
        Ok(Some(totals.map(|total| scale.map_or(total, |scale| total * scale)).collect()))
    }

    fn sum_group<C: Curve>(&self, msms: &Msms, windows: Windows) -> Result<()> {
        let sorter = msms.budget.sorter;
        let digits = self.list(sorter.cut(msms.n * windows.count as usize))?;
        msms.cut(&self.stream, windows, &digits)?;
        (0..windows.count).step_by(windows.per_pass as usize).try_for_each(|first| {
            self.pace()?;
            let count = windows.per_pass.min(windows.count - first) as usize;
            let (most, buckets) =
                (count * msms.n, (count * msms.sets.len()) << (windows.width - 1));
            // What outlives the sort is allocated first, so that the rest leaves one gap.
            let list = self.list(ListSize::sorted(most, buckets))?;
            let spare = self.list(sorter.spare(most, buckets))?;
            let SortedPass { pass, sorted, out } =
                msms.sort(&self.stream, (windows, first, &digits), [&list, &spare])?;
            drop(spare);
            self.sum_sorted::<C>((sorted, msms.points), &pass, out)
        })
    }
}
