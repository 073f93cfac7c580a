//! Which variables a derived key's queries do without.
//!
//! A query is a linear form, and is only ever given witnesses that satisfy the circuit. So wherever a
//! variable is linear in others, its point can be added to theirs. Linear rows are solved first. Then
//! the variables that the circuit makes equal are merged.

use blstrs::Scalar;
use ff::Field;
use rayon::prelude::*;

use super::{derived_file::Tables, setup::columns};
use crate::r1cs::{Bits, Elimination, EqualVariables, Hints, Mask, Matrices, Query, Side};

pub struct Reduction {
    pub l: Elimination,
    pub a: Elimination,
    /// The variables of matrix B. Solving a linear row would add more of them than it takes out.
    pub b: Mask,
    pub equal: Vec<EqualVariables>,
    /// With the variables that are left in the end.
    pub tables: Tables,
}

impl Reduction {
    pub fn new(matrices: &Matrices, Hints { equal, baseline }: Hints) -> Self {
        let eliminate = |query: Query| matrices.eliminate(query);
        let ((l, a), b) = rayon::join(
            || rayon::join(|| eliminate(Query::L), || eliminate(Query::A)),
            || matrices.used(Side::B),
        );
        let merged = |kept: &Bits| {
            let mut merged = kept.clone();
            for (original, copy) in pairs(&equal).filter(|&(_, copy)| kept.get(copy)) {
                merged.set(original);
                merged.unset(copy);
            }
            merged.into()
        };
        let baseline = baseline.map(Into::into);
        let tables =
            Tables { l: merged(&l.kept), a: merged(&a.kept), b: merged(b.bits()), baseline };
        Self { l, a, b, equal, tables }
    }

    /// From the logarithm of each variable's point in a query, to those of the points that are left.
    /// `None` is query B.
    pub fn of_logarithms(&self, query: Option<Query>, mut logs: Vec<Scalar>) -> Vec<Scalar> {
        let (elimination, left) = match query {
            Some(Query::L) => (Some(&self.l), &self.tables.l),
            Some(Query::A) => (Some(&self.a), &self.tables.a),
            None => (None, &self.tables.b),
        };
        if let Some(Elimination { substitution, kept }) = elimination {
            let gains = columns(substitution, Side::A, &logs);
            (&mut logs, gains).into_par_iter().enumerate().for_each(|(variable, (log, gain))| {
                *log = if kept.get(variable) { *log + gain } else { Scalar::ZERO };
            });
        }
        for (original, copy) in pairs(&self.equal) {
            logs[original] = logs[original] + logs[copy];
        }
        let mut variables = 0..;
        logs.retain(|_| variables.next().is_some_and(|variable| left.bits().get(variable)));
        logs
    }
}

/// Each original, with one of its copies.
fn pairs(equal: &[EqualVariables]) -> impl Iterator<Item = (usize, usize)> {
    equal.iter().flat_map(|run| (0..run.len).map(move |i| (run.original + i, run.first + i)))
}
