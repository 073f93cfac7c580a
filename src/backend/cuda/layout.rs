//! Host values as the kernels see them. Each struct mirrors the one of its name in `cuda/`.

use blstrs::Scalar;

use crate::backend::{Curve, MAX_BATCH};

pub fn scalar_bytes(scalars: &[Scalar]) -> &[u8] {
    // SAFETY: a scalar is four limbs and no padding.
    unsafe { std::slice::from_raw_parts(scalars.as_ptr().cast(), size_of_val(scalars)) }
}

pub fn affine_bytes<C: Curve>(points: &[C::Affine]) -> &[u8] {
    // SAFETY: an affine point of either group is limbs and no padding.
    unsafe { std::slice::from_raw_parts(points.as_ptr().cast(), size_of_val(points)) }
}

pub fn point_bytes_mut<C: Curve>(points: &mut [C]) -> &mut [u8] {
    // SAFETY: a projective point of either group is limbs and no padding, and blst's arithmetic is
    // memory-safe on any limbs.
    unsafe { std::slice::from_raw_parts_mut(points.as_mut_ptr().cast(), size_of_val(points)) }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Mask {
    pub words: u64,
    pub ranks: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Witness {
    pub ones: u64,
    pub wide: Mask,
    pub values: u64,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Action {
    Set,
    SetBitReversed,
    Add,
    Multiply,
    AddProduct,
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct RowValues {
    pub weight: Scalar,
    pub values: u64,
    pub factors: u64,
    pub shift: Mask,
    pub first: u32,
    pub end: u32,
    pub log_length: u32,
    pub log_factors: u32,
    pub action: Action,
    pub weighted: u32,
}

#[repr(C)]
pub struct SparseProduct {
    pub out: RowValues,
    pub starts: u64,
    pub terms: u64,
    pub instances: u64,
    pub ports: u64,
    pub coefficients: u64,
    pub head: Witness,
    pub rest: Witness,
    pub head_end: u32,
    pub instance_count: u32,
}

#[repr(C)]
pub struct NttPass {
    pub from: u64,
    pub to: u64,
    pub twiddles: u64,
    pub matrices: u64,
    pub log_n: u32,
    pub first_stage: u32,
    pub stages: u32,
    pub root_node: u32,
    pub log_parts: u32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Windows {
    pub first_bit: u32,
    pub width: u32,
    pub count: u32,
    pub per_pass: u32,
}

#[repr(C)]
pub struct ScalarSet {
    pub scalars: u64,
    pub points: u64,
    pub count: u32,
    pub stride: u32,
    pub index: u32,
    pub sets: u32,
}

#[repr(C)]
pub struct Selection {
    pub used: Mask,
    pub first: u32,
    pub end: u32,
}

#[repr(C)]
pub struct Batch {
    pub ones: [u64; MAX_BATCH],
    pub count: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct Level {
    pub digits: u64,
    pub points: u64,
    pub entries: u64,
    pub count: u64,
    pub cursors: u64,
    pub out: u64,
    pub splits: u64,
    pub rest: u64,
    pub n: u32,
    pub shift: u32,
    pub bits: u32,
}

#[repr(C)]
pub struct Carries {
    pub points: u64,
    pub buckets: u64,
    pub count: u32,
}

#[repr(C)]
pub struct Pairs {
    pub entries: u64,
    pub entry_count: u64,
    pub points: u64,
    pub sums: u64,
    pub claimed: u64,
    pub scratch: u64,
    pub scratch_rows: u32,
}
