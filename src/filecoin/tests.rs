//! Samples against upstream's vanilla verifiers; witnesses and matrices against its synthesis,
//! variable by variable and row by row.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use blstrs::Scalar;
use clap::ValueEnum;
use ff::Field;
use filecoin_proofs::{
    DefaultPieceHasher, FallbackPoStSectorProof, PaddedBytesAmount, parameters,
    partition_vanilla_proofs, pieces::zero_padding,
};
use filecoin_proofs_api::seal::SealCommitPhase1Output;
use serde_json::Value;
use storage_proofs_core::{
    compound_proof::CompoundProof, parameter_cache::get_parameter_data, proof::ProofScheme,
};
use storage_proofs_porep::stacked::{StackedCompound, StackedDrg};
use storage_proofs_post::fallback::{self, FallbackPoStCompound, PublicSector};
use storage_proofs_update::{
    EmptySectorUpdate, EmptySectorUpdateCompound, PartitionProof, constants::h_default,
};

use super::{
    Circuit, Kind, ProofType, Request, SectorSize, Statement,
    circuit::{Tree, post_params, snap_matrices, snap_params, with_tree},
    fields,
    gadgets::merkle::open,
    json,
    merkle::{Hash, Node, Path, Shape},
    porep, post,
    sample::{Sample, tree::Tree as SampleTree},
};
use crate::{
    groth16::{Reduction, columns, powers},
    r1cs::{Assignment, Bits, Mask, Matrices, Query, Side, Witness, record, reference::Synthesis},
};

fn current(kind: Kind, size: SectorSize) -> Sample {
    Sample::new(ProofType::current(Circuit { kind, size }), 1)
}

fn parsed(sample: Sample) -> (Value, Box<dyn Statement>) {
    let request = sample.request().unwrap();
    (serde_json::from_slice(&request).unwrap(), Request::parse(&request).unwrap().statement)
}

fn decoded(text: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap()
}

fn vanilla_proofs<T: serde::de::DeserializeOwned>(body: &Value) -> Vec<T> {
    body["vanilla_proofs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|text| bincode::deserialize(&decoded(text)).unwrap())
        .collect()
}

fn assert_same(ours: &[Scalar], upstreams: &[Scalar], what: &str) {
    assert_eq!(
        ours.iter().zip(upstreams).position(|(a, b)| a != b),
        None,
        "the first {what} that differs"
    );
    assert_eq!(ours.len(), upstreams.len(), "the number of {what}s");
}

fn assert_rows(matrices: &Matrices, witness: &Witness, synthesis: &Synthesis) {
    let witness = witness.unpack(0..witness.shape.variables).unwrap();
    for (side, rows) in [Side::A, Side::B, Side::C].into_iter().zip(&synthesis.rows) {
        assert_same(&witness.rows(matrices, side)[..matrices.rows], rows, "row");
    }
    let shortened = witness.rows(&matrices.shortened(), Side::A);
    assert_same(&shortened[..matrices.rows], &synthesis.rows[0], "shortened row");
}

/// Otherwise a job could be accepted at its POST, and then not fit.
fn assert_need_covers(statement: &dyn Statement, matrices: &Matrices) {
    let (need, circuit) = (statement.need().unwrap(), statement.circuit());
    let baseline_bytes = circuit.hints().unwrap().baseline.map_or(0, |at| at.bytes(need.size));
    assert!(
        matrices.shortened().bytes() + baseline_bytes <= need.matrix_bytes,
        "{circuit}: {need:?}"
    );
    assert!(matrices.domain().max(matrices.variables) <= need.size, "{circuit}: {need:?}");
}

/// How many hashes are listed as equal to an earlier one, after checking that they are.
fn duplicates(witness: &Witness) -> usize {
    let values = witness.unpack(0..witness.shape.variables).unwrap().values;
    let mut listed = witness.duplicates().unwrap();
    listed.retain(|run| run.first != run.original);
    for run in &listed {
        assert!(values[run.first..][..run.len] == values[run.original..][..run.len], "{run:?}");
    }
    listed.len()
}

fn assert_partition(statement: &dyn Statement, k: usize, synthesis: &Synthesis) {
    let witness =
        statement.witnesses(0..statement.partitions(), k..k + 1).unwrap().unwrap().remove(0);
    assert_same(&witness.scalars(), &synthesis.variables(), "variable");
    duplicates(&witness);
    let need = statement.need().unwrap();
    assert!(witness.shape.bytes() <= need.witness_bytes);
    assert!(witness.file.metadata().unwrap().len() <= need.stored_bytes);
    let matrices = statement.circuit().matrices().unwrap();
    assert_rows(&matrices, &witness, synthesis);
    assert_need_covers(statement, &matrices);
    assert_reduced_queries_agree(statement.circuit(), &matrices, &witness);
}

/// A query with a random scalar in the place of each point gives the same sum once it is reduced.
fn assert_reduced_queries_agree(circuit: Circuit, matrices: &Matrices, witness: &Witness) {
    let z = witness.unpack(0..matrices.variables).unwrap();
    let reduction = Reduction::new(matrices, circuit.hints().unwrap());
    if let Some(baseline) = &reduction.tables.baseline {
        assert!(baseline.wide == *z.wide.bits());
    }
    let random = |count: usize| {
        powers(Scalar::from(5).pow_vartime([999]), Scalar::from(7).pow_vartime([777]), count)
    };
    let of_matrix = |side: Side| columns(matrices, side, &random(matrices.rows));
    let tables = &reduction.tables;
    for (query, left) in
        [(Some(Query::L), &tables.l), (Some(Query::A), &tables.a), (None, &tables.b)]
    {
        let logs = match query {
            Some(Query::L) => random(matrices.variables),
            Some(Query::A) => of_matrix(Side::A),
            None => of_matrix(Side::B),
        };
        let expected: Scalar = logs.iter().enumerate().map(|(at, log)| z.get(at) * log).sum();
        let reduced = reduction.of_logarithms(query, logs);
        let found: Scalar =
            left.bits().members().zip(reduced).map(|(at, log)| z.get(at) * log).sum();
        assert_eq!(found, expected, "{circuit}");
    }
}

#[test]
#[ignore = "holds 12 GiB, for minutes"]
fn a_full_size_poreps_derived_key_is_smaller_and_an_empty_sector_has_fewer_scalars() {
    let circuit = Circuit { kind: Kind::Porep, size: SectorSize::GiB32 };
    let matrices = circuit.matrices().unwrap();
    let tables = Reduction::new(&matrices, circuit.hints().unwrap()).tables;
    assert_eq!(
        [&tables.l, &tables.a, &tables.b].map(Mask::count),
        [113_709_055, 65_612_092, 29_440_282]
    );

    let (matrices, baseline) = (matrices.shortened(), tables.baseline.unwrap());
    let millions_of_scalars = |empty: bool| {
        let (_, statement) = parsed(Sample { empty, ..current(circuit.kind, circuit.size) });
        let witness = statement.witnesses(0..1, 0..1).unwrap().unwrap().remove(0);
        let (z, mut differing) =
            (witness.unpack(0..matrices.variables).unwrap(), Bits::zeros(matrices.rows));
        for side in [Side::A, Side::B] {
            let (own, base) = (z.rows(&matrices, side), baseline.values.rows(&matrices, side));
            (0..matrices.rows)
                .filter(|&row| own[row] != base[row])
                .for_each(|row| differing.set(row));
        }
        (differing.count() as f64 / 1e6).round()
    };
    assert_eq!([false, true].map(millions_of_scalars), [90.0, 73.0]);
}

/// For a circuit too large for a test, which upstream has synthesised with its first blocks alone.
fn assert_first_blocks(statement: &dyn Statement, k: usize, blocks: usize, synthesis: &Synthesis) {
    let mut z = statement.head(k).unwrap();
    (0..blocks).for_each(|index| statement.block(k, index, &mut z).unwrap());
    let ours = Witness::from(z).scalars();
    assert_same(
        &ours[ours.len() - synthesis.private().len()..],
        synthesis.private(),
        "private variable",
    );
}

/// Upstream's synthesis of partition 0's first `challenges`, and matrices recorded from just one.
fn porep_synthesis<T: Tree>(body: &Value, challenges: usize) -> (Synthesis, Matrices) {
    let bytes = decoded(&body["vanilla_proof"]);
    let claim = json::short_strings::<porep::Input>("it", &bytes).unwrap().claim();
    let output: SealCommitPhase1Output = serde_json::from_slice(&bytes).unwrap();
    let params = parameters::public_params::<T>(&output.registered_proof.as_v1_config()).unwrap();
    let partitions: Vec<Vec<filecoin_proofs::VanillaSealProof<T>>> =
        output.vanilla_proofs.try_into().unwrap();
    assert!(
        StackedDrg::<T, DefaultPieceHasher>::verify_all_partitions(&params, &claim, &partitions)
            .unwrap()
    );
    let circuit = |count| {
        StackedCompound::circuit(&claim, (), &partitions[0][..count].to_vec(), &params, Some(0))
            .unwrap()
    };
    (Synthesis::of(circuit(challenges)), record(circuit(1), challenges).unwrap())
}

#[test]
fn small_poreps_of_every_version_match_upstream() {
    for proof_type in Kind::Porep.types().filter(|found| found.circuit.size == SectorSize::KiB2) {
        let (body, statement) = parsed(Sample::new(proof_type, 1));
        assert_partition(
            &*statement,
            0,
            &porep_synthesis::<filecoin_proofs::SectorShape2KiB>(&body, 2).0,
        );
    }
}

#[test]
fn a_full_size_porep_challenge_matches_upstream() {
    for size in [SectorSize::GiB32, SectorSize::GiB64] {
        let (body, statement) = parsed(current(Kind::Porep, size));
        let (synthesis, matrices) = with_tree!(size, porep_synthesis(&body, 1));
        assert_first_blocks(&*statement, 0, 1, &synthesis);
        assert_rows(&matrices, &synthesis.witness(), &synthesis);
        assert_need_covers(&*statement, &matrices);
    }
}

fn post_synthesis<T: Tree>(sample: Sample, body: &Value, k: usize, blocks: usize) -> Synthesis {
    let (params, proofs) =
        (post_params(sample.proof_type), vanilla_proofs::<FallbackPoStSectorProof<T>>(body));
    let inputs = fallback::PublicInputs {
        randomness: fields::randomness(body["randomness"].as_str().unwrap()).unwrap().domain(),
        prover_id: Default::default(),
        sectors: proofs
            .iter()
            .map(|proof| PublicSector { id: proof.sector_id, comm_r: proof.comm_r })
            .collect(),
        k: None,
    };
    let (config, count) =
        (sample.proof_type.post().as_v1_config(), proofs.len().div_ceil(params.sector_count));
    let partitions = partition_vanilla_proofs(&config, &params, &inputs, count, &proofs).unwrap();
    let mut circuit = FallbackPoStCompound::<T>::circuit(
        &inputs,
        Default::default(),
        &partitions[k],
        &params,
        Some(k),
    )
    .unwrap();
    circuit.sectors.truncate(blocks);
    Synthesis::of(circuit)
}

#[test]
fn winning_posts_of_every_size_match_upstream() {
    for proof_type in Kind::WinningPost.types() {
        let sample = Sample::new(proof_type, 1);
        let (body, statement) = parsed(sample);
        assert_partition(
            &*statement,
            0,
            &with_tree!(proof_type.circuit.size, post_synthesis(sample, &body, 0, usize::MAX)),
        );
    }
}

#[test]
fn padded_window_posts_of_every_type_match_upstream() {
    for proof_type in Kind::WindowPost.types() {
        let (sample, size) =
            (Sample { sectors: Some(3), ..Sample::new(proof_type, 1) }, proof_type.circuit.size);
        let (body, statement) = parsed(sample);
        let k = statement.partitions() - 1;
        let synthesis = with_tree!(size, post_synthesis(sample, &body, k, 4));
        match statement.blocks() {
            2 => assert_partition(&*statement, k, &synthesis),
            _ => assert_first_blocks(&*statement, k, 4, &synthesis),
        }
    }
}

/// Partition `k`'s public inputs, once upstream has accepted every partition's vanilla proof.
fn verified_snap_inputs<T: Tree>(
    size: SectorSize,
    body: &Value,
    k: usize,
) -> storage_proofs_update::PublicInputs {
    let commitment =
        |name: &str| fields::commitment(name, body[name].as_str().unwrap(), 0).unwrap();
    let inputs = storage_proofs_update::PublicInputs {
        k,
        comm_r_old: commitment("comm_r_old").domain(),
        comm_d_new: commitment("comm_d_new").domain(),
        comm_r_new: commitment("comm_r_new").domain(),
        h: h_default(size.nodes()),
    };
    let (params, partitions) = (snap_params(size), vanilla_proofs::<PartitionProof<T>>(body));
    assert!(EmptySectorUpdate::<T>::verify_all_partitions(&params, &inputs, &partitions).unwrap());
    inputs
}

fn snap_synthesis<T: Tree>(size: SectorSize, body: &Value, k: usize) -> Synthesis {
    let inputs = verified_snap_inputs::<T>(size, body, k);
    let (params, partitions) = (snap_params(size), vanilla_proofs::<PartitionProof<T>>(body));
    let circuit =
        EmptySectorUpdateCompound::<T>::circuit(&inputs, (), &partitions[k], &params, Some(k))
            .unwrap();

    Synthesis::of(circuit)
}

#[test]
fn small_snaps_match_upstream() {
    for (size, k) in [(SectorSize::KiB2, 0), (SectorSize::MiB8, 2)] {
        let (body, statement) = parsed(current(Kind::Snap, size));
        assert_partition(&*statement, k, &with_tree!(size, snap_synthesis(size, &body, k)));
    }
}

#[test]
fn empty_samples_are_valid_and_commit_to_a_sector_of_zeros() {
    for size in [SectorSize::KiB2, SectorSize::GiB32] {
        let empty = |kind: Kind| Sample { empty: true, ..current(kind, size) };
        let of_zeros = zero_padding(PaddedBytesAmount(size.bytes()).into()).unwrap().commitment;

        let (body, statement) = parsed(empty(Kind::Porep));
        let output: SealCommitPhase1Output =
            serde_json::from_slice(&decoded(&body["vanilla_proof"])).unwrap();
        assert_eq!(output.comm_d, of_zeros);
        assert_first_blocks(&*statement, 0, 1, &with_tree!(size, porep_synthesis(&body, 1)).0);

        let (body, statement) = parsed(empty(Kind::Snap));
        assert_eq!(body["comm_d_new"], hex::encode(of_zeros));
        with_tree!(size, verified_snap_inputs(size, &body, 0));
        statement.witnesses(0..1, 0..0).unwrap().unwrap();
    }
}

/// `challenges` takes the place of the size's own number.
fn assert_snap_recordings_agree<T: Tree>(size: SectorSize, challenges: Option<usize>) {
    let circuit = || {
        let mut circuit = EmptySectorUpdateCompound::<T>::blank_circuit(&snap_params(size));
        let (count, proofs) =
            (&mut circuit.pub_params.challenge_count, &mut circuit.priv_inputs.challenge_proofs);
        *count = challenges.unwrap_or(*count);
        proofs.resize(*count, proofs[0].clone());
        circuit
    };
    let recordings = [snap_matrices(circuit()).unwrap(), record(circuit(), 1).unwrap()];
    let [repeated, whole] = recordings.map(|matrices| bincode::serialize(&matrices).unwrap());
    assert!(repeated == whole, "{size}");
}

#[test]
fn a_snap_of_two_digests_is_recorded_from_one_challenge() {
    with_tree!(SectorSize::KiB2, assert_snap_recordings_agree(SectorSize::KiB2, Some(44)));
}

#[test]
#[ignore = "synthesises every SnapDeals circuit, for minutes"]
fn every_snap_is_recorded_from_one_challenge() {
    for &size in SectorSize::value_variants() {
        with_tree!(size, assert_snap_recordings_agree(size, None));
    }
}

#[test]
fn a_snaps_error_is_that_of_its_first_bad_partition() {
    let (mut body, _) = parsed(current(Kind::Snap, SectorSize::MiB8));
    // The later partition fails sooner.
    body["vanilla_proofs"][1] = body["vanilla_proofs"][0].clone();
    body["vanilla_proofs"][2] = "AAAA".into();
    let error = Request::parse(body.to_string().as_bytes()).err().unwrap().to_string();
    assert_eq!(error, "vanilla_proofs[1] does not answer the challenges of partition 1");
}

#[test]
fn full_size_circuits_have_the_networks_dimensions() {
    let porep = Circuit { kind: Kind::Porep, size: SectorSize::GiB32 }.matrices().unwrap();
    assert_eq!((porep.inputs, porep.variables - porep.inputs), (328, 571 + 18 * 7_231_629));
    assert_eq!(porep.rows, 571 + 18 * 7_237_665 + 328);
    // Upstream states these beside its numbers of sectors, without the inputs' rows.
    for (size, rows) in [(SectorSize::GiB32, 125_279_217), (SectorSize::GiB64, 129_887_900)] {
        let window = Circuit { kind: Kind::WindowPost, size }.matrices().unwrap();
        assert_eq!(window.rows - window.inputs, rows);
    }
}

#[test]
fn a_hash_is_a_duplicate_where_paths_meet() {
    let sample = current(Kind::WinningPost, SectorSize::GiB64);
    let (body, statement) = parsed(sample);
    let witness = statement.witnesses(0..1, 0..1).unwrap().unwrap().remove(0);
    let vanilla: post::Vanilla = vanilla_proofs(&body).remove(0);
    let leaves: Vec<u64> = vanilla.openings[0].paths.iter().map(Path::position).collect();
    // Ten levels of eight, and a root of two.
    let repeated = (1..=11).map(|height| {
        let nodes: HashSet<u64> = leaves.iter().map(|leaf| leaf >> (3 * height)).collect();
        leaves.len() - nodes.len()
    });
    assert_eq!(duplicates(&witness), repeated.sum::<usize>());
}

/// Real sectors have no equal subtrees, so a sample's must not make it faster to prove.
#[test]
fn equal_hashes_of_different_nodes_are_not_duplicates() {
    let tree = SampleTree::regular(Shape::replica(SectorSize::KiB2), &[Node(Scalar::from(5))]);
    let mut z = Assignment::default();
    for path in [3, 60].map(|leaf| tree.path(leaf)) {
        open(&mut z, Hash::Poseidon, path.leaf.0, &path.levels);
    }
    assert_eq!(duplicates(&z.into()), 1);
}

#[test]
fn a_full_window_posts_file_is_a_third_of_its_witness() {
    let sample = Sample { sectors: Some(1), ..current(Kind::WindowPost, SectorSize::GiB32) };
    let need = parsed(sample).1.need().unwrap();
    assert!(need.witness_bytes > 4_000_000_000 && need.stored_bytes < 1_400_000_000, "{need:?}");
}

#[test]
fn every_keys_name_is_in_upstreams_manifest() {
    let mut names = HashSet::new();
    for &kind in Kind::value_variants() {
        for &size in SectorSize::value_variants() {
            let name = Circuit { kind, size }.identifier().unwrap();
            assert_eq!(get_parameter_data(&name).unwrap().sector_size, size.bytes());
            assert!(names.insert(name));
        }
    }
}

#[test]
#[ignore = "records every circuit, for minutes"]
fn every_circuits_need_covers_its_matrices() {
    for circuit in Circuit::all() {
        let sectors = (circuit.kind == Kind::WindowPost).then_some(1);
        let (_, statement) = parsed(Sample { sectors, ..current(circuit.kind, circuit.size) });
        assert_need_covers(&*statement, &circuit.matrices().unwrap());
    }
}
