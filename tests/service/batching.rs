//! Non-interactive PoReps that the caller aggregates.

use filecoin_proofs_api::{
    RegisteredAggregationProof,
    seal::{self, SealCommitPhase1Output, SealCommitPhase2Output},
};

use crate::{
    sector::PROVER,
    support::{PARAMS, Server, decode, generate, sample},
};

#[test]
#[ignore = "26 partitions take a CPU too long: run it on a GPU"]
fn upstream_aggregates_the_circuit_proofs_of_two_jobs() {
    const TYPE: &str = "StackedDrg2KiBV1_2_Feat_NonInteractivePoRep";
    // Only the caller needs the key for aggregation, which this makes.
    generate(&PARAMS, &["--kind=porep"]);
    let (server, seal_type) = (Server::start(&[]), serde_json::from_value(TYPE.into()).unwrap());
    let (mut comm_rs, mut seeds, mut inputs, mut outputs) = (vec![], vec![], vec![], vec![]);
    for seed in [1, 2] {
        let mut request = sample(&format!("--registered-proof {TYPE} --seed {seed}"));
        request["circuit_proofs"] = true.into();
        outputs.push(SealCommitPhase2Output { proof: server.prove(&request) });

        let SealCommitPhase1Output { comm_r, comm_d, ticket, seed, .. } =
            serde_json::from_slice(&decode(&request["vanilla_proof"])).unwrap();
        let sector = request["sector_number"].as_u64().unwrap().into();
        inputs.extend(
            seal::get_seal_inputs(seal_type, comm_r, comm_d, PROVER, sector, ticket, seed).unwrap(),
        );
        comm_rs.push(comm_r);
        seeds.push(seed);
    }
    let version = RegisteredAggregationProof::SnarkPackV2;
    let aggregate =
        seal::aggregate_seal_commit_proofs(seal_type, version, &comm_rs, &seeds, &outputs);
    let verdict = seal::verify_aggregate_seal_commit_proofs(
        seal_type,
        version,
        aggregate.unwrap(),
        &comm_rs,
        &seeds,
        inputs,
    );
    assert!(verdict.unwrap());
}
