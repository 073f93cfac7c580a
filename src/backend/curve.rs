//! The two groups of BLS12-381, with the bulk operations of blst that blstrs does not wrap.

#![allow(unsafe_code)]

use std::ptr;

use blstrs::{G1Projective, G2Projective, Scalar};
use ff::Field;
use group::{
    UncompressedEncoding,
    prime::{PrimeCurve, PrimeCurveAffine},
};
use rayon::prelude::*;

/// G1 or G2. In memory a point is blst's: Jacobian or affine coordinates in Montgomery form.
pub trait Curve: PrimeCurve<Scalar = Scalar, Affine: UncompressedEncoding> {
    /// The suffix of this group's kernels.
    #[cfg(feature = "cuda")]
    const NAME: &str;
    /// The GPU's threads that hold one point.
    #[cfg(feature = "cuda")]
    const LANES: usize = Self::BYTES / G1Projective::BYTES;
    /// The size of an affine point, in memory and in a key file.
    const BYTES: usize = size_of::<Self::Affine>();

    /// The plain sum, by batched affine additions.
    fn sum_affine(points: &[Self::Affine]) -> Self;

    /// Adds each addend to its sum, for one inversion.
    fn add_each(sums: &mut [Self::Affine], addends: &[Self::Affine]);

    /// Affine forms, for one inversion.
    fn normalize(points: &[Self]) -> Vec<Self::Affine>;

    /// One signed window of Pippenger's method, over two or more points and little-endian scalars.
    fn window_sum(points: &[Self::Affine], scalars: &[[u8; 32]], bit: usize, width: usize) -> Self;

    /// A key file's point. It is on the curve; as upstream's prover does, we leave the subgroup to
    /// the verifier, since that check costs more than a proof.
    fn decode(bytes: &[u8]) -> Option<Self::Affine> {
        const COMPRESSED: u8 = 0x80;
        let mut encoding = <Self::Affine as UncompressedEncoding>::Uncompressed::default();
        encoding.as_mut().copy_from_slice(bytes);
        let point = Option::from(Self::Affine::from_uncompressed_unchecked(&encoding));
        point.filter(|_| bytes[0] & COMPRESSED == 0)
    }

    /// The points as a key file holds them.
    fn encode(points: &[Self::Affine]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(points.len() * Self::BYTES);
        points.iter().for_each(|point| bytes.extend_from_slice(point.to_uncompressed().as_ref()));
        bytes
    }

    /// For multiplying the generator `count` times: a window width, and a table whose entry
    /// `w * 2^width + d` is the generator times `d * 2^(w * width)`.
    fn generator_table(count: usize) -> (usize, Vec<Self::Affine>) {
        let width = (count.max(1).ilog2() as usize).saturating_sub(3).clamp(2, 16);
        let next = |base: &Self| Some((0..width).fold(*base, |point, _| point.double()));
        let bases = std::iter::successors(Some(Self::generator()), next);
        let bases: Vec<Self> = bases.take(255usize.div_ceil(width)).collect();
        let table = bases.into_par_iter().flat_map_iter(|base| {
            let multiples =
                std::iter::successors(Some(Self::identity()), |point| Some(*point + base));
            Self::normalize(&multiples.take(1 << width).collect::<Vec<_>>())
        });
        (width, table.collect())
    }
}

/// [`Curve::add_each`], given the way from a point to its coordinates and back. blstrs does not export
/// their field.
fn add_each<A: PrimeCurveAffine, F: Field>(
    sums: &mut [A],
    addends: &[A],
    coordinates: impl Fn(&A) -> (F, F),
    point: impl Fn(F, F) -> A,
) {
    assert_eq!(sums.len(), addends.len());
    // Each chord's rise is multiplied by the runs before it, so that one inverse gives every slope.
    let (mut chords, mut runs) = (Vec::with_capacity(sums.len()), F::ONE);
    for (sum, addend) in sums.iter_mut().zip(addends) {
        let ((x, y), (other_x, other_y)) = (coordinates(sum), coordinates(addend));
        let run = other_x - x;
        if sum.is_identity().into() {
            *sum = *addend;
        } else if addend.is_identity().into() {
            continue;
        } else if run.is_zero_vartime() {
            *sum = group::Curve::to_affine(&(sum.to_curve() + *addend));
        } else {
            chords.push((sum, other_x, run, (other_y - y) * runs));
            runs *= &run;
        }
    }
    let mut over_runs = runs.invert().expect("no run is zero");
    for (sum, other_x, run, rise) in chords.into_iter().rev() {
        let ((x, y), slope) = (coordinates(sum), rise * over_runs);
        over_runs *= &run;
        let new_x = slope.square() - x - other_x;
        *sum = point(new_x, slope * (x - new_x) - y);
    }
}

// In every call below, blstrs's points are transparent wrappers of blst's, and blst reads a list of
// pointers whose second is null as one array.
macro_rules! curve {
    ($point:ty, $name:literal, $add:ident, $to_affine:ident, $tile:ident, $scratch:ident) => {
        impl Curve for $point {
            #[cfg(feature = "cuda")]
            const NAME: &str = $name;

            fn sum_affine(points: &[Self::Affine]) -> Self {
                let mut sum = <Self as group::Group>::identity();
                let list = [points.as_ptr().cast(), ptr::null()];
                // SAFETY: the array holds `points.len()` points.
                unsafe { blst::$add(sum.as_mut(), list.as_ptr(), points.len()) };
                sum
            }

            fn add_each(sums: &mut [Self::Affine], addends: &[Self::Affine]) {
                let point = |x, y| Self::Affine::from_raw_unchecked(x, y, false);
                add_each(sums, addends, |point| (point.x(), point.y()), point)
            }

            fn normalize(points: &[Self]) -> Vec<Self::Affine> {
                let mut affine = vec![Self::Affine::identity(); points.len()];
                let list = [points.as_ptr().cast(), ptr::null()];
                // SAFETY: both arrays hold `points.len()` points.
                unsafe {
                    blst::$to_affine(affine.as_mut_ptr().cast(), list.as_ptr(), points.len())
                };
                affine
            }

            fn window_sum(
                points: &[Self::Affine],
                scalars: &[[u8; 32]],
                bit: usize,
                width: usize,
            ) -> Self {
                assert!(
                    points.len() >= 2 && points.len() == scalars.len() && bit <= 255 && width > 0
                );
                let mut sum = <Self as group::Group>::identity();
                let point_list = [points.as_ptr().cast(), ptr::null()];
                let scalar_list = [scalars.as_ptr().cast(), ptr::null()];
                // SAFETY: the lengths are checked above. For no points blst gives the size of one
                // bucket, and a signed window needs 2^(width - 1) of them, zeroed.
                unsafe {
                    let mut buckets = vec![0u64; (blst::$scratch(0) / 8) << (width - 1)];
                    blst::$tile(
                        sum.as_mut(),
                        point_list.as_ptr(),
                        points.len(),
                        scalar_list.as_ptr(),
                        255,
                        buckets.as_mut_ptr(),
                        bit,
                        width,
                    );
                }
                sum
            }
        }
    };
}

curve!(
    G1Projective,
    "g1",
    blst_p1s_add,
    blst_p1s_to_affine,
    blst_p1s_tile_pippenger,
    blst_p1s_mult_pippenger_scratch_sizeof
);
curve!(
    G2Projective,
    "g2",
    blst_p2s_add,
    blst_p2s_to_affine,
    blst_p2s_tile_pippenger,
    blst_p2s_mult_pippenger_scratch_sizeof
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn affine_additions_of_any_two_points_match_blst() {
        fn check<C: Curve>() {
            let (p, q) = (C::generator(), C::generator() * Scalar::from(99));
            let points = [C::identity(), p, -p, q, p.double()];
            let (a, b): (Vec<C>, Vec<C>) =
                points.iter().flat_map(|&a| points.map(|b| (a, b))).unzip();
            let affine = |points: &[C]| points.iter().map(C::to_affine).collect::<Vec<_>>();
            let mut sums = affine(&a);
            C::add_each(&mut sums, &affine(&b));
            assert!(sums.iter().map(|sum| sum.to_curve()).eq(a.iter().zip(b).map(|(&a, b)| a + b)));
        }
        check::<G1Projective>();
        check::<G2Projective>();
    }
}
