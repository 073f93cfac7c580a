//! A circuit whose first job must find everything warm.

use std::sync::{Once, OnceLock};

use bellperson::groth16::Proof;
use blstrs::{Bls12, G1Affine, G2Affine};
use group::prime::PrimeCurveAffine;

use crate::filecoin::{Circuit, Kind, ProofType, Request, Statement, sample::Sample};

pub struct Preload {
    pub circuit: Circuit,
    sample: OnceLock<Box<dyn Statement>>,
    verifier: Once,
}

impl From<Circuit> for Preload {
    fn from(circuit: Circuit) -> Self {
        Self { circuit, sample: OnceLock::new(), verifier: Once::new() }
    }
}

impl Preload {
    fn sample(&self) -> &dyn Statement {
        let make = || {
            let sectors = (self.circuit.kind == Kind::WindowPost).then_some(1);
            let sample = Sample { sectors, ..Sample::new(ProofType::current(self.circuit), 0) };
            let request = sample.request().expect("every current type has samples");
            Request::parse(&request).expect("a sample is valid").statement
        };
        &**self.sample.get_or_init(make)
    }

    /// The same as for each of its jobs.
    pub fn witness_bytes(&self) -> u64 {
        self.sample().witness_bytes().expect("a sample is valid")
    }

    /// Upstream prepares a verifying key at its first use, which takes seconds for a WindowPoSt.
    /// A proof that it rejects serves as well as any.
    pub fn warm_verifier(&self) {
        self.verifier.call_once(|| {
            let (g1, mut bytes) = (G1Affine::generator(), Vec::new());
            let proof = Proof::<Bls12> { a: g1, b: G2Affine::generator(), c: g1 };
            proof.write(&mut bytes).expect("a vector takes any bytes");
            let _ = self.sample().verify(&bytes.repeat(self.sample().partitions()));
        });
    }
}
