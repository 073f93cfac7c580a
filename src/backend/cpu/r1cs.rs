//! Matrices and queries times a witness, on the CPU.

use std::{mem, ops::Range};

use blstrs::Scalar;
use ff::Field;
use rayon::prelude::*;

use super::{STRETCH, msm};
use crate::{
    backend::Curve,
    r1cs::{Mask, Matrices, Side, Unpacked},
};

impl Unpacked {
    fn is_one(&self, variable: usize) -> bool {
        self.ones.get(variable - self.first)
    }

    fn wide(&self, variable: usize) -> Option<Scalar> {
        let index = variable - self.first;
        self.wide.bits().get(index).then(|| self.values[self.wide.rank(index)])
    }

    /// One matrix times the witness, in the order of the rows and padded to the domain.
    pub fn rows(&self, matrices: &Matrices, side: Side) -> Vec<Scalar> {
        let mut rows = vec![Scalar::ZERO; matrices.domain()];
        let set = |_, value: Scalar, out: &mut Scalar| *out = value;
        self.each_row(self, (matrices, side), 0, &mut rows[..matrices.rows], set);
        rows
    }

    /// Gives `visit` the number and the value of each row from `first`, with its element of `out`.
    pub(super) fn each_row(
        &self,
        head: &Self,
        (matrices, side): (&Matrices, Side),
        first: usize,
        mut out: &mut [Scalar],
        visit: impl Fn(usize, Scalar, &mut Scalar) + Sync,
    ) {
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
                    let z = if variable < matrices.head() { head } else { self };
                    let coefficient = &matrices.coefficients[term.coefficient as usize];
                    if z.is_one(variable) {
                        sum += coefficient;
                    } else if let Some(value) = z.wide(variable) {
                        sum += value * coefficient;
                    }
                }
                visit(row, sum, out);
            });
        });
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
