//! Times what follows the last partition of a non-interactive 32 GiB PoRep: upstream's aggregation of
//! its 126 proofs, and upstream's verification of the aggregate. Both run on the CPU.
//!
//! The proofs are simulated for a verifying key of the real size, so `cargo bench --bench aggregation`
//! needs no GPU, key or sector. Each step is timed twice, since its first use also loads its keys.

use std::{env, fs::File, time::Instant};

use anyhow::{Result, ensure};
use bellperson::groth16::aggregate::setup_fake_srs;
use blstrs::Bls12;
use filecoin_proofs_api::{
    RegisteredAggregationProof::SnarkPackV2,
    RegisteredSealProof,
    seal::{SealCommitPhase2Output, aggregate_seal_commit_proofs, get_seal_inputs, verify_seal},
};
use proofd::unstable::Simulator;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use storage_proofs_core::parameter_cache::parameter_cache_srs_key_path;

const SEAL: RegisteredSealProof = RegisteredSealProof::StackedDrg32GiBV1_2_Feat_NonInteractivePoRep;

fn main() -> Result<()> {
    let keys = tempfile::tempdir()?;
    #[expect(unsafe_code)]
    // SAFETY: there is no other thread yet.
    unsafe {
        env::set_var("FIL_PROOFS_PARAMETER_CACHE", keys.path());
        env::set_var("FIL_PROOFS_VERIFY_PRODUCTION_PARAMS", "false");
    }
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let [comm_r, comm_d, prover, ticket, seed] = [1, 2, 3, 4, 5].map(|byte| [byte; 32]);
    let sector = 1.into();
    let inputs = get_seal_inputs(SEAL, comm_r, comm_d, prover, sector, ticket, seed)?;
    let simulator = Simulator::new(inputs[0].len(), rng);
    simulator.verifying_key().write(File::create(SEAL.cache_verifying_key_path()?)?)?;
    setup_fake_srs::<Bls12, _>(rng, inputs.len().next_power_of_two())
        .write(&mut File::create(parameter_cache_srs_key_path("", 0))?)?;
    let proof = inputs.iter().flat_map(|inputs| simulator.proof(inputs, rng)).collect();
    let outputs = [SealCommitPhase2Output { proof }];

    println!("{} partitions on {} threads", inputs.len(), rayon::current_num_threads());
    for run in ["first", "again"] {
        let start = Instant::now();
        let aggregate =
            aggregate_seal_commit_proofs(SEAL, SnarkPackV2, &[comm_r], &[seed], &outputs)?;
        let (aggregating, start) = (start.elapsed().as_secs_f64(), Instant::now());
        let valid = verify_seal(SEAL, comm_r, comm_d, prover, sector, ticket, seed, &aggregate)?;
        ensure!(valid, "the aggregate does not verify");
        let verifying = start.elapsed().as_secs_f64();
        println!("{run}  aggregation {aggregating:6.3} s  verification {verifying:6.3} s");
    }
    Ok(())
}
