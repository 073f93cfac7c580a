//! What follows from a circuit's linear rows, which say `a * 1 = c`.
//!
//! A hash has many: SHA-256 packs its additions into them, and Poseidon gives the input of each
//! S-box a variable through one.

use std::ops::RangeInclusive;

use blstrs::Scalar;
use ff::Field;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{
    Bits, Instance, Matrices, Side, Sparse, Term,
    matrices::Template,
    sboxes::{Limbs, limbs},
};

/// A query of a key, which has a point for each variable that it uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Query {
    /// It uses the variables of matrix A.
    A,
    /// It uses every variable.
    L,
}

/// How a query does without some variables, by solving a linear row for each of them.
pub struct Elimination {
    /// Matrix A of these has a row for each variable. That of an eliminated variable gives it in
    /// terms of others, and the rest are empty. So the transpose times the query's points is what the
    /// kept variables' points gain.
    pub substitution: Matrices,
    pub kept: Bits,
}

/// A linear row, and the term of an instance's own variable that it is solved for.
struct Pivot {
    row: usize,
    side: Side,
    term: Term,
}

impl Pivot {
    fn offset(&self) -> usize {
        self.term.own().expect("a pivot is an instance's own variable")
    }
}

/// A table of coefficients that grows.
#[derive(Default)]
struct Coefficients {
    values: Vec<Scalar>,
    places: FxHashMap<Limbs, u32>,
}

impl Coefficients {
    fn place(&mut self, value: Scalar) -> u32 {
        *self.places.entry(limbs(value)).or_insert_with(|| {
            self.values.push(value);
            self.values.len() as u32 - 1
        })
    }
}

fn own(terms: &[Term]) -> impl Iterator<Item = usize> {
    terms.iter().filter_map(|term| term.own())
}

impl Matrices {
    fn coefficient(&self, term: Term) -> Scalar {
        self.coefficients[term.coefficient as usize]
    }

    fn is_linear(&self, template: &Template, row: usize) -> bool {
        let &[term] = template.side(Side::B).row(row) else { return false };
        let is_one = |instance: &Instance| self.variable(instance, term) == 0;
        template.instances.iter().all(is_one) && self.coefficient(term) == Scalar::ONE
    }

    /// A row of A, or that of C if the row is linear and C's is shorter.
    fn shortened_row<'a>(&self, template: &'a Template, row: usize) -> &'a [Term] {
        let [a, c] = [Side::A, Side::C].map(|side| template.side(side).row(row));
        if c.len() < a.len() && self.is_linear(template, row) { c } else { a }
    }

    /// Matrices that give the same a and b for any witness that satisfies the circuit, with far fewer
    /// terms in A. Their C is empty.
    ///
    /// A [baseline](super::Baseline) need not satisfy the circuit, so its rows depend on this rule,
    /// which is therefore part of a derived key's format.
    pub fn shortened(&self) -> Self {
        let shorten = |template: &Template| {
            let rows = 0..template.side(Side::A).rows();
            let a = rows.map(|row| self.shortened_row(template, row)).collect();
            Template {
                sides: [a, template.side(Side::B).clone(), Sparse::default()],
                variables: template.variables,
                instances: template.instances.clone(),
            }
        };
        Self {
            templates: self.templates.par_iter().map(shorten).collect(),
            ports: self.ports.clone(),
            coefficients: self.coefficients.clone(),
            ..*self
        }
    }

    /// The rows to solve, such that no pivot is in another of them. No pivot is among `shared`, the
    /// own variables that other instances read.
    ///
    /// For query A, the best pivot is a variable that matrix A has in this row alone. Its point is then
    /// a multiple of the row's Lagrange polynomial, so eliminating it puts c in the place of a, and
    /// takes every such variable of the row out of the query. The other pivots are the variables that
    /// a row defines, by having nothing else in c.
    fn pivots(&self, template: &Template, shared: &Bits, query: Query) -> Vec<Pivot> {
        let mut terms_in_a = vec![0u8; template.variables];
        for offset in own(&template.side(Side::A).terms) {
            terms_in_a[offset] = terms_in_a[offset].saturating_add(1);
        }
        let (mut read, mut solved) = (shared.clone(), Bits::zeros(template.variables));
        let mut pivots = Vec::new();
        for row in (0..template.side(Side::A).rows()).filter(|&row| self.is_linear(template, row)) {
            let [a, c] = [Side::A, Side::C].map(|side| template.side(side).row(row));
            let is_free = |term: &Term, uses: RangeInclusive<u8>, other_side: &[Term]| {
                term.own().is_some_and(|offset| {
                    uses.contains(&terms_in_a[offset])
                        && !read.get(offset)
                        && own(other_side).all(|other| other != offset)
                })
            };
            let lone = (a.iter().filter(|_| query == Query::A && c.len() < a.len()))
                .find(|term| is_free(term, 1..=1, c));
            let least_uses = u8::from(query == Query::A);
            let defined =
                c.first().filter(|term| c.len() == 1 && is_free(term, least_uses..=u8::MAX, a));
            let pivot = match (lone, defined) {
                _ if own(a).chain(own(c)).any(|offset| solved.get(offset)) => continue,
                (Some(&term), _) => Pivot { row, side: Side::A, term },
                (None, Some(&term)) => Pivot { row, side: Side::C, term },
                (None, None) => continue,
            };
            solved.set(pivot.offset());
            own(a).chain(own(c)).for_each(|offset| read.set(offset));
            pivots.push(pivot);
        }
        pivots
    }

    /// The variables that a query uses once each template's pivots are eliminated.
    fn kept(&self, pivots: &[Vec<Pivot>], query: Query) -> Bits {
        let mut kept = match query {
            Query::A => Bits::zeros(self.variables),
            Query::L => Bits::span(0..self.variables, self.variables),
        };
        for (template, pivots) in self.templates.iter().zip(pivots) {
            if query == Query::A {
                let mut sides = vec![Side::A; template.side(Side::A).rows()];
                for pivot in pivots.iter().filter(|pivot| pivot.side == Side::A) {
                    sides[pivot.row] = Side::C;
                }
                let rows =
                    sides.iter().enumerate().map(|(row, &side)| template.side(side).row(row));
                self.mark_variables(template, rows.flatten().copied(), &mut kept);
            }
            for instance in &template.instances {
                pivots.iter().for_each(|pivot| kept.unset(self.variable(instance, pivot.term)));
            }
        }
        kept
    }

    /// A row for each of a template's own variables, as in [`Elimination::substitution`]. It leaves out
    /// the own variables that no instance has `kept`.
    fn substitution(
        &self,
        (template, pivots): (&Template, &[Pivot]),
        kept: &Bits,
        coefficients: &mut Coefficients,
    ) -> Sparse {
        let kept = template.own_in_any_instance(kept);
        let mut rows = vec![&[][..]; template.variables];
        let solve = |pivot: &Pivot| {
            let over_pivot = self.coefficient(pivot.term).invert().expect("no term is zero");
            let mut terms = Vec::new();
            for side in [Side::A, Side::C] {
                let scale = if side == pivot.side { -over_pivot } else { over_pivot };
                let others = template.side(side).row(pivot.row).iter();
                for &term in others.filter(|term| term.own().is_none_or(|at| kept.get(at))) {
                    let coefficient = coefficients.place(self.coefficient(term) * scale);
                    terms.push(Term { coefficient, ..term });
                }
            }
            terms
        };
        let solutions: Vec<Vec<Term>> = pivots.iter().map(solve).collect();
        pivots.iter().zip(&solutions).for_each(|(pivot, terms)| rows[pivot.offset()] = terms);
        rows.into_iter().collect()
    }

    pub fn eliminate(&self, query: Query) -> Elimination {
        let mut ported = Bits::zeros(self.variables);
        self.ports.iter().for_each(|&variable| ported.set(variable as usize));
        let pivots: Vec<_> = (self.templates.par_iter())
            .map(|template| self.pivots(template, &template.own_in_any_instance(&ported), query))
            .collect();
        let (kept, mut coefficients) = (self.kept(&pivots, query), Coefficients::default());

        let solved = self.templates.iter().zip(&pivots).filter(|(_, pivots)| !pivots.is_empty());
        let templates = solved.map(|(template, pivots)| {
            let rows = self.substitution((template, pivots), &kept, &mut coefficients);
            let by_variable = |at: &Instance| Instance { first_row: at.first_variable, ..*at };
            Template {
                sides: [rows, Sparse::default(), Sparse::default()],
                variables: template.variables,
                instances: template.instances.iter().map(by_variable).collect(),
            }
        });
        let substitution = Self {
            templates: templates.collect(),
            ports: self.ports.clone(),
            coefficients: coefficients.values,
            rows: self.variables,
            ..*self
        };
        Elimination { substitution, kept }
    }
}
