//! A PoSt's challenges do not depend on the sector's contents, so each tree is built around them.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::{
    Sample, random_node,
    tree::{Tree, poseidon},
};
use crate::filecoin::{
    merkle::{Node, Shape},
    post::{Opening, Vanilla, challenges},
};

pub fn sectors(sample: Sample, randomness: Node, rng: &mut impl Rng) -> Vec<Vanilla> {
    let Sample { proof_type, sectors, partition_index, .. } = sample;
    let per_partition = proof_type.post().sector_count();
    let first_place = partition_index.unwrap_or(0) as usize * per_partition;
    let seeds: Vec<u64> = (0..sectors.unwrap_or(per_partition)).map(|_| rng.r#gen()).collect();
    let vanilla = |(i, seed): (usize, u64)| {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let sector = 10 * (first_place + i) as u64 + rng.gen_range(1..10);
        let opened = challenges(proof_type, randomness, sector, first_place + i);
        let leaves = opened.iter().map(|&leaf| (leaf, random_node(rng))).collect();
        let tree = Tree::sparse(Shape::replica(proof_type.circuit.size), leaves, rng);
        let (comm_c, comm_r_last) = (random_node(rng), tree.root());
        let opening = Opening {
            paths: opened.into_iter().map(|leaf| tree.path(leaf)).collect(),
            comm_c,
            comm_r_last,
        };
        Vanilla { sector, comm_r: poseidon(&[comm_c, comm_r_last]), openings: vec![opening] }
    };
    seeds.into_par_iter().enumerate().map(vanilla).collect()
}
