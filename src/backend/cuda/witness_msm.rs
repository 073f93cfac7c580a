//! A query times a batch of witnesses: one pass for all their bits, and one MSM for their field
//! elements.

use anyhow::Result;

use super::{
    Cuda,
    layout::{self, point_bytes_mut},
    memory::Buffer,
    msm::Scalars,
    queue::{Grid, launch},
    r1cs::{GpuMask, GpuWitness},
    sort::Pass,
};
use crate::backend::{Curve, MAX_BATCH, Selection};

impl Cuda {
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
        let pass = Pass {
            digits: digits.address(),
            n,
            point_of: 0,
            windows: 1,
            sets: 1,
            bits: batch.count,
        };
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
        let wide_values = |z: &GpuWitness| {
            let (first, end) = (z.wide_ranks[words.start], z.wide_ranks[words.end]);
            Scalars {
                address: z.view.values + 32 * u64::from(first),
                count: (end - first) as usize,
            }
        };
        // The working memory serves as many scalars as the largest circuit has variables.
        let most = witnesses.iter().map(|z| wide_values(z).count).fold(1, usize::max);
        let together = (self.reserved()?.demand.size / most).max(1);
        for (sums, witnesses) in sums.chunks_mut(together).zip(witnesses.chunks(together)) {
            let sets: Vec<Scalars> = witnesses.iter().map(|z| wide_values(z)).collect();
            let point_of = self.work(4 * sets.iter().map(|set| set.count).sum::<usize>())?;
            let (grid, mut out) = (Grid::of(words.len(), 256), point_of.address());
            for (set, z) in sets.iter().zip(witnesses) {
                // SAFETY: `set.count` is the number of wide variables in those words.
                unsafe { launch!(self.queue, "wide_points", grid, out, selection, z.view.wide)? };
                out += 4 * set.count as u64;
            }
            let parts = self.pippenger::<C>(points, &sets, Some(&point_of))?;
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
        }
        Ok(sums)
    }
}
