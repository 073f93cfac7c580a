//! A query times a batch of witnesses: one pass for all their bits, memory permitting, and one MSM for
//! their field elements.

use std::{mem, ops::Range};

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, Points},
    buckets::BitSums,
    budget::Budget,
    bytes::point_bytes_mut,
    duplicates::{equal_runs, sum_bytes},
    memory::Buffer,
    msm::Scalars,
    r1cs::GpuMask,
    sort::{Pass, Sorter},
    stream::{Grid, launch},
    witness::GpuWitness,
};
use crate::{
    backend::{Curve, MAX_BATCH, Selection, last_fitting},
    r1cs::RepeatedBlock,
};

/// How often a block must come for its points to be added first. Their sums then fit any lane.
const MIN_REPEATS: usize = 8;

/// The variables at the end of a range that repeat often, from a multiple of 64, and a period.
fn repeating(z: &GpuWitness, variables: &Range<usize>) -> Option<(usize, usize)> {
    let RepeatedBlock { first_variable, period, .. } = z.repeats?;
    let first = first_variable.next_multiple_of(64).max(variables.start);
    let times = variables.end.saturating_sub(first) / period;
    // One block has too few variables to fill a GPU.
    (times >= MIN_REPEATS).then(|| (first, period * (times / 64).clamp(1, 16)))
}

/// Cuts `words` into runs of at most `most` members, given how many come `before` each word.
fn runs(words: &Range<usize>, most: usize, before: impl Fn(usize) -> usize) -> Vec<Range<usize>> {
    let (mut runs, mut start) = (Vec::new(), words.start);
    while start < words.end {
        let end = last_fitting(start + 1..=words.end, |end| before(end) - before(start) <= most);
        runs.push(start..end);
        start = end;
    }
    runs
}

impl Cuda {
    /// For each witness, the sum of those of `n` points whose variables are boolean ones.
    fn subset_sums<C: Curve>(
        &self,
        (points, n): (u64, usize),
        selection: &abi::Selection,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        let budget = self.budget::<C>(n, Sorter::Radix)?;
        let passes = witnesses.len().div_ceil(budget.pattern_bits());
        let mut sums = Vec::new();
        for witnesses in witnesses.chunks(witnesses.len().div_ceil(passes)) {
            sums.extend(self.subset_pass::<C>((points, n), selection, witnesses, budget)?);
        }
        Ok(sums)
    }

    /// As [`Self::subset_sums`], with a bucket for each pattern of the witnesses' bits.
    fn subset_pass<C: Curve>(
        &self,
        (points, n): (u64, usize),
        selection: &abi::Selection,
        witnesses: &[&GpuWitness],
        Budget { scratch_bytes, .. }: Budget,
    ) -> Result<Vec<C>> {
        let mut batch = abi::Batch { ones: [0; MAX_BATCH], count: witnesses.len() as u32 };
        for (index, witness) in witnesses.iter().enumerate() {
            batch.ones[index] = witness.view.ones;
        }
        let mut sums = vec![C::identity(); witnesses.len() + 1];
        let results = self.work(size_of_val(&sums[..]))?;
        let digits = self.work(4 * n)?;
        let grid = Grid::of((selection.end - selection.first) as usize, 256);
        // SAFETY: the selection has a variable for each of the `n` points.
        unsafe {
            launch!(self.stream, "pattern_digits", grid, digits.address(), *selection, batch)?
        };
        let pass = Pass {
            digits: digits.address(),
            n,
            point_of: 0,
            windows: 1,
            rows: 1,
            bits: batch.count,
            totals_only: false,
            scratch_bytes,
        };
        self.pace()?;
        self.sum_buckets::<C>(Points::at(points), &pass, BitSums::of(&pass, results.address()))?;
        self.stream.download(&results, point_bytes_mut(&mut sums))?;
        sums.pop();
        Ok(sums)
    }

    /// For each witness, the sum of each of `n` points times its variable, if that is wide.
    fn wide_sums<C: Curve>(
        &self,
        (points, n): (u64, usize),
        selection: &abi::Selection,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        let words = selection.first as usize / 64..(selection.end as usize).div_ceil(64);
        let places = |z: &GpuWitness| z.wide_rank(words.start)..z.wide_rank(words.end);
        let values = |z: &&GpuWitness| Scalars {
            address: z.view.values.wrapping_add(32 * places(z).start as u64),
            count: places(z).len(),
        };
        let sets: Vec<Scalars> = witnesses.iter().map(values).collect();
        let point_of = self.work(4 * sets.iter().map(|set| set.count).sum::<usize>())?;
        let (grid, mut out) = (Grid::of(words.len(), 256), point_of.address());
        for (set, z) in sets.iter().zip(witnesses) {
            // SAFETY: `set.count` is the number of wide variables in those words.
            unsafe { launch!(self.stream, "wide_points", grid, out, *selection, z.view.wide)? };
            out += 4 * set.count as u64;
        }
        let equal = equal_runs(witnesses.iter().map(|z| (&z.duplicates[..], places(z))));
        let (points, _sums) = self.add_duplicates::<C>((points, n), &point_of, &equal)?;
        let sums = self.pippenger::<C>(points, &sets, Some(&point_of), Sorter::Radix)?;
        Ok(sums.expect("the radix sort takes any digits"))
    }

    /// The sum of each point times its variable, where those repeat every `period` of them.
    fn repeated_sum<C: Curve>(
        &self,
        points: u64,
        selection: abi::Selection,
        (z, period): (&GpuWitness, usize),
    ) -> Result<C> {
        let (sums, values) = (self.work(C::BYTES * period)?, self.work(32 * period)?);
        let (kernel, grid) = (format!("add_repeats_{}", C::NAME), Grid::of_points::<C>(period));
        self.pace()?;
        // SAFETY: the selection is a period or longer, and has a point for each used variable.
        unsafe {
            launch!(
                self.stream,
                &kernel,
                grid,
                sums.address(),
                values.address(),
                period as u32,
                selection,
                z.view,
                points
            )?
        };
        self.dense_msm(&sums, &values, 0)
    }

    pub(super) fn witness_sums<C: Curve>(
        &self,
        points: &Buffer,
        Selection { used, variables, first_point }: Selection<GpuMask>,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        let mut words = variables.start / 64..variables.end.div_ceil(64);
        let point = |word: usize| {
            first_point + (used.ranks[word] - used.ranks[variables.start / 64]) as usize
        };
        let wide = |word: usize| witnesses.iter().map(|z| z.wide_rank(word)).sum::<usize>();
        assert!(point(words.end) * C::BYTES <= points.bytes());
        let address = |word: usize| points.address() + (point(word) * C::BYTES) as u64;
        let selection = |words: &Range<usize>| abi::Selection {
            used: used.view,
            first: 64 * words.start as u32,
            end: variables.end.min(64 * words.end) as u32,
        };

        let mut sums = vec![C::identity(); witnesses.len()];
        if let &[z] = witnesses
            && let Some((first, period)) = repeating(z, &variables)
        {
            let run = first / 64..mem::replace(&mut words.end, first / 64);
            sums[0] = self.repeated_sum(address(run.start), selection(&run), (z, period))?;
        }
        let most_points =
            self.chunk::<C>(point(words.end) - point(words.start), 0, Sorter::Radix)?;
        let most_wide = self.chunk::<C>(
            wide(words.end) - wide(words.start),
            4 + sum_bytes::<C>(),
            Sorter::Radix,
        )?;

        let bits = runs(&words, most_points, point).into_iter().map(|run| (run, true));
        let fields = runs(&words, most_wide, wide).into_iter().map(|run| (run, false));
        let bits = bits.filter(|_| witnesses.iter().any(|z| z.has_booleans));
        let fields = fields.filter(|(run, _)| wide(run.start) < wide(run.end));
        for (run, is_bits) in bits.chain(fields) {
            let (address, selection) = (address(run.start), selection(&run));
            let parts = match point(run.end) - point(run.start) {
                0 => continue,
                n if is_bits => self.subset_sums::<C>((address, n), &selection, witnesses)?,
                n => self.wide_sums::<C>((address, n), &selection, witnesses)?,
            };
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
        }
        Ok(sums)
    }
}
