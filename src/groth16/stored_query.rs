//! Moves a query's points from one place in a file to another, where other variables have points.

use std::{ops::Range, os::unix::fs::FileExt};

use anyhow::{Context, Result};
use group::prime::PrimeCurveAffine;
use rayon::prelude::*;

use super::key_file::Section;
use crate::{
    backend::Curve,
    r1cs::{Bits, EqualVariables, Mask},
};

/// The variables that one thread copies at a time.
const STRETCH: usize = if cfg!(test) { 50 } else { 1 << 16 };

/// A section with a point for each variable of a set, in order.
#[derive(Clone, Copy)]
pub struct StoredQuery<'a> {
    pub section: &'a Section,
    pub variables: &'a Mask,
}

impl StoredQuery<'_> {
    fn offset<C: Curve>(self, variable: usize) -> u64 {
        self.section.offset + (self.variables.rank(variable) * C::BYTES) as u64
    }

    /// The encoded points of some variables, as `to` would store them for its variables from `target`
    /// on. A variable that this query lacks, or that is not `live`, is at infinity.
    fn read<C: Curve>(
        self,
        range: Range<usize>,
        live: &Bits,
        (to, target): (Self, usize),
    ) -> Result<Vec<u8>> {
        let [start, end] = [range.start, range.end].map(|variable| self.offset::<C>(variable));
        let mut stored = vec![0; (end - start) as usize];
        self.section.file.read_exact_at(&mut stored, start)?;
        let (mut stored, infinity) = (stored.chunks(C::BYTES), C::encode(&[C::Affine::identity()]));
        let mut points = Vec::with_capacity(range.len() * C::BYTES);
        for (variable, target) in range.zip(target..) {
            let point = self.variables.bits().get(variable).then(|| stored.next()).flatten();
            if to.variables.bits().get(target) {
                points.extend_from_slice(point.filter(|_| live.get(variable)).unwrap_or(&infinity));
            }
        }
        Ok(points)
    }

    /// Gives each variable of `to` its point in this query, plus those of its copies in `equal`. Only the
    /// points of `live` variables count.
    pub fn copy<C: Curve>(self, live: &Bits, equal: &[EqualVariables], to: Self) -> Result<()> {
        let write = |first: usize, bytes: &[u8]| {
            anyhow::Ok(to.section.file.write_all_at(bytes, to.offset::<C>(first))?)
        };
        (0..live.len()).into_par_iter().step_by(STRETCH).try_for_each(|first| {
            let range = first..live.len().min(first + STRETCH);
            write(first, &self.read::<C>(range, live, (to, first))?)
        })?;

        let mut equal = equal.to_vec();
        equal.sort_by_key(|run| run.original);
        equal.par_chunk_by(|a, b| a.original == b.original).try_for_each(|copies| {
            let EqualVariables { original, len, .. } = copies[0];
            let points = |first: usize| {
                let bytes = self.read::<C>(first..first + len, live, (to, original))?;
                let points: Option<Vec<_>> = bytes.chunks(C::BYTES).map(C::decode).collect();
                points.with_context(|| {
                    format!("{} has a point that is not on the curve", self.section.path.display())
                })
            };
            let mut sums = points(original)?;
            for copy in copies {
                C::add_each(&mut sums, &points(copy.first)?);
            }
            write(original, &C::encode(&sums))
        })
    }
}
