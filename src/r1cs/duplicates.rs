//! The runs of a witness's wide values that are equal, as the hashes of Merkle paths are above the
//! node where those meet. An MSM can add their points first, and multiply once.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::sboxes::Limbs;

/// The wide values of one hash of a tree's node.
#[derive(Clone, Copy)]
pub struct NodeHash {
    /// The node's place in its row, and the digest. Equal digests have equal preimages, and so
    /// equal values.
    pub node: (u64, Limbs),
    pub first: usize,
    pub len: usize,
}

/// The `len` wide values from place `first` on, which equal those from `original` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Duplicate {
    pub original: usize,
    pub first: usize,
    pub len: usize,
}

/// Every hash of a node that comes more than once, the original too. Those of one node are together,
/// in order.
pub fn find(mut hashes: Vec<NodeHash>) -> Vec<Duplicate> {
    hashes.par_sort_unstable_by_key(|hash| (hash.node, hash.first));
    let shared = hashes.chunk_by(|a, b| a.node == b.node).filter(|equal| equal.len() > 1);
    let listed = shared.flat_map(|equal| {
        let original = equal[0].first;
        equal.iter().map(move |&NodeHash { first, len, .. }| Duplicate { original, first, len })
    });
    listed.collect()
}
