//! Merkle paths.

use blstrs::Scalar;

use super::{poseidon, sha256};
use crate::{
    filecoin::merkle::{Hash, Level, position},
    r1cs::Assignment,
};

/// Allocates the hash of a node's children.
pub fn parent(z: &mut Assignment, hash: Hash, children: &[Scalar]) -> Scalar {
    match hash {
        Hash::Poseidon => poseidon::hash(z, children),
        Hash::Sha256 => {
            let message = children.iter().flat_map(|&child| sha256::decompose(z, child)).collect();
            sha256::hash(z, message)
        }
    }
}

/// A path that allocates each level's index bits and siblings as it goes. Returns the root.
pub fn open(z: &mut Assignment, hash: Hash, leaf: Scalar, levels: &[Level]) -> Scalar {
    with_places(levels).fold(leaf, |node, (level, place)| {
        z.bits(level.index as u64, (level.hashes.len() + 1).ilog2());
        siblings(z, std::slice::from_ref(level));
        step(z, hash, node, (level, place))
    })
}

pub fn siblings(z: &mut Assignment, levels: &[Level]) {
    for sibling in levels.iter().flat_map(|level| &level.hashes) {
        z.field(sibling.0);
    }
}

/// A path whose index bits and siblings are allocated already. Returns the root.
pub fn climb(z: &mut Assignment, hash: Hash, leaf: Scalar, levels: &[Level]) -> Scalar {
    with_places(levels).fold(leaf, |node, level| step(z, hash, node, level))
}

/// Each level, with its parent's place in the row above.
fn with_places(levels: &[Level]) -> impl Iterator<Item = (&Level, u64)> {
    levels.iter().scan(position(levels), |place, level| {
        *place /= level.hashes.len() as u64 + 1;
        Some((level, *place))
    })
}

/// Puts `node` among its siblings with a network of two-way choices, and hashes them.
fn step(z: &mut Assignment, hash: Hash, node: Scalar, (level, place): (&Level, u64)) -> Scalar {
    let parent = |z: &mut Assignment, children: &[Scalar]| match hash {
        Hash::Poseidon => z.node_hash(place, |z| parent(z, hash, children)),
        // Its variables are bits, which are too cheap to be worth sharing.
        Hash::Sha256 => parent(z, hash, children),
    };
    let sibling = |i: usize| level.hashes[i].0;
    let [bit0, bit1, bit2] = [1, 2, 4].map(|bit| level.index & bit != 0);
    let (neither, both) = (!bit0 && !bit1, bit0 && bit1);
    if level.hashes.len() == 7 {
        z.bits(u64::from(neither) | u64::from(both) << 1, 2);
    }
    let mut pick = |bit: bool, set: Scalar, clear: Scalar| z.field(if bit { set } else { clear });
    if level.hashes.len() == 1 {
        let children = [pick(bit0, sibling(0), node), pick(bit0, node, sibling(0))];
        return parent(z, &children);
    }

    // Child i is first found as if the node were in i's half of the eight; the top bit decides.
    let children: [Scalar; 8] = std::array::from_fn(|i| {
        let first = i & 4;
        let [x, y, w] = [first, first + 1, first + 2].map(sibling);
        let in_half = match i % 4 {
            0 => pick(neither, node, x),
            1 => {
                let low = pick(bit0, node, x);
                pick(bit1, y, low)
            }
            2 => {
                let high = pick(bit0, w, node);
                pick(bit1, high, y)
            }
            _ => pick(both, node, w),
        };
        if i < 4 { pick(bit2, sibling(i), in_half) } else { pick(bit2, in_half, sibling(i - 1)) }
    });
    parent(z, &children)
}
