//! Holds one sector's vanilla proof against what a PoSt asks of that sector, for a host that must
//! know every faulty sector before it makes a request.

use blstrs::Scalar;

use super::{
    Invalid, ProofType,
    fields::{self, SEALED},
    gadgets::poseidon,
    merkle::{Node, Path, Shape},
    post::{Opening, Vanilla, challenges},
};
use crate::r1cs::Assignment;

/// A sector of a PoSt, with the chain's inputs for it.
pub struct ChallengedSector {
    proof_type: ProofType,
    number: u64,
    comm_r: Node,
    /// The leaves that it must open.
    pub leaves: Vec<u64>,
}

/// How much of a vanilla proof is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Its sector, its commitment, and the shape and position of each path. That takes one hash.
    Claims,
    /// Its Merkle paths too, which take a hundred hashes in a 32 GiB WindowPoSt.
    Paths,
}

fn hash(preimage: &[Scalar]) -> Scalar {
    poseidon::hash(&mut Assignment::default(), preimage)
}

fn root_of(path: &Path) -> Scalar {
    path.levels.iter().fold(path.leaf.0, |node, level| {
        let mut children: Vec<Scalar> = level.hashes.iter().map(|sibling| sibling.0).collect();
        children.insert(level.index, node);
        hash(&children)
    })
}

impl ChallengedSector {
    /// `place` is the sector's among all those of the PoSt. `comm_r` is hex or a CID.
    pub fn new(
        proof_type: ProofType,
        randomness: [u8; 32],
        number: u64,
        place: usize,
        comm_r: &str,
    ) -> Result<Self, Invalid> {
        let comm_r = fields::commitment(&format!("the comm_r of sector {number}"), comm_r, SEALED)?;
        let leaves = challenges(proof_type, Node::truncated(randomness), number, place);
        Ok(Self { proof_type, number, comm_r, leaves })
    }

    /// The error completes a sentence about the vanilla proof.
    pub fn check(&self, vanilla_proof: &[u8], depth: Depth) -> Result<(), String> {
        let vanilla: Vanilla = fields::binary(vanilla_proof)?;
        if vanilla.sector != self.number {
            return Err(format!("is of sector {}", vanilla.sector));
        }
        let shape = Shape::replica(self.proof_type.circuit.size);
        let (comm_r, Opening { paths, comm_c, comm_r_last }) =
            vanilla.opening(self.proof_type, &shape, &self.leaves)?;
        if comm_r != self.comm_r || hash(&[comm_c.0, comm_r_last.0]) != comm_r.0 {
            return Err("is not of the sector's comm_r".into());
        }
        if depth == Depth::Paths && paths.iter().any(|path| root_of(path) != comm_r_last.0) {
            return Err("has a Merkle path that does not lead to comm_r_last".into());
        }
        Ok(())
    }
}
