//! A circuit's matrices A, B and C, with each repeated gadget stored once.

use blstrs::Scalar;
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{Bits, Mask};

/// Marks a column that is outside the instance's own variables.
pub(super) const PORT: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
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
}

/// `filecoin/recordings.rs` stores these fields, in this order.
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

    /// The variables that appear in a matrix. A key's A and B queries have points for these alone.
    pub fn used(&self, side: Side) -> Mask {
        let mut used = Bits::span(0..0, self.variables);
        for template in &self.templates {
            let mut seen = Bits::span(0..0, template.variables);
            let mut distinct = template.side(side).terms.clone();
            distinct.retain(|term| {
                term.own().is_none_or(|offset| {
                    let fresh = !seen.get(offset);
                    seen.set(offset);
                    fresh
                })
            });
            for instance in &template.instances {
                distinct.iter().for_each(|&term| used.set(self.variable(instance, term)));
            }
        }
        used.into()
    }

    pub fn bytes(&self) -> u64 {
        let sides = self.templates.iter().flat_map(|template| &template.sides);
        let sparse: usize = sides.map(|side| 4 * side.starts.len() + 8 * side.terms.len()).sum();
        let instances: usize = self.templates.iter().map(|t| 12 * t.instances.len()).sum();
        (sparse + instances + 4 * self.ports.len() + 32 * self.coefficients.len()) as u64
    }
}
