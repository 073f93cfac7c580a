//! The arithmetic that a Groth16 prover needs, on the CPU or on a GPU.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod curve;
mod memory;
mod pacer;
mod source;
#[cfg(test)]
pub mod suite;
mod twiddles;

use std::{
    io::Write,
    ops::{Range, RangeInclusive},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use blstrs::{G1Projective, Scalar};

pub use self::{
    curve::Curve,
    memory::{Memory, NoRoom, is_out_of_memory},
    pacer::{Pacer, Turn},
    source::{PointSource, Subset},
    twiddles::twiddle_bytes,
};
use crate::r1cs::{Baseline, Mask, Matrices, Side, Sparse, Witness};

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
    /// Of all the witnesses loaded at once, by [`Witness::loaded_bytes`].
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
pub struct Rows<'a, B: Backend> {
    pub matrices: &'a B::Matrices,
    pub side: Side,
    pub range: Range<usize>,
    /// One is taken from each row that is in it.
    pub shift: Option<&'a B::Mask>,
    /// A witness's [head](Matrices::head), and the other variables that these rows read.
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

/// A lane of a device: a queue of work with memory of its own. The lanes of a device run side by
/// side, and each may use the keys that another has loaded.
///
/// One thread computes on a lane. Others may call its `load_` methods meanwhile.
pub trait Backend: Send + Sync + Sized + 'static {
    type Matrices: Send + Sync;
    type Mask: Send + Sync;
    type Points<C: Curve>: Send + Sync;
    type Witness: Send + Sync;
    /// A power of two of scalars, in the lane's working memory.
    type Vector;
    /// A moment on the device's own clock.
    type Mark;

    fn describe(&self) -> String;

    /// The device's memory as it is now.
    fn memory(&self) -> Memory;

    /// Another lane, with its memory set aside so that proving allocates none. A device's first
    /// lane has no memory, and serves only to make keys and lanes.
    fn lane(&self, demand: Demand) -> Result<Self>;

    /// A lane with no twiddles that takes its memory from this one's working memory. The caller must
    /// let only one of the two work at a time.
    fn inner_lane(&self, demand: Demand) -> Result<Self> {
        self.lane(demand)
    }

    fn pacer(&self) -> &Pacer;

    /// Lets this thread drop what the device holds.
    fn attach(&self) -> Result<()> {
        Ok(())
    }

    /// All that has been copied from the host to the device, by any lane.
    fn uploaded_bytes(&self) -> u64 {
        0
    }

    /// Whether an error came from the device, and so may have left the process unable to use it.
    fn is_fault(_: &anyhow::Error) -> bool {
        false
    }

    /// The moment at which the work queued so far ends.
    fn mark(&self) -> Result<Self::Mark>;

    /// Waits for `end`.
    fn between(&self, start: &Self::Mark, end: &Self::Mark) -> Result<Duration>;

    /// Waits for any work that is still queued.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    /// [`Self::finish`] for benchmarks, which must not count the time that a thread takes to wake.
    fn finish_spinning(&self) -> Result<()> {
        self.finish()
    }

    /// With a baseline, they are multiplied by each witness less that.
    fn load_matrices(
        &self,
        matrices: &Arc<Matrices>,
        baseline: Option<&Arc<Baseline>>,
    ) -> Result<Self::Matrices>;

    fn load_mask(&self, mask: &Mask) -> Result<Self::Mask>;

    /// Fails on a point that is not on the curve.
    fn load_points<C: Curve>(&self, source: PointSource, stay: Stay) -> Result<Self::Points<C>>;

    /// The range starts at a multiple of 64.
    fn load_witness(&self, witness: &Witness, variables: Range<usize>) -> Result<Self::Witness>;

    fn zeros(&self, len: usize) -> Result<Self::Vector>;

    /// No two of the rows may have one element of `out`.
    fn evaluate_into(
        &self,
        rows: Rows<Self>,
        sink: &Sink<Self::Vector>,
        out: &mut Self::Vector,
    ) -> Result<()>;

    /// A z and B z, as values on the domain. One is taken from each row of A z that is in `shift`.
    fn evaluate(
        &self,
        matrices: &Self::Matrices,
        z: &Self::Witness,
        order: Order,
        shift: Option<&Self::Mask>,
    ) -> Result<[Self::Vector; 2]>;

    fn ntt(&self, vector: &mut Self::Vector, transform: Transform) -> Result<()>;

    fn bit_reverse(&self, vector: &mut Self::Vector) -> Result<()>;

    /// From a polynomial f's values on the domain, in natural order, to those of n X f'.
    ///
    /// That is linear, so it can be done in parts of length m. A part's input is the sum of each
    /// run q of m values times z^q, where z is its twist. Run q of the result is the sum of each
    /// part's output times z^-q.
    fn slopes(&self, vector: &mut Self::Vector, part: Part) -> Result<()>;

    /// The element-wise product.
    fn product(&self, a: &Self::Vector, b: &Self::Vector) -> Result<Self::Vector>;

    /// The same, in the memory of `a`.
    fn product_in_place(&self, a: Self::Vector, b: Self::Vector) -> Result<Self::Vector>;

    /// The sum of two vectors, each times its weight.
    fn combine(&self, x: (Self::Vector, Scalar), y: (Self::Vector, Scalar))
    -> Result<Self::Vector>;

    /// From polynomials' values on the domain, in natural order, to those of n X (a b)'.
    fn product_slopes(&self, a: Self::Vector, b: Self::Vector) -> Result<Self::Vector>;

    /// [`Self::product_slopes`] of A z and B z, where the back end has a faster way to that: with a
    /// baseline, it may keep most of their rows as bytes. `None` if it has none, or no room for it.
    fn narrow_product_slopes(
        &self,
        _matrices: &Self::Matrices,
        _z: &Self::Witness,
    ) -> Result<Option<Self::Vector>> {
        Ok(None)
    }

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

    /// Adds each of `points` times the scalar for its index to a sum, from the one at `first` on.
    fn add_multiples(
        &self,
        sums_and_first: (&mut Self::Points<G1Projective>, usize),
        points: &Self::Points<G1Projective>,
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

    /// For tests and benchmarks.
    fn vector(&self, values: &[Scalar]) -> Self::Vector;

    #[cfg(test)]
    fn values(&self, vector: &Self::Vector) -> Vec<Scalar>;
}
