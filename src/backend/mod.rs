//! The arithmetic that a Groth16 prover needs, on the CPU or on a GPU.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod curve;
#[cfg(test)]
pub mod suite;
mod twiddles;

use std::{fs::File, io::Write, ops::Range, os::unix::fs::FileExt, sync::Arc, time::Duration};

use anyhow::Result;
use blstrs::{G1Projective, Scalar};

pub use self::curve::Curve;
use crate::r1cs::{Mask, Matrices, Sparse, Witness};

/// The most witnesses that share one pass over a key's points.
pub const MAX_BATCH: usize = 11;

/// The bytes of the pieces in which a circuit of this `size` reads points that are not resident:
/// a twenty-fourth of its query H, and at least the 64 points of one word of a mask.
pub fn piece_bytes(size: usize) -> u64 {
    4 * size.max(1 << 12) as u64
}

/// Consecutive points of a key file.
#[derive(Clone, Copy)]
pub struct PointSource<'a> {
    file: &'a File,
    offset: u64,
    /// Those of the `count` that come after these are at infinity.
    stored: usize,
    count: usize,
}

impl<'a> PointSource<'a> {
    pub fn new(file: &'a File, offset: u64, count: usize) -> Self {
        Self { file, offset, stored: count, count }
    }

    /// Filled up to `count` with points at infinity.
    pub fn padded(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// The points' encoding, from byte `start` of it.
    fn read<C: Curve>(&self, start: usize, out: &mut [u8]) -> Result<()> {
        const INFINITY: u8 = 0x40;
        let in_file = (self.stored * C::BYTES).saturating_sub(start).min(out.len());
        self.file.read_exact_at(&mut out[..in_file], self.offset + start as u64)?;
        for (byte, at) in out[in_file..].iter_mut().zip(start + in_file..) {
            *byte = if at % C::BYTES == 0 { INFINITY } else { 0 };
        }
        Ok(())
    }

    fn bad_point<C: Curve>(&self, index: usize) -> anyhow::Error {
        let at = self.offset + (index * C::BYTES) as u64;
        anyhow::anyhow!("the point at byte {at} is not on the curve")
    }
}

/// How long loaded points stay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stay {
    Resident,
    /// For one use, in reserved memory: two pieces of [`piece_bytes`] at a time.
    Streamed,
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

/// What proving needs besides a key's resident points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// The larger of the domain and the number of variables, as a power of two.
    pub size: usize,
    /// Of all the witnesses loaded at once.
    pub witness_bytes: u64,
    pub streams: bool,
}

impl Demand {
    /// The least demand that covers both.
    pub fn or(self, other: Self) -> Self {
        Self {
            size: self.size.max(other.size),
            witness_bytes: self.witness_bytes.max(other.witness_bytes),
            streams: self.streams || other.streams,
        }
    }

    fn stream_bytes(self) -> u64 {
        if self.streams { 2 * piece_bytes(self.size) } else { 0 }
    }
}

/// The variables of a range that have points: one each, in order, for those in `used`.
/// The range starts at a multiple of 64, and ends at one or at the last variable.
pub struct Selection<'a, M> {
    pub used: &'a M,
    pub variables: Range<usize>,
}

/// One thread computes. Others may call the `load_` methods meanwhile.
pub trait Backend: Send + Sync + 'static {
    type Matrices: Send + Sync;
    type Mask: Send + Sync;
    type Points<C: Curve>: Send + Sync;
    type Witness: Send + Sync;
    /// A power of two of scalars. At most three exist at a time, and one during `msm`.
    type Vector;
    /// A moment on the device's own clock.
    type Mark;

    fn describe(&self) -> String;

    /// The bytes that keys and working memory may take together.
    fn capacity(&self) -> u64;

    fn working_bytes(&self, demand: Demand) -> u64;

    /// All that has been copied from the host to a device.
    fn uploaded_bytes(&self) -> u64 {
        0
    }

    /// How much of a device's memory is in use, by any process. `None` if it is the host's.
    fn used_bytes(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Whether an error came from the device, and so may have left the process unable to use it.
    fn is_fault(_: &anyhow::Error) -> bool {
        false
    }

    /// The moment at which the work queued so far ends.
    fn mark(&self) -> Result<Self::Mark>;

    /// Waits for `end`.
    fn between(&self, start: &Self::Mark, end: &Self::Mark) -> Result<Duration>;

    /// Sets the working memory aside, so that proving allocates none. No witness may be loaded.
    fn reserve(&mut self, demand: Demand) -> Result<()>;

    fn load_matrices(&self, matrices: &Arc<Matrices>) -> Result<Self::Matrices>;

    fn load_mask(&self, mask: &Mask) -> Result<Self::Mask>;

    /// Fails on a point that is not on the curve.
    fn load_points<C: Curve>(&self, source: PointSource, stay: Stay) -> Result<Self::Points<C>>;

    fn load_witness(&self, witness: &Witness) -> Result<Self::Witness>;

    /// A z and B z, as values on the domain.
    fn evaluate(
        &self,
        matrices: &Self::Matrices,
        z: &Self::Witness,
        order: Order,
    ) -> Result<[Self::Vector; 2]>;

    fn ntt(&self, vector: &mut Self::Vector, transform: Transform) -> Result<()>;

    /// The element-wise product.
    fn product(&self, a: &Self::Vector, b: &Self::Vector) -> Result<Self::Vector>;

    /// The same, in the memory of `a`.
    fn product_in_place(&self, a: Self::Vector, b: Self::Vector) -> Result<Self::Vector>;

    /// The sum of two vectors, each times its weight.
    fn combine(&self, x: (Self::Vector, Scalar), y: (Self::Vector, Scalar))
    -> Result<Self::Vector>;

    /// From polynomials' values on the domain, in natural order, to those of n X (a b)'. One is
    /// first taken from each of a's values that is in `shift`. Only the places that `shift` spans
    /// are computed.
    fn product_slopes(
        &self,
        a: Self::Vector,
        b: Self::Vector,
        shift: &Self::Mask,
    ) -> Result<Self::Vector>;

    /// The sum of `points[i] * scalars[first + i]`.
    fn msm<C: Curve>(
        &self,
        points: &Self::Points<C>,
        scalars: &Self::Vector,
        first: usize,
    ) -> Result<C>;

    /// For each of up to [`MAX_BATCH`] witnesses, the sum of the points times their variables.
    fn witness_msm<C: Curve>(
        &self,
        points: &Self::Points<C>,
        selection: Selection<Self::Mask>,
        witnesses: &[&Self::Witness],
    ) -> Result<Vec<C>>;

    /// Writes the group's generator times each scalar, encoded as in a key file.
    fn write_multiples<C: Curve>(&self, scalars: &[Scalar], out: &mut dyn Write) -> Result<()>;

    /// Replaces point i of a power of two of them with the sum of each point j times w^(i j), where
    /// w is `root`.
    fn ntt_points(&self, points: &mut Self::Points<G1Projective>, root: Root) -> Result<()>;

    /// Multiplies each point by the scalar for its index.
    fn scale_points(
        &self,
        points: &mut Self::Points<G1Projective>,
        scalar: impl Fn(usize) -> Scalar + Sync,
    ) -> Result<()>;

    /// The matrix times the points. Its rows should be short, since each is one thread's work.
    fn sum_points(
        &self,
        points: &Self::Points<G1Projective>,
        matrix: &Sparse,
        coefficients: &[Scalar],
    ) -> Result<Vec<G1Projective>>;

    /// Writes the first `count` points, encoded as in a key file.
    fn write_points(
        &self,
        points: &Self::Points<G1Projective>,
        count: usize,
        out: &mut dyn Write,
    ) -> Result<()>;

    /// Waits for any work that is still queued.
    #[cfg(test)]
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    #[cfg(test)]
    fn vector(&self, values: &[Scalar]) -> Self::Vector;

    #[cfg(test)]
    fn values(&self, vector: &Self::Vector) -> Vec<Scalar>;
}
