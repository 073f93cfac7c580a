//! The arithmetic that a Groth16 prover needs, on the CPU or on a GPU.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod curve;
mod device;
mod key_making;
mod lane;
mod memory;
mod pacer;
mod source;
#[cfg(test)]
pub mod suite;
mod twiddles;

use std::ops::{Range, RangeInclusive};

use blstrs::Scalar;

pub use self::{
    curve::Curve,
    device::DeviceBackend,
    key_making::KeyBackend,
    lane::LaneBackend,
    memory::{Memory, NoRoom, is_out_of_memory},
    pacer::{Pacer, Turn},
    source::{PointSource, Subset},
    twiddles::twiddle_bytes,
};
use crate::r1cs::Side;

/// The most witnesses that share one pass over a key's points.
pub const MAX_BATCH: usize = 16;

/// The least working memory, besides its scalars, in which a back end does any MSM.
pub const LEAST_SCRATCH_BYTES: u64 = 8 << 20;

/// The greatest of `range` that fits, or else its least. All that fit come before all that do not.
pub fn last_fitting(range: RangeInclusive<usize>, fits: impl Fn(usize) -> bool) -> usize {
    let (mut fitting, mut too_large) = (*range.start(), range.end() + 1);
    while too_large - fitting > 1 {
        let middle = fitting.midpoint(too_large);
        *if fits(middle) { &mut fitting } else { &mut too_large } = middle;
    }
    fitting
}

/// How long loaded points stay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stay {
    Resident,
    /// In the lane's own memory, which holds two such pieces at a time.
    Streamed,
    /// While a key is derived. If the device has no room, it reaches into the host's memory.
    Anywhere,
}

/// Values are in bit-reversed order and coefficients in natural order. The coset is that of the
/// 2n-th roots of unity outside the domain, where X^n = -1.
#[derive(Clone, Copy, Debug)]
pub enum Transform {
    /// From values on the domain to n times the coefficients.
    FromDomain,
    /// From coefficients to values on the coset.
    ToCoset,
    /// From values on the coset to n times the coefficients.
    FromCoset,
}

impl Transform {
    /// The node of the twiddle tree that stands for X^n - 1 or X^n + 1.
    fn root_node(self) -> usize {
        match self {
            Self::FromDomain => 0,
            Self::ToCoset | Self::FromCoset => 1,
        }
    }

    fn is_inverse(self) -> bool {
        !matches!(self, Self::ToCoset)
    }
}

/// The generator of the domain, or its inverse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Root {
    Forward,
    Inverse,
}

/// Where a vector keeps the value of each row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Natural,
    BitReversed,
}

/// The memory of a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// For twiddles as matrices. With less than [`twiddle_bytes`], some NTTs are a little slower.
    pub twiddle_bytes: u64,
    /// For vectors, and for MSMs, which go in as many chunks as what is left of it requires.
    pub work_bytes: u64,
    /// Of all the witnesses loaded at once, by [`Witness::loaded_bytes`](crate::r1cs::Witness::loaded_bytes).
    pub witness_bytes: u64,
    /// Of each of its two streamed pieces.
    pub piece_bytes: u64,
}

impl Demand {
    pub fn bytes(self) -> u64 {
        self.work_bytes + self.witness_bytes + 2 * self.piece_bytes + self.twiddle_bytes
    }
}

/// One of a power of two of equal parts of a transform's bit-reversed output.
#[derive(Clone, Copy)]
pub struct Part {
    pub index: usize,
    pub of: usize,
}

impl Part {
    pub const WHOLE: Self = Self { index: 0, of: 1 };

    /// The part is the transform of its input modulo X^m - z, where m is the part's length. This
    /// is z for [`Root::Forward`], and otherwise its inverse.
    pub fn twist(self, root: Root) -> Scalar {
        let twiddle = twiddles::Twiddles::of(root).get(self.index);
        twiddle * twiddle
    }
}

/// Some rows of one matrix times a witness.
pub struct Rows<'a, B: LaneBackend> {
    pub matrices: &'a B::Matrices,
    pub side: Side,
    pub range: Range<usize>,
    /// One is taken from each row that is in it.
    pub shift: Option<&'a B::Mask>,
    /// A witness's [head](crate::r1cs::Matrices::head), and the other variables that these rows read.
    pub head: &'a B::Witness,
    pub z: &'a B::Witness,
}

/// What a row's value does to an element of a vector. Row i has element i, modulo the length.
pub enum Sink<'a, V> {
    /// Adds the value times a weight.
    Add(Scalar),
    Multiply,
    /// Adds the value times a weight and another vector's element.
    AddProduct(Scalar, &'a V),
}

/// The variables of a range that have points: one each, in order, for those in `used`.
/// The range starts at a multiple of 64, and ends at one or at the last variable.
pub struct Selection<'a, M> {
    pub used: &'a M,
    pub variables: Range<usize>,
    /// The place of the first of those points.
    pub first_point: usize,
}

/// The CPU or a GPU, with all that the prover and the making of keys need.
pub trait Backend: LaneBackend + KeyBackend {}

impl<B: LaneBackend + KeyBackend> Backend for B {}
