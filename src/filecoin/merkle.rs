//! Merkle paths, read and written in upstream's serial form.
//!
//! Upstream's own types keep a PoRep's paths private, and accept values outside the field that
//! later make them panic.

use blstrs::Scalar;
use filecoin_hashers::Domain;
use generic_array::typenum::Unsigned;
use serde::{Deserialize, Serialize};
use storage_proofs_core::merkle::base_path_length;

use super::{
    SectorSize,
    circuit::{Tree, with_tree},
    lists::list,
};

/// A field element, stored as 32 little-endian bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "[u8; 32]", into = "[u8; 32]")]
pub struct Node(pub Scalar);

impl TryFrom<[u8; 32]> for Node {
    type Error = &'static str;

    fn try_from(bytes: [u8; 32]) -> Result<Self, Self::Error> {
        Option::from(Scalar::from_bytes_le(&bytes))
            .map(Self)
            .ok_or("the value is not a field element")
    }
}

impl From<Node> for [u8; 32] {
    fn from(node: Node) -> Self {
        node.bytes()
    }
}

impl Node {
    /// The low 254 bits.
    pub fn truncated(mut bytes: [u8; 32]) -> Self {
        bytes[31] &= 0x3f;
        Self::try_from(bytes).expect("254 bits are below the modulus")
    }

    pub fn bytes(self) -> [u8; 32] {
        self.0.to_bytes_le()
    }

    pub fn domain<D: Domain>(self) -> D {
        self.0.into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hash {
    Sha256,
    Poseidon,
}

/// A tree's hash and the arity of each level, from the leaves up.
#[derive(Clone)]
pub struct Shape {
    pub hash: Hash,
    pub arities: Vec<usize>,
    /// How many of the last levels upstream stores apart, as its sub tree and top tree.
    pub upper_levels: usize,
}

impl Shape {
    /// Tree D.
    pub fn data(size: SectorSize) -> Self {
        Self {
            hash: Hash::Sha256,
            arities: vec![2; size.nodes().ilog2() as usize],
            upper_levels: 0,
        }
    }

    /// Trees C and R.
    pub fn replica(size: SectorSize) -> Self {
        fn of<T: Tree>(nodes: usize) -> Shape {
            let base = base_path_length::<T::Arity, T::SubTreeArity, T::TopTreeArity>(nodes);
            let mut arities = vec![T::Arity::USIZE; base];
            arities.extend(
                [T::SubTreeArity::USIZE, T::TopTreeArity::USIZE]
                    .into_iter()
                    .filter(|&arity| arity > 0),
            );
            Shape { hash: Hash::Poseidon, upper_levels: arities.len() - base, arities }
        }
        with_tree!(size, of(size.nodes()))
    }
}

/// A node's siblings, and its place among them.
#[derive(Clone, Deserialize, Serialize)]
pub struct Level {
    #[serde(deserialize_with = "list")]
    pub hashes: Vec<Node>,
    pub index: usize,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Path {
    pub leaf: Node,
    pub root: Node,
    pub levels: Vec<Level>,
    pub upper_levels: usize,
}

impl Path {
    /// Whether it is a path of such a tree.
    pub fn fits(&self, shape: &Shape) -> bool {
        let level_fits = |(level, &arity): (&Level, &usize)| {
            level.hashes.len() + 1 == arity && level.index < arity
        };
        self.levels.len() == shape.arities.len()
            && self.levels.iter().zip(&shape.arities).all(level_fits)
    }

    /// Which leaf a path that fits its tree opens.
    pub fn position(&self) -> u64 {
        position(&self.levels)
    }
}

/// The place of the node at the bottom of these levels, in the subtree that they span.
pub fn position(levels: &[Level]) -> u64 {
    levels
        .iter()
        .rfold(0, |above, level| above * (level.hashes.len() as u64 + 1) + level.index as u64)
}

#[derive(Deserialize, Serialize)]
struct Stored {
    data: Tiers,
}

#[derive(Deserialize, Serialize)]
struct Tier {
    #[serde(deserialize_with = "list")]
    path: Vec<Level>,
}

#[derive(Deserialize, Serialize)]
enum Tiers {
    Single { root: Node, leaf: Node, path: Tier },
    Sub { base_proof: Tier, sub_proof: Tier, root: Node, leaf: Node },
    Top { base_proof: Tier, sub_proof: Tier, top_proof: Tier, root: Node, leaf: Node },
}

impl From<Stored> for Path {
    fn from(stored: Stored) -> Self {
        let (leaf, root, tiers) = match stored.data {
            Tiers::Single { root, leaf, path } => (leaf, root, vec![path]),
            Tiers::Sub { base_proof, sub_proof, root, leaf } => {
                (leaf, root, vec![base_proof, sub_proof])
            }
            Tiers::Top { base_proof, sub_proof, top_proof, root, leaf } => {
                (leaf, root, vec![base_proof, sub_proof, top_proof])
            }
        };
        Self {
            leaf,
            root,
            upper_levels: tiers.len() - 1,
            levels: tiers.into_iter().flat_map(|tier| tier.path).collect(),
        }
    }
}

impl From<Path> for Stored {
    fn from(Path { leaf, root, mut levels, upper_levels }: Path) -> Self {
        let upper = levels.split_off(levels.len() - upper_levels);
        let mut upper = upper.into_iter().map(|level| Tier { path: vec![level] });
        let base_proof = Tier { path: levels };
        let data = match (upper.next(), upper.next()) {
            (None, _) => Tiers::Single { root, leaf, path: base_proof },
            (Some(sub_proof), None) => Tiers::Sub { base_proof, sub_proof, root, leaf },
            (Some(sub_proof), Some(top_proof)) => {
                Tiers::Top { base_proof, sub_proof, top_proof, root, leaf }
            }
        };
        Self { data }
    }
}
