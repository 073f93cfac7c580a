//! A non-interactive PoRep's aggregation. Proving its 13 partitions takes a CPU many minutes, so the
//! test simulates their proofs, as the holder of a verifying key's trapdoor can.

use std::{env, fs::File, process::Command, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use bellperson::groth16::{Proof, VerifyingKey, aggregate::AggregateProof};
use blstrs::{Bls12, G1Affine, G2Affine, Scalar};
use ff::Field;
use filecoin_proofs_api::seal::get_seal_inputs;
use group::prime::PrimeCurveAffine;
use rand::Rng;
use serde_json::Value;

use super::{Circuit, Kind, ProofType, Request, SectorSize, fields, porep, sample::Sample};
use crate::{
    backend::suite::rng,
    keys::{KeyFolder, upstream_variables},
};

fn g1(logarithm: Scalar) -> G1Affine {
    (G1Affine::generator() * logarithm).into()
}

fn g2(logarithm: Scalar) -> G2Affine {
    (G2Affine::generator() * logarithm).into()
}

/// The logarithms of a verifying key's points. Those of gamma and delta are 1.
struct Simulator {
    alpha: Scalar,
    beta: Scalar,
    /// For the constant, and then for each public input.
    inputs: Vec<Scalar>,
}

impl Simulator {
    fn new(inputs: usize, rng: &mut impl Rng) -> Self {
        let mut random = || Scalar::random(&mut *rng);
        Self { alpha: random(), beta: random(), inputs: (0..=inputs).map(|_| random()).collect() }
    }

    fn verifying_key(&self) -> VerifyingKey<Bls12> {
        VerifyingKey {
            alpha_g1: g1(self.alpha),
            beta_g1: g1(self.beta),
            beta_g2: g2(self.beta),
            gamma_g2: g2(Scalar::ONE),
            delta_g1: g1(Scalar::ONE),
            delta_g2: g2(Scalar::ONE),
            ic: self.inputs.iter().copied().map(g1).collect(),
        }
    }

    fn proof(&self, inputs: &[Scalar], rng: &mut impl Rng) -> Vec<u8> {
        let [a, b] = [(); 2].map(|()| Scalar::random(&mut *rng));
        let public: Scalar = self.inputs[1..].iter().zip(inputs).map(|(k, x)| k * x).sum();
        let c = a * b - self.alpha * self.beta - self.inputs[0] - public;
        let mut bytes = Vec::new();
        Proof::<Bls12> { a: g1(a), b: g2(b), c: g1(c) }.write(&mut bytes).unwrap();
        bytes
    }
}

/// Each partition's public inputs, as upstream computes them.
fn public_inputs(request: &[u8]) -> Vec<Vec<Scalar>> {
    let body: Value = serde_json::from_slice(request).unwrap();
    let c1 = BASE64_STANDARD.decode(body["vanilla_proof"].as_str().unwrap()).unwrap();
    let porep::Input { registered_proof, comm_r, comm_d, ticket, seed, .. } =
        serde_json::from_slice(&c1).unwrap();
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

#[test]
fn upstream_accepts_the_aggregate_unless_a_partitions_proof_is_wrong() {
    if ran_in_own_process() {
        return;
    }
    let name = "StackedDrg2KiBV1_2_Feat_NonInteractivePoRep";
    let proof_type = ProofType::find(Kind::Porep, name).unwrap();
    let request = Sample::new(proof_type, 1).request().unwrap();
    let (statement, inputs) =
        (Request::parse(&request).unwrap().statement, public_inputs(&request));
    assert!(statement.aggregates());
    assert_eq!((statement.partitions(), inputs.len()), (13, 13));

    let (keys, rng) = (KeyFolder::new(true), &mut rng());
    let simulator = Simulator::new(inputs[0].len(), rng);
    let path = keys.params_path(Circuit { kind: Kind::Porep, size: SectorSize::KiB2 }).unwrap();
    keys.ensure_srs().unwrap();
    simulator.verifying_key().write(File::create(path.with_extension("vk")).unwrap()).unwrap();

    let mut proofs: Vec<_> = inputs.iter().map(|inputs| simulator.proof(inputs, rng)).collect();
    let aggregate = statement.finish(proofs.concat()).unwrap();
    assert!(statement.verify(&aggregate).unwrap());
    assert_eq!(AggregateProof::<Bls12>::read(&aggregate[..]).unwrap().tmipp.gipa.nproofs, 16);

    proofs.swap(3, 4);
    assert!(!statement.verify(&statement.finish(proofs.concat()).unwrap()).unwrap());
}
