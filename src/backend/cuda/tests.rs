//! These need a GPU, or the emulator in `tests/emulator`, so they run only with `--ignored`.

use blst::{blst_fp, blst_fp2};
use blstrs::{G1Affine, G2Affine};
use ff::Field;
use group::prime::PrimeCurveAffine;

use super::{
    Card, Cuda,
    chains::Chaining,
    queue::{Grid, launch},
};
use crate::backend::{
    Backend,
    suite::{self, backend_suite, rng},
};

fn gpu() -> Cuda {
    Cuda::new(Card::first().unwrap()).unwrap()
}

backend_suite!(gpu(), #[ignore = "needs a GPU"]);

/// The suite's MSMs are too small to be added in chains unasked.
#[test]
#[ignore = "needs a GPU"]
fn msms_in_chains_match_the_same_references() {
    let card = Card { chaining: Chaining::Always, multiprocessors: 1, ..Card::first().unwrap() };
    let gpu = suite::lane(Cuda::new(card).unwrap());
    suite::msms_match_double_and_add(&gpu);
    suite::large_msms_match_their_logarithms(&gpu);
    suite::witness_msms_match_their_logarithms(&gpu);
    suite::duplicates_count_each_time(&gpu);
}

/// blstrs does not export its coordinate fields, so `like` stands for the type.
fn probe<F: Field>(kernel: &str, _like: F, edges: Vec<F>) {
    let rng = &mut rng();
    let values: Vec<F> = edges
        .into_iter()
        .flat_map(|edge| [edge, -edge])
        .chain((0..12).map(|_| F::random(&mut *rng)))
        .collect();
    let pairs = || values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b)));
    let mut probes: Vec<[F; 8]> = pairs().map(|(a, b)| [a, b, a, a, a, a, a, a]).collect();
    let (gpu, count) = (gpu(), probes.len());
    // SAFETY: a coordinate is limbs and no padding.
    let bytes = unsafe {
        std::slice::from_raw_parts_mut(probes.as_mut_ptr().cast(), size_of_val(&probes[..]))
    };
    let buffer = gpu.uploader.copy(bytes).unwrap();
    // SAFETY: the buffer holds that many probes.
    unsafe {
        launch!(
            gpu.queue,
            kernel,
            Grid::of(count * size_of::<F>() / 48, 128),
            buffer.address(),
            count as u32
        )
        .unwrap()
    };
    gpu.queue.download(&buffer, bytes).unwrap();
    for (found, (a, b)) in probes.into_iter().zip(pairs()) {
        assert_eq!(
            found,
            [a, b, a + b, a - b, a * b, a.square(), a * b + b * b, a.invert().unwrap_or(F::ZERO)]
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn coordinate_arithmetic_matches_blst() {
    let top = 0x1a01_11ea_397f_e699;
    let limbs = [
        [0; 6],
        [1, 0, 0, 0, 0, 0],
        [!0, !0, !0, !0, !0, top],
        [0, 0, 0, 0, 0, top],
        [1 << 31, 1 << 63, !0, 0, !0, 0],
    ];
    let base = limbs.map(|l| blst_fp { l });
    probe("probe_g1", G1Affine::generator().x(), base.map(Into::into).to_vec());
    let extension = base.iter().flat_map(|&re| base.map(|im| blst_fp2 { fp: [re, im] }.into()));
    probe("probe_g2", G2Affine::generator().x(), extension.collect());
}

#[test]
#[ignore = "needs a GPU"]
fn the_drivers_errors_are_faults_and_our_own_are_not() {
    let gpu = gpu();
    let refused = super::Buffer::new(1 << 50).err().unwrap();
    assert!(Cuda::is_fault(&refused.context("loading")));
    assert!(!Cuda::is_fault(&gpu.work(1).err().unwrap()));
}
