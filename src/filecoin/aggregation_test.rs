//! A non-interactive PoRep's aggregation. Proving its 13 partitions takes a CPU many minutes, so the
//! tests simulate their proofs.

use std::{env, fs::File, process::Command, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use bellperson::groth16::aggregate::AggregateProof;
use blstrs::{Bls12, Scalar};
use filecoin_proofs_api::{
    RegisteredAggregationProof,
    seal::{
        SealCommitPhase2Output, aggregate_seal_commit_proofs, get_seal_inputs,
        verify_aggregate_seal_commit_proofs,
    },
};
use serde_json::Value;

use super::{
    Circuit, Kind, ProofType, Request, SectorSize, fields, porep, sample::Sample,
    simulator::Simulator,
};
use crate::{
    backend::suite::rng,
    keys::{KeyFolder, upstream_variables},
};

/// Gives upstream's verifier the simulator's verifying key, and a key for aggregation.
fn install(simulator: &Simulator) {
    let keys = KeyFolder::new(true);
    let path = keys.params_path(Circuit { kind: Kind::Porep, size: SectorSize::KiB2 }).unwrap();
    keys.generate_srs().unwrap();
    simulator.verifying_key().write(File::create(path.with_extension("vk")).unwrap()).unwrap();
}

fn c1_output(body: &Value) -> porep::Input {
    let c1 = BASE64_STANDARD.decode(body["vanilla_proof"].as_str().unwrap()).unwrap();
    serde_json::from_slice(&c1).unwrap()
}

/// Each partition's public inputs, as upstream computes them.
fn public_inputs(request: &[u8]) -> Vec<Vec<Scalar>> {
    let body: Value = serde_json::from_slice(request).unwrap();
    let porep::Input { registered_proof, comm_r, comm_d, ticket, seed, .. } = c1_output(&body);
    let prover = fields::prover_id(&body["miner_id"]).unwrap();
    let sector = body["sector_number"].as_u64().unwrap().into();
    get_seal_inputs(registered_proof, comm_r.bytes(), comm_d.bytes(), prover, sector, ticket, seed)
        .unwrap()
}

/// Upstream reads the key folder's name once in a process. Unless this process is the test's own,
/// this runs the test in one that is, with an empty folder, and returns true.
fn ran_in_own_process() -> bool {
    const MARK: &str = "PROOFD_TEST_OWN_PROCESS";
    if env::var_os(MARK).is_some() {
        return false;
    }
    let dir = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .envs(upstream_variables(Some(dir.path()), true))
        .env(MARK, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
    true
}

fn sample(seed: u64) -> Vec<u8> {
    let name = "StackedDrg2KiBV1_2_Feat_NonInteractivePoRep";
    Sample::new(ProofType::find(Kind::Porep, name).unwrap(), seed).request().unwrap()
}

#[test]
fn upstream_accepts_the_aggregate_unless_a_partitions_proof_is_wrong() {
    if ran_in_own_process() {
        return;
    }
    let (request, rng) = (sample(1), &mut rng());
    let (statement, inputs) =
        (Request::parse(&request).unwrap().statement, public_inputs(&request));
    assert!(statement.aggregates());
    assert_eq!((statement.partitions(), inputs.len()), (13, 13));
    let simulator = Simulator::new(inputs[0].len(), rng);
    install(&simulator);

    let mut proofs: Vec<_> = inputs.iter().map(|inputs| simulator.proof(inputs, rng)).collect();
    let aggregate = statement.finish(proofs.concat()).unwrap();
    assert!(statement.verify(&aggregate).unwrap());
    assert_eq!(AggregateProof::<Bls12>::read(&aggregate[..]).unwrap().tmipp.gipa.nproofs, 16);

    proofs.swap(3, 4);
    assert!(!statement.verify(&statement.finish(proofs.concat()).unwrap()).unwrap());
}

#[test]
fn upstream_aggregates_several_sectors_circuit_proofs() {
    if ran_in_own_process() {
        return;
    }
    let (requests, rng) = ([1, 2, 3].map(sample), &mut rng());
    let inputs = requests.each_ref().map(|request| public_inputs(request));
    let simulator = Simulator::new(inputs[0][0].len(), rng);
    install(&simulator);

    let mut outputs = Vec::new();
    for (request, inputs) in requests.iter().zip(&inputs) {
        let mut body: Value = serde_json::from_slice(request).unwrap();
        body["circuit_proofs"] = true.into();
        let statement = Request::parse(body.to_string().as_bytes()).unwrap().statement;
        assert!(!statement.aggregates());
        let mut proofs: Vec<_> = inputs.iter().map(|inputs| simulator.proof(inputs, rng)).collect();
        let proof = statement.finish(proofs.concat()).unwrap();
        assert!(proof.len() == 13 * 192 && statement.verify(&proof).unwrap());
        outputs.push(SealCommitPhase2Output { proof });
        proofs.swap(11, 12);
        assert!(!statement.verify(&proofs.concat()).unwrap());
    }

    let c1 =
        requests.each_ref().map(|request| c1_output(&serde_json::from_slice(request).unwrap()));
    let (comm_rs, seeds) =
        (c1.each_ref().map(|c1| c1.comm_r.bytes()), c1.each_ref().map(|c1| c1.seed));
    let (seal, version) = (c1[0].registered_proof, RegisteredAggregationProof::SnarkPackV2);
    let aggregate =
        aggregate_seal_commit_proofs(seal, version, &comm_rs, &seeds, &outputs).unwrap();
    let inputs = inputs.concat();
    assert!(
        verify_aggregate_seal_commit_proofs(seal, version, aggregate, &comm_rs, &seeds, inputs)
            .unwrap()
    );
}
