//! Merkle trees with far more leaves than could be stored.

use std::collections::BTreeMap;

use blstrs::Scalar;
use rand::Rng;
use rayon::prelude::*;

use super::random_node;
use crate::{
    filecoin::{
        gadgets::merkle::parent,
        merkle::{Level, Node, Path, Shape},
    },
    r1cs::Assignment,
};

/// A row of a tree. A node that is not stored equals the nearest stored one to its left.
type Row = BTreeMap<u64, Node>;

pub struct Tree {
    shape: Shape,
    /// From the leaves to the root.
    rows: Vec<Row>,
}

fn at(row: &Row, index: u64) -> Node {
    *row.range(..=index).next_back().expect("the node, or one to its left, is stored").1
}

impl Tree {
    /// A tree that can open these leaves alone: every other sibling is random.
    pub fn sparse(shape: Shape, leaves: Row, rng: &mut impl Rng) -> Self {
        Self::build(shape, leaves, |row, siblings| {
            siblings.for_each(|index| _ = row.entry(index).or_insert_with(|| random_node(rng)));
        })
    }

    /// A tree that can open any leaf: they are in equal runs, a power of two of them, with one value
    /// each, so that whole subtrees repeat.
    pub fn regular(shape: Shape, runs: &[Node]) -> Self {
        let length = shape.arities.iter().product::<usize>() / runs.len();
        let leaves = (0..).step_by(length).zip(runs.iter().copied()).collect();
        Self::build(shape, leaves, |_, _| ())
    }

    fn build(
        shape: Shape,
        leaves: Row,
        mut complete: impl FnMut(&mut Row, std::ops::Range<u64>),
    ) -> Self {
        let mut rows = vec![leaves];
        for &arity in &shape.arities {
            let children = |parent: u64| parent * arity as u64..(parent + 1) * arity as u64;
            let row = rows.last_mut().expect("the leaves are there");
            let mut parents: Vec<u64> = row.keys().map(|index| index / arity as u64).collect();
            parents.dedup();
            parents.iter().for_each(|&index| complete(row, children(index)));
            let hash = |index: u64| {
                let values: Vec<Scalar> = children(index).map(|child| at(row, child).0).collect();
                (index, Node(parent(&mut Assignment::default(), shape.hash, &values)))
            };
            let above = parents.into_par_iter().map(hash).collect();
            rows.push(above);
        }
        Self { shape, rows }
    }

    pub fn node(&self, height: usize, index: u64) -> Node {
        at(&self.rows[height], index)
    }

    pub fn root(&self) -> Node {
        self.node(self.rows.len() - 1, 0)
    }

    pub fn path(&self, leaf: u64) -> Path {
        let mut index = leaf;
        let levels = self.shape.arities.iter().zip(&self.rows).map(|(&arity, row)| {
            let (own, place) = (index, index % arity as u64);
            index /= arity as u64;
            let siblings =
                (own - place..own - place + arity as u64).filter(|&sibling| sibling != own);
            Level {
                hashes: siblings.map(|sibling| at(row, sibling)).collect(),
                index: place as usize,
            }
        });
        Path {
            leaf: self.node(0, leaf),
            root: self.root(),
            levels: levels.collect(),
            upper_levels: self.shape.upper_levels,
        }
    }
}

/// The Poseidon hash of a column, or of `comm_c` and a root.
pub fn poseidon(nodes: &[Node]) -> Node {
    let values: Vec<Scalar> = nodes.iter().map(|node| node.0).collect();
    Node(crate::filecoin::gadgets::poseidon::hash(&mut Assignment::default(), &values))
}
