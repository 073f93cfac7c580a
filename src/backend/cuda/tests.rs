//! These need a GPU, or the emulator in `tests/emulator`, so they run only with `--ignored`.

use blst::{blst_fp, blst_fp2, blst_fr};
use blstrs::{G1Affine, G2Affine, Scalar};
use ff::Field;
use group::prime::PrimeCurveAffine;
use rand::Rng;

use super::{
    Card, Cuda, Methods,
    abi::{SORT_TILE, Windows},
    chains::Chaining,
    memory::Buffer,
    msm::Scalars,
    sort::{ListSize, Sorter},
    stream::{Grid, launch},
    tile_sort::TileSort,
};
use crate::backend::{
    DeviceBackend, LaneBackend,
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
    let methods = Methods::both(Chaining::Always).into();
    let card = Card { methods, multiprocessors: 1, ..Card::first().unwrap() };
    let gpu = suite::lane(Cuda::new(card).unwrap());
    suite::msms_match_double_and_add(&gpu);
    suite::large_msms_match_their_logarithms(&gpu);
    suite::witness_msms_match_their_logarithms(&gpu);
    suite::duplicates_count_each_time(&gpu);
}

/// Enough scalars for both merges to join several lists, the last of them short.
#[test]
#[ignore = "needs a GPU"]
fn the_tile_sort_groups_digits_as_a_plain_sort_does_or_reports_a_crowd() {
    let (gpu, rng) = (suite::lane(gpu()), &mut rng());
    let mut scalar = |zeros: f64| match rng.gen_bool(zeros) {
        true => Scalar::ZERO,
        false => Scalar::random(&mut *rng),
    };
    let (n, equal) = (18 * SORT_TILE + 5, scalar(0.0));
    let dense: Vec<_> = (0..n).map(|_| scalar(0.0)).collect();
    let sparse: Vec<_> =
        (0..n).map(|i| scalar(if i / SORT_TILE == 3 { 1.0 } else { 0.3 })).collect();
    for (scalars, first_bit, width, count) in [
        (&dense[..], 255 - 2 * 7, 7, 2),
        (&sparse, 0, 14, 7),
        (&sparse, 255 - 4 * 19, 19, 4),
        (&dense[..SORT_TILE], 63, 9, 1),
        (&dense[..1], 32, 4, 3),
    ] {
        let windows = Windows { first_bit, width, count, per_pass: count };
        let mut found = tile_sorted(&gpu, scalars, windows).unwrap();
        assert!(found.is_sorted_by_key(|&[_, bucket]| bucket), "{windows:?}");
        found.sort();
        assert!(found == plain_entries(scalars, windows), "{windows:?}");
    }

    // Neighbours crowd the first merge, and scalars far apart only the second.
    let windows = Windows { first_bit: 0, width: 14, count: 2, per_pass: 2 };
    for is_equal in [|i| i < 2 * SORT_TILE, |i| i % 24 == 0] as [fn(usize) -> bool; 2] {
        let scalars: Vec<_> = (0..n).map(|i| if is_equal(i) { equal } else { dense[i] }).collect();
        assert_eq!(tile_sorted(&gpu, &scalars, windows), None);
    }
}

/// Each entry's point and bucket, unless the digits are crowded.
fn tile_sorted(gpu: &Cuda, scalars: &[Scalar], windows: Windows) -> Option<Vec<[u32; 2]>> {
    let (n, count, vector) = (scalars.len(), windows.count as usize, gpu.vector(scalars));
    let (digits, buckets) = (n * count, count << (windows.width - 1));
    let [tiles, spare, out] = [
        Sorter::Tiles.cut(digits),
        Sorter::Tiles.spare(digits, buckets),
        ListSize::sorted(digits, buckets),
    ]
    .map(|size| gpu.list(size).unwrap());
    let (sort, crowded) = (TileSort::new(n, windows.width), gpu.work(4).unwrap());
    gpu.stream.fill(&crowded, 0).unwrap();
    sort.cut(&gpu.stream, &Scalars { address: vector.address(), count: n }, windows, &tiles)
        .unwrap();
    sort.merge(&gpu.stream, (&tiles, 0..windows.count), [&out, &spare], &crowded).unwrap();
    let words = |buffer: &Buffer, count: usize| {
        let mut words = vec![0u32; count];
        gpu.stream.download(buffer, bytemuck::cast_slice_mut(&mut words)).unwrap();
        words
    };
    let (is_crowded, count) = (words(&crowded, 1)[0] != 0, words(&out.ends, 1)[0] as usize);
    assert!(!is_crowded || count == 0);
    (!is_crowded).then(|| words(&out.entries, 2 * count).as_chunks().0.to_vec())
}

/// The same in the order of their points, from the digits' definition in `cuda/digits.cuh`.
fn plain_entries(scalars: &[Scalar], windows: Windows) -> Vec<[u32; 2]> {
    let Windows { first_bit, width, count, .. } = windows;
    let mut entries = Vec::new();
    for (point, &scalar) in (0..).zip(scalars) {
        let is_high = blst_fr::from(scalar).l[3] >> 62 != 0;
        // In two's complement, s - r is r - s - 1 with every bit flipped.
        let least = Scalar::from(blst_fr { l: [1, 0, 0, 0] });
        let limbs = blst_fr::from(if is_high { -scalar - least } else { scalar }).l;
        let bit = |k: u32| i32::from((limbs[k as usize / 64] >> (k % 64) & 1 == 1) != is_high);
        for window in 0..count {
            let first = first_bit + window * width;
            let digit = (0..width).map(|k| bit(first + k) << k).sum::<i32>()
                + first.checked_sub(1).map_or(0, bit)
                - (bit(first + width - 1) << width);
            if let Some(bucket) = digit.unsigned_abs().checked_sub(1) {
                entries.push([point | u32::from(digit < 0) << 31, window << (width - 1) | bucket]);
            }
        }
    }
    entries.sort();
    entries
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
            gpu.stream,
            kernel,
            Grid::of(count * size_of::<F>() / 48, 128),
            buffer.address(),
            count as u32
        )
        .unwrap()
    };
    gpu.stream.download(&buffer, bytes).unwrap();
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
    let refused = Buffer::new(1 << 50).err().unwrap();
    assert!(Cuda::is_fault(&refused.context("loading")));
    assert!(!Cuda::is_fault(&gpu.work(1).err().unwrap()));
}
