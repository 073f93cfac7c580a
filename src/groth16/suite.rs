//! The prover and the setup on any back end, against bellperson's.

use bellperson::groth16::{
    Parameters, Proof, create_proof, create_random_proof, generate_random_parameters,
    prepare_verifying_key, verify_proof,
};
use blstrs::{Bls12, Scalar};
use ff::Field;
use tempfile::NamedTempFile;

use super::{Blinding, KeyFile, Plan, Stopwatch, generate};
use crate::{
    backend::{Backend, suite::rng},
    r1cs::{
        Matrices, record,
        reference::{Synthesis, Toy},
    },
};

const TOYS: [Toy; 2] = [Toy { seed: 11, blocks: 3 }, Toy { seed: 12, blocks: 3 }];

fn matrices() -> Matrices {
    record(Toy { blocks: 1, ..TOYS[0] }, TOYS[0].blocks).unwrap()
}

fn bytes(proof: &Proof<Bls12>) -> Vec<u8> {
    let mut bytes = Vec::new();
    proof.write(&mut bytes).unwrap();
    bytes
}

fn accepts(key: &Parameters<Bls12>, toy: Toy, proof: &Proof<Bls12>) -> bool {
    let inputs = &Synthesis::of(toy).variables()[1..key.vk.ic.len()];
    verify_proof(&prepare_verifying_key(&key.vk), proof, inputs).unwrap()
}

/// With bellperson's key and the one derived from it: resident, partly streamed, and all streamed.
pub fn fixed_blinding_gives_bellpersons_bytes(backend: &impl Backend) {
    let rng = &mut rng();
    let theirs = generate_random_parameters::<Bls12, _, _>(TOYS[0], rng).unwrap();
    let file = NamedTempFile::new().unwrap();
    theirs.write(&file).unwrap();
    let public = || Plan::new(KeyFile::open(file.path()).unwrap(), matrices().into()).unwrap();
    let derived = NamedTempFile::new().unwrap();
    public().derive(backend, derived.as_file(), derived.path(), || ()).unwrap();
    let plans = [public(), public().with_derived(derived.path()).unwrap()];
    let witnesses = TOYS.map(|toy| backend.load_witness(&Synthesis::of(toy).witness()).unwrap());

    for (plan, halves) in plans.iter().flat_map(|plan| [2, 1, 0].map(|halves| (plan, halves))) {
        let key = plan.load(backend, plan.point_bytes() * halves / 2).unwrap();
        let watch = &mut Stopwatch::start(backend).unwrap();
        let sums = key.sums(watch, &witnesses.each_ref()).unwrap();
        for ((toy, witness), sums) in TOYS.into_iter().zip(&witnesses).zip(sums) {
            let quotient = key.quotient(watch, witness).unwrap();
            let random = Blinding::random(&mut *rng);
            let expected = create_proof(toy, &theirs, Scalar::ZERO, random.shift).unwrap();
            let unscaled =
                key.header.assemble(&sums, quotient, Blinding { scale: Scalar::ONE, ..random });
            assert_eq!(bytes(&unscaled), bytes(&expected));

            let proof = key.header.assemble(&sums, quotient, random);
            let a = (expected.a * random.scale.invert().unwrap()).into();
            assert_eq!(
                bytes(&proof),
                bytes(&Proof { a, b: (expected.b * random.scale).into(), c: expected.c })
            );
            assert!(accepts(&theirs, toy, &proof));
        }
    }
}

pub fn bellperson_proves_with_our_key(backend: &impl Backend) {
    let mut file = Vec::new();
    generate(backend, &matrices(), rng(), &mut file).unwrap();
    let key = Parameters::<Bls12>::read(&file[..], true).unwrap();
    let proof = create_random_proof(TOYS[0], &key, &mut rng()).unwrap();
    assert!(accepts(&key, TOYS[0], &proof));
    assert!(!accepts(&key, TOYS[1], &proof));
}
