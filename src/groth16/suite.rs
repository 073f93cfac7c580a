//! The prover and the setup on any back end, against bellperson's.

use std::sync::Arc;

use bellperson::{
    Circuit,
    groth16::{
        Parameters, Proof, create_proof, create_random_proof, generate_random_parameters,
        prepare_verifying_key, verify_proof,
    },
};
use blstrs::{Bls12, Scalar};
use ff::Field;
use tempfile::NamedTempFile;

use super::{
    Ahead, Blinding, KeyFile, LaneInput, Need, Plan, generate,
    layout::{LaneLayout, Layout, PointBytes},
};
use crate::{
    backend::{Backend, Demand, suite::rng},
    r1cs::{
        Matrices, record,
        reference::{Mixer, Synthesis, Toy},
    },
};

const TOYS: [Toy; 2] = [Toy { seed: 11, blocks: 3 }, Toy { seed: 12, blocks: 3 }];
const MIXERS: [Mixer; 2] = [Mixer { seed: 11, blocks: 5 }, Mixer { seed: 12, blocks: 5 }];

fn matrices() -> Matrices {
    record(Toy { blocks: 1, ..TOYS[0] }, TOYS[0].blocks).unwrap()
}

fn bytes(proof: &Proof<Bls12>) -> Vec<u8> {
    let mut bytes = Vec::new();
    proof.write(&mut bytes).unwrap();
    bytes
}

fn accepts(key: &Parameters<Bls12>, circuit: impl Circuit<Scalar>, proof: &Proof<Bls12>) -> bool {
    let inputs = &Synthesis::of(circuit).variables()[1..key.vk.ic.len()];
    verify_proof(&prepare_verifying_key(&key.vk), proof, inputs).unwrap()
}

/// A key that bellperson generates for a circuit, and its file.
fn bellpersons_key(
    circuit: impl Circuit<Scalar>,
    rng: &mut impl rand::Rng,
) -> (Parameters<Bls12>, NamedTempFile) {
    let key = generate_random_parameters::<Bls12, _, _>(circuit, rng).unwrap();
    let file = NamedTempFile::new().unwrap();
    key.write(&file).unwrap();
    (key, file)
}

/// All resident; then lean in each number of parts, with more and more streamed or sliced.
fn layouts(plan: &Plan, witness_bytes: u64) -> [Layout; 4] {
    let need = Need { size: 0, witness_bytes, stored_bytes: 0, batch: TOYS.len(), matrix_bytes: 0 };
    let ((ample, _), all) = (plan.lay_out(need, u64::MAX).unwrap(), plan.point_bytes());
    let lane = |slots: usize, witness_bytes: u64, piece_bytes: u64| LaneLayout {
        demand: Demand { witness_bytes, piece_bytes, ..ample.main.demand },
        slots,
    };
    let (whole, piece) = (ample.main.demand.witness_bytes, (all.h / 4).max(64 * 192));
    let (kept, side) = (lane(2, whole, piece), Some(lane(0, witness_bytes, piece)));
    let sliced = lane(0, 24 * plan.matrices.variables as u64, piece);
    assert!(super::lean::stretches(&plan.matrices, sliced).unwrap().len() > 1);
    let resident = |h: u64, sums: u64| PointBytes { h, sums };
    [
        ample,
        Layout { main: kept, side, parts: Some(1), resident: resident(all.h, all.sums / 2) },
        Layout { main: kept, side, parts: Some(2), resident: resident(all.h / 5, 0) },
        Layout { main: sliced, side: None, parts: Some(4), resident: resident(0, 0) },
    ]
}

/// With bellperson's key and the one derived from it, in every kind of layout.
pub fn fixed_blinding_gives_bellpersons_bytes(backend: &impl Backend) {
    let rng = &mut rng();
    let (theirs, file) = bellpersons_key(MIXERS[0], rng);
    let matrices = Arc::new(record(Mixer { blocks: 1, ..MIXERS[0] }, MIXERS[0].blocks).unwrap());
    let public = Plan::new(KeyFile::open(file.path()).unwrap(), matrices.clone()).unwrap();
    let derived = NamedTempFile::new().unwrap();
    public.derive(backend, MIXERS[0].hints(), (derived.as_file(), derived.path()), drop).unwrap();
    let plans = [public, Plan::derived(derived.path(), None, matrices).unwrap()];
    let witnesses = MIXERS.map(|toy| (toy.seed, Synthesis::of(toy).witness()));
    let witness_bytes = witnesses[0].1.shape.bytes();
    let batch =
        LaneInput { own: &witnesses, ahead: &Ahead::default(), urgency: 0, progress: &|| () };

    let cases = plans.iter().flat_map(|plan| layouts(plan, witness_bytes).map(|at| (plan, at)));
    for (plan, layout) in cases {
        let key = plan.load(backend, layout).unwrap();
        let (sums, _) = key.sums(&batch).unwrap();
        if layout.parts == Some(2) {
            assert!(key.sums(&batch).unwrap().0 == sums, "backwards");
        }
        for (index, (toy, sums)) in MIXERS.into_iter().zip(sums).enumerate() {
            let (own, later) = witnesses[index..].split_at(1);
            let ahead = &Ahead::first_of(later);
            let (quotient, _) = key.quotient(&LaneInput { own, ahead, ..batch }).unwrap();
            let random = Blinding::random(&mut *rng);
            let expected = create_proof(toy, &theirs, Scalar::ZERO, random.shift).unwrap();
            let unscaled =
                key.header.assemble(&sums, quotient, Blinding { scale: Scalar::ONE, ..random });
            assert_eq!(bytes(&unscaled), bytes(&expected), "{layout:?}");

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

/// The file is the one that release derived from this seed's key.
pub fn a_key_derived_at_cc52efa_proves(backend: &impl Backend) {
    let rng = &mut rng();
    let (theirs, file) = bellpersons_key(TOYS[0], rng);
    let derived = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/cc52efa/toy.derived");
    let open = |public: Option<KeyFile>| Plan::derived(derived.as_ref(), public, matrices().into());
    assert!(format!("{:#}", open(None).err().unwrap()).contains("needs its .params file"));
    let plan = open(KeyFile::open(file.path()).ok()).unwrap();
    let own = &[(0, Synthesis::of(TOYS[1]).witness())];
    let task = LaneInput { own, ahead: &Ahead::default(), urgency: 0, progress: &|| () };

    for layout in layouts(&plan, own[0].1.shape.bytes()) {
        let key = plan.load(backend, layout).unwrap();
        let (sums, quotient) = (key.sums(&task).unwrap().0, key.quotient(&task).unwrap().0);
        let proof = key.header.assemble(&sums[0], quotient, Blinding::random(&mut *rng));
        assert!(accepts(&theirs, TOYS[1], &proof), "{layout:?}");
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
