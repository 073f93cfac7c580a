//! Makes valid Groth16 proofs of any public inputs, as the holder of a verifying key's trapdoor can.

use bellperson::groth16::{Proof, VerifyingKey};
use blstrs::{Bls12, G1Affine, G2Affine, Scalar};
use ff::Field;
use group::prime::PrimeCurveAffine;
use rand::Rng;

fn g1(logarithm: Scalar) -> G1Affine {
    (G1Affine::generator() * logarithm).into()
}

fn g2(logarithm: Scalar) -> G2Affine {
    (G2Affine::generator() * logarithm).into()
}

/// The logarithms of a verifying key's points. Those of gamma and delta are 1.
pub struct Simulator {
    alpha: Scalar,
    beta: Scalar,
    /// For the constant, and then for each public input.
    inputs: Vec<Scalar>,
}

impl Simulator {
    pub fn new(inputs: usize, rng: &mut impl Rng) -> Self {
        let mut random = || Scalar::random(&mut *rng);
        Self { alpha: random(), beta: random(), inputs: (0..=inputs).map(|_| random()).collect() }
    }

    pub fn verifying_key(&self) -> VerifyingKey<Bls12> {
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

    pub fn proof(&self, inputs: &[Scalar], rng: &mut impl Rng) -> Vec<u8> {
        let [a, b] = [(); 2].map(|()| Scalar::random(&mut *rng));
        let public: Scalar = self.inputs[1..].iter().zip(inputs).map(|(k, x)| k * x).sum();
        let c = a * b - self.alpha * self.beta - self.inputs[0] - public;
        let mut bytes = Vec::new();
        Proof::<Bls12> { a: g1(a), b: g2(b), c: g1(c) }.write(&mut bytes).unwrap();
        bytes
    }
}
