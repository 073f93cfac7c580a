//! Host values as the bytes that the kernels read and write.

use blstrs::Scalar;

use super::abi::EqualRuns;
use crate::backend::Curve;

pub fn scalar_bytes(scalars: &[Scalar]) -> &[u8] {
    // SAFETY: a scalar is four limbs and no padding.
    unsafe { std::slice::from_raw_parts(scalars.as_ptr().cast(), size_of_val(scalars)) }
}

pub fn affine_bytes<C: Curve>(points: &[C::Affine]) -> &[u8] {
    // SAFETY: an affine point of either group is limbs and no padding.
    unsafe { std::slice::from_raw_parts(points.as_ptr().cast(), size_of_val(points)) }
}

pub fn run_bytes(runs: &[EqualRuns]) -> &[u8] {
    // SAFETY: the struct is words and no padding.
    unsafe { std::slice::from_raw_parts(runs.as_ptr().cast(), size_of_val(runs)) }
}

pub fn point_bytes_mut<C: Curve>(points: &mut [C]) -> &mut [u8] {
    // SAFETY: a projective point of either group is limbs and no padding, and blst's arithmetic is
    // memory-safe on any limbs.
    unsafe { std::slice::from_raw_parts_mut(points.as_mut_ptr().cast(), size_of_val(points)) }
}
