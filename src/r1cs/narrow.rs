//! The rows whose values fit a byte, as nearly all of a hash's do.

use blstrs::Scalar;
use rayon::prelude::*;

use super::{Bits, Mask, Matrices, Side, Term, matrices::Template};

/// The rows of one matrix that have only bits, with coefficients whose sizes add up to at most 127. A
/// witness and a baseline then differ by no more than that in such a row.
pub struct NarrowRows {
    /// For each template, those of its rows that are narrow in every instance.
    pub of_templates: Vec<Bits>,
    /// The circuit's other rows, over the whole domain.
    pub wide: Mask,
}

/// The integer that a coefficient is, if a narrow row can have it.
pub fn narrow_coefficient(coefficient: &Scalar) -> Option<i8> {
    let small = |value: Scalar| match value.to_bytes_le() {
        [low, high @ ..] if high == [0; 31] => i8::try_from(low).ok(),
        _ => None,
    };
    small(*coefficient).or_else(|| Some(-small(-coefficient)?))
}

impl Matrices {
    /// `wide` has the variables that are not bits.
    pub fn narrow_rows(&self, side: Side, wide: &Bits) -> NarrowRows {
        let integers: Vec<_> = self.coefficients.iter().map(narrow_coefficient).collect();
        let classify = |template: &Template| {
            let (sparse, own) = (template.side(side), template.own_in_any_instance(wide));
            let size = |&term: &Term| {
                let is_wide = match term.own() {
                    Some(offset) => own.get(offset),
                    None => template.instances.iter().any(|at| wide.get(self.variable(at, term))),
                };
                let integer = integers[term.coefficient as usize].filter(|_| !is_wide)?;
                Some(u32::from(integer.unsigned_abs()))
            };
            let mut narrow = Bits::default();
            for row in 0..sparse.rows() {
                let total: Option<u32> = sparse.row(row).iter().map(size).sum();
                narrow.push(total.is_some_and(|total| total <= i8::MAX as u32).into(), 1);
            }
            narrow
        };
        let of_templates: Vec<Bits> = self.templates.par_iter().map(classify).collect();

        let mut wide = Bits::zeros(self.domain());
        for (template, narrow) in self.templates.iter().zip(&of_templates) {
            for row in (0..narrow.len()).filter(|&row| !narrow.get(row)) {
                template.instances.iter().for_each(|at| wide.set(at.first_row as usize + row));
            }
        }
        NarrowRows { of_templates, wide: wide.into() }
    }
}
