//! A circuit's matrices A, B and C, with each repeated gadget stored once.

use std::ops::Range;

use blstrs::Scalar;
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Bits, Mask};

/// Marks a column that is outside the instance's own variables.
pub const PORT: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    A,
    B,
    C,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable, Deserialize, Serialize)]
#[repr(C)]
pub struct Term {
    /// An offset from the instance's first variable or, with [`PORT`], an index into its ports.
    pub column: u32,
    /// An index into [`Matrices::coefficients`].
    pub coefficient: u32,
}

impl Term {
    /// Which of the instance's own variables this is, if it is one.
    pub fn own(self) -> Option<usize> {
        (self.column & PORT == 0).then_some(self.column as usize)
    }
}

/// Rows in compressed sparse form.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Sparse {
    /// Where each row's terms start, then where the last ends.
    pub starts: Vec<u32>,
    pub terms: Vec<Term>,
}

impl Default for Sparse {
    fn default() -> Self {
        Self { starts: vec![0], terms: Vec::new() }
    }
}

impl<'a> FromIterator<&'a [Term]> for Sparse {
    fn from_iter<I: IntoIterator<Item = &'a [Term]>>(rows: I) -> Self {
        let mut sparse = Self::default();
        for row in rows {
            sparse.terms.extend_from_slice(row);
            sparse.starts.push(sparse.terms.len() as u32);
        }
        sparse
    }
}

impl Sparse {
    pub fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn row(&self, row: usize) -> &[Term] {
        &self.terms[self.starts[row] as usize..self.starts[row + 1] as usize]
    }
}

/// One place in the circuit where a template's rows stand.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Deserialize, Serialize)]
#[repr(C)]
pub struct Instance {
    pub first_row: u32,
    pub first_variable: u32,
    /// Where its list of outside variables starts in [`Matrices::ports`].
    pub first_port: u32,
}

#[derive(Deserialize, Serialize)]
pub struct Template {
    pub sides: [Sparse; 3],
    /// How many variables an instance allocates. No two instances share one.
    pub variables: usize,
    pub instances: Vec<Instance>,
}

impl Template {
    pub fn side(&self, side: Side) -> &Sparse {
        &self.sides[side as usize]
    }

    /// The own variables that are in a set of the circuit's variables, for at least one instance.
    pub(super) fn own_in_any_instance(&self, set: &Bits) -> Bits {
        let mut found = Bits::default();
        for offset in (0..self.variables).step_by(64) {
            let word = |at: &Instance| set.word_at(at.first_variable as isize + offset as isize);
            let any = self.instances.iter().map(word).fold(0, |any, word| any | word);
            found.push(any, (self.variables - offset).min(64) as u32);
        }
        found
    }
}

/// Consecutive rows, and a range that has every variable after the head that they read.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub rows: Range<usize>,
    pub variables: Range<usize>,
}

impl Stretch {
    /// With the rows that follow it.
    pub fn joined(&self, next: &Self) -> Self {
        let variables = match (&self.variables, &next.variables) {
            (only, none) | (none, only) if none.is_empty() => only.clone(),
            (a, b) => a.start.min(b.start)..a.end.max(b.end),
        };
        Self { rows: self.rows.start..next.rows.end, variables }
    }
}

/// `keys/recordings.rs` stores these fields, in this order.
#[derive(Deserialize, Serialize)]
pub struct Matrices {
    pub templates: Vec<Template>,
    pub ports: Vec<u32>,
    pub coefficients: Vec<Scalar>,
    /// Public inputs, with the constant one.
    pub inputs: usize,
    /// Public and private.
    pub variables: usize,
    pub rows: usize,
}

impl Matrices {
    /// The number of points in the evaluation domain.
    pub fn domain(&self) -> usize {
        self.rows.next_power_of_two().max(2)
    }

    /// The first variables, which any row may read: the public inputs, to the end of their last word.
    pub fn head(&self) -> usize {
        self.inputs.next_multiple_of(64).min(self.variables)
    }

    pub fn variable(&self, instance: &Instance, term: Term) -> usize {
        match term.own() {
            Some(offset) => instance.first_variable as usize + offset,
            None => self.ports[(instance.first_port + (term.column & !PORT)) as usize] as usize,
        }
    }

    /// Every instance with its template, in the order of their rows and of their variables.
    pub fn instances(&self) -> Vec<(&Template, &Instance)> {
        let mut all: Vec<_> = (self.templates.iter())
            .flat_map(|template| template.instances.iter().map(move |at| (template, at)))
            .collect();
        all.sort_by_key(|(_, instance)| instance.first_row);
        all
    }

    /// A stretch for each instance, in the order of their rows. Each range of variables starts at a
    /// multiple of 64.
    pub fn stretches(&self) -> Vec<Stretch> {
        let mut all = Vec::new();
        for template in &self.templates {
            let terms = template.sides.iter().flat_map(|side| &side.terms);
            let ports = terms.filter(|term| term.own().is_none()).map(|term| term.column & !PORT);
            let ports = ports.max().map_or(0, |last| last as usize + 1);
            all.extend(template.instances.iter().map(|at| {
                let (row, own) = (at.first_row as usize, at.first_variable as usize);
                let own = own.max(self.head())..own + template.variables;
                let outside = self.ports[at.first_port as usize..][..ports].iter();
                let read = (outside.map(|&variable| variable as usize))
                    .chain([own.clone().next(), own.clone().next_back()].into_iter().flatten())
                    .filter(|&variable| variable >= self.head());
                let ends = read.clone().min().zip(read.max());
                Stretch {
                    rows: row..row + template.side(Side::A).rows(),
                    variables: ends.map_or(0..0, |(first, last)| first / 64 * 64..last + 1),
                }
            }));
        }
        all.sort_by_key(|stretch| (stretch.rows.start, stretch.rows.end));
        all
    }

    /// Sets the variables that some terms of a template have in any of its instances.
    pub(super) fn mark_variables(
        &self,
        template: &Template,
        terms: impl Iterator<Item = Term>,
        marked: &mut Bits,
    ) {
        let mut distinct: Vec<Term> = terms.map(|term| Term { coefficient: 0, ..term }).collect();
        distinct.par_sort_unstable_by_key(|term| term.column);
        distinct.dedup();
        for instance in &template.instances {
            distinct.iter().for_each(|&term| marked.set(self.variable(instance, term)));
        }
    }

    /// The variables that appear in a matrix. A public key's A and B queries have points for these alone.
    pub fn used(&self, side: Side) -> Mask {
        let mut used = Bits::zeros(self.variables);
        for template in &self.templates {
            self.mark_variables(template, template.side(side).terms.iter().copied(), &mut used);
        }
        used.into()
    }

    /// What a prover loads: the matrices A and B, each with a list of its rows and its instances.
    pub fn bytes(&self) -> u64 {
        let sides = |template: &Template| {
            let sides = [Side::A, Side::B].map(|side| template.side(side));
            let sparse: usize = sides.iter().map(|at| 8 * (at.starts.len() + at.terms.len())).sum();
            sparse + 2 * size_of_val(&template.instances[..])
        };
        let templates: usize = self.templates.iter().map(sides).sum();
        (templates + 4 * self.ports.len() + 32 * self.coefficients.len()) as u64
    }
}
