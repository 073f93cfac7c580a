//! Matrices and queries times a witness, on the CPU.

use std::{mem, ops::Range};

use blstrs::Scalar;
use ff::Field;
use rayon::prelude::*;

use super::{STRETCH, msm};
use crate::{
    backend::Curve,
    r1cs::{Baseline, Mask, Matrices, Side, Unpacked},
};

/// One matrix times a witness, less any baseline.
pub struct Product<'a> {
    pub matrices: &'a Matrices,
    pub side: Side,
    /// The witness's [head](Matrices::head), and its other variables.
    pub head: &'a Unpacked,
    pub z: &'a Unpacked,
    pub baseline: Option<&'a Baseline>,
}

impl Product<'_> {
    /// In the order of the rows, and padded to the domain.
    pub fn rows(&self) -> Vec<Scalar> {
        let mut rows = Vec::new();
        rayon::iter::repeat_n(Scalar::ZERO, self.matrices.domain()).collect_into_vec(&mut rows);
        self.each_row(0, &mut rows[..self.matrices.rows], |_, value, out| *out = value);
        rows
    }

    /// Gives `visit` the number and the value of each row from `first`, with its element of `out`.
    pub fn each_row(
        &self,
        first: usize,
        mut out: &mut [Scalar],
        visit: impl Fn(usize, Scalar, &mut Scalar) + Sync,
    ) {
        let Self { matrices, side, head, z, baseline } = *self;
        let (end, mut tasks) = (first + out.len(), Vec::new());
        for (template, instance) in matrices.instances() {
            let (sparse, start) = (template.side(side), instance.first_row as usize);
            let rows = start.max(first)..end.min(start + sparse.rows());
            let own;
            (own, out) = mem::take(&mut out).split_at_mut(rows.len());
            tasks.push((sparse, instance, rows, own));
        }
        tasks.into_par_iter().for_each(|(sparse, instance, rows, own)| {
            own.par_iter_mut().zip(rows).with_min_len(STRETCH).for_each(|(out, row)| {
                let mut sum = Scalar::ZERO;
                for &term in sparse.row(row - instance.first_row as usize) {
                    let variable = matrices.variable(instance, term);
                    let z = if variable < matrices.head() { head } else { z };
                    let coefficient = &matrices.coefficients[term.coefficient as usize];
                    if let Some(addend) = z.times(variable, coefficient) {
                        sum += addend;
                    }
                    if let Some(addend) =
                        baseline.and_then(|at| at.values.times(variable, coefficient))
                    {
                        sum -= addend;
                    }
                }
                visit(row, sum, out);
            });
        });
    }
}

impl Unpacked {
    /// A variable times a coefficient, unless the variable is a bit that is zero.
    fn times(&self, variable: usize, coefficient: &Scalar) -> Option<Scalar> {
        match self.is_one(variable) {
            true => Some(*coefficient),
            false => self.wide(variable).map(|value| value * coefficient),
        }
    }

    /// One matrix times the witness, in the order of the rows and padded to the domain.
    pub fn rows(&self, matrices: &Matrices, side: Side) -> Vec<Scalar> {
        Product { matrices, side, head: self, z: self, baseline: None }.rows()
    }

    /// `points` starts with that of the first of the `variables` that is in `used`.
    pub(super) fn msm<C: Curve>(
        &self,
        points: &[C::Affine],
        used: &Mask,
        variables: Range<usize>,
    ) -> C {
        let first = used.rank(variables.start);
        let point = |variable: usize| points[used.rank(variable) - first];
        let selected =
            variables.clone().into_par_iter().filter(|&variable| used.bits().get(variable));
        let (wide_points, scalars): (Vec<_>, Vec<_>) = selected
            .filter_map(|variable| self.wide(variable).map(|s| (point(variable), s)))
            .unzip();
        let ones = variables.clone().into_par_iter().step_by(STRETCH).map(|start| {
            let stretch = start..variables.end.min(start + STRETCH);
            let chosen =
                stretch.filter(|&variable| self.is_one(variable) && used.bits().get(variable));
            C::sum_affine(&chosen.map(point).collect::<Vec<_>>())
        });
        ones.sum::<C>() + msm::msm::<C>(&wide_points, &scalars)
    }
}
