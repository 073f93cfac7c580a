//! An update's challenges depend on the new root, so its trees must be able to open any leaf. They
//! can because their leaves repeat, in `RUNS` runs of equal ones.

use rand::Rng;
use storage_proofs_update::{Challenges, constants::h_default, rho};

use super::{
    Sample, random_node,
    tree::{Tree, poseidon},
};
use crate::filecoin::{
    circuit::snap_params,
    merkle::{Node, Shape},
    snap::{Challenge, Commitments, Partition},
};

/// At least as many as there are factors, so that one factor encodes a whole run.
const RUNS: usize = 1 << 12;

pub fn update(sample: Sample, rng: &mut impl Rng) -> (Commitments, Vec<Partition>) {
    let size = sample.proof_type.circuit.size;
    let (params, runs) = (snap_params(size), RUNS.min(size.nodes()));
    let old: Vec<Node> = (0..runs).map(|_| random_node(rng)).collect();
    let data: Vec<Node> = (0..runs).map(|_| sample.data_node(rng)).collect();
    let (tree_old, tree_d) =
        (Tree::regular(Shape::replica(size), &old), Tree::regular(Shape::data(size), &data));
    let comm_c = random_node(rng);
    let (r_old, d_new) = (poseidon(&[comm_c, tree_old.root()]), tree_d.root());

    let (phi, runs_per_factor) =
        (Commitments::phi(d_new, r_old).into(), runs >> h_default(size.nodes()));
    let encode =
        |run: usize| Node(old[run].0 + data[run].0 * rho(&phi, (run / runs_per_factor) as u32));
    let tree_new = Tree::regular(Shape::replica(size), &(0..runs).map(encode).collect::<Vec<_>>());
    let r_new = poseidon(&[comm_c, tree_new.root()]);

    let apex_height =
        params.challenge_bit_len - params.partition_bit_len - params.apex_leaf_bit_len;
    let open = |node: u64| Challenge {
        r_old: tree_old.path(node),
        d_new: tree_d.path(node),
        r_new: tree_new.path(node),
    };
    let partition = |k: usize| {
        let apex = k * params.apex_leaf_count..(k + 1) * params.apex_leaf_count;
        Partition {
            comm_c,
            apex_leaves: apex.map(|index| tree_d.node(apex_height, index as u64)).collect(),
            challenges: Challenges::new(size.nodes(), r_new.domain(), k)
                .map(|node| open(node.into()))
                .collect(),
        }
    };
    (Commitments { r_old, r_new, d_new }, (0..params.partition_count).map(partition).collect())
}
