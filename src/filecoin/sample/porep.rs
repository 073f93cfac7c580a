//! An interactive PoRep's challenges follow from its seed, so only those nodes need true labels:
//! their parents' are random. Synthetic and non-interactive challenges follow from `comm_r`, so
//! there every node is labelled, which limits them to small sectors.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use filecoin_proofs::{DRG_DEGREE, SectorShapeBase, parameters};
use rand::Rng;
use rayon::prelude::*;
use storage_proofs_core::drgraph::Graph;
use storage_proofs_porep::stacked::{Challenges, TOTAL_PARENTS};

use super::{
    Sample, random_node,
    tree::{Tree, poseidon},
};
use crate::{
    filecoin::{
        SectorSize,
        lists::List,
        merkle::{Node, Shape},
        porep::{
            Challenge, Column, ColumnPath, Columns, Input, Labeling, label, parent_labels,
            replica_id,
        },
    },
    r1cs::Assignment,
};

const DATA_RUNS: usize = 1 << 10;

pub fn input(
    sample @ Sample { proof_type, .. }: Sample,
    prover_id: [u8; 32],
    sector: u64,
    rng: &mut impl Rng,
) -> Result<Input> {
    let (size, registered_proof) = (proof_type.circuit.size, proof_type.seal());
    // The graph and the challenges do not depend on the trees' shape.
    let params = parameters::public_params::<SectorShapeBase>(&registered_proof.as_v1_config())?;
    let data: Vec<Node> = (0..DATA_RUNS.min(size.nodes())).map(|_| sample.data_node(rng)).collect();
    let tree_d = Tree::regular(Shape::data(size), &data);
    let (comm_d, [seed, ticket]) = (tree_d.root(), rng.r#gen::<[[u8; 32]; 2]>());
    let replica_id = replica_id(proof_type, &prover_id, sector, &ticket, comm_d);
    let mut input = Input {
        registered_proof,
        vanilla_proofs: BTreeMap::new(),
        comm_r: comm_d,
        comm_d,
        replica_id,
        seed,
        ticket,
    };
    let challenges = |input: &Input| -> Vec<Vec<usize>> {
        let of_partition =
            |k: usize| input.claim().challenges(&params.challenges, size.nodes(), Some(k));
        (0..registered_proof.partitions().into()).map(of_partition).collect()
    };

    let labelled: BTreeSet<usize> = if matches!(params.challenges, Challenges::Interactive(_)) {
        challenges(&input).into_iter().flatten().collect()
    } else {
        ensure!(
            size.bytes() <= SectorSize::MiB8.bytes(),
            "a sample of {proof_type} needs a whole sector sealed: choose 2KiB or 8MiB"
        );
        // Node 0 is never challenged.
        (1..size.nodes()).collect()
    };
    let mut parents = BTreeMap::new();
    let mut columns: BTreeMap<u64, Vec<Node>> = BTreeMap::new();
    for &node in &labelled {
        let mut list = vec![0; params.graph.degree()];
        params.graph.parents(node, &mut list)?;
        let list: Vec<u64> = list.into_iter().map(u64::from).collect();
        for &member in list.iter().chain([&(node as u64)]) {
            columns
                .entry(member)
                .or_insert_with(|| (0..params.num_layers).map(|_| random_node(rng)).collect());
        }
        parents.insert(node as u64, list);
    }
    let sources = |columns: &BTreeMap<u64, Vec<Node>>, node: u64, layer: usize| -> Vec<Node> {
        parent_labels(parents[&node].iter().map(|parent| &columns[parent][..]), layer).collect()
    };
    // A DRG parent comes before its child, and an expander parent is a layer below it.
    for layer in 0..params.num_layers {
        for &node in parents.keys() {
            let value = label(
                &mut Assignment::default(),
                replica_id,
                layer,
                node,
                sources(&columns, node, layer).into_iter(),
            );
            columns.get_mut(&node).expect("a labelled node has a column")[layer] = Node(value);
        }
    }

    let hashes = columns.par_iter().map(|(&node, column)| (node, poseidon(column))).collect();
    let tree_c = Tree::sparse(Shape::replica(size), hashes, rng);
    let encode = |&node: &u64| {
        (node, Node(columns[&node][params.num_layers - 1].0 + tree_d.node(0, node).0))
    };
    let tree_r = Tree::sparse(Shape::replica(size), parents.keys().map(encode).collect(), rng);
    input.comm_r = poseidon(&[tree_c.root(), tree_r.root()]);

    let column = |&node: &u64| ColumnPath {
        column: Column { index: node as u32, rows: columns[&node].clone(), _h: () },
        inclusion_proof: tree_c.path(node),
    };
    let open = |node: usize| {
        let node = node as u64;
        let labeling = |layer: usize| Labeling {
            parents: sources(&columns, node, layer)
                .into_iter()
                .cycle()
                .take(TOTAL_PARENTS)
                .collect(),
            layer_index: layer as u32 + 1,
            node,
        };
        let (drg, expander) = parents[&node].split_at(DRG_DEGREE);
        Challenge {
            comm_d_proofs: tree_d.path(node),
            comm_r_last_proof: tree_r.path(node),
            replica_column_proofs: Columns {
                c_x: column(&node),
                drg_parents: drg.iter().map(column).collect(),
                exp_parents: expander.iter().map(column).collect(),
            },
            labeling_proofs: (0..params.num_layers).map(labeling).collect(),
            encoding_proof: labeling(params.num_layers - 1),
        }
    };
    let partitions = challenges(&input)
        .into_iter()
        .map(|nodes| List(nodes.into_iter().map(open).collect()))
        .collect();
    input.vanilla_proofs.insert(format!("StackedDrg{size}V1"), List(partitions));
    Ok(input)
}
