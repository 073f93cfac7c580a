//! The steps of a proof.

use std::{ops::Range, time::Duration};

use anyhow::Result;
use blstrs::Scalar;

use super::{Curve, DeviceBackend, Order, Pacer, Part, Rows, Selection, Sink, Transform};
use crate::r1cs::Witness;

/// A lane: a sequence of work on a device, with memory of its own. A device's lanes run side by side.
///
/// One thread computes on a lane. Others may load witnesses into it meanwhile.
pub trait LaneBackend: DeviceBackend {
    type Witness: Send + Sync;
    /// A power of two of scalars, in the lane's working memory.
    type Vector;
    /// A moment on the device's own clock.
    type Mark;

    fn pacer(&self) -> &Pacer;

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

    /// For each of up to [`MAX_BATCH`](super::MAX_BATCH) witnesses, the sum of the points times their variables.
    fn witness_msm<C: Curve>(
        &self,
        points: &Self::Points<C>,
        selection: Selection<Self::Mask>,
        witnesses: &[&Self::Witness],
    ) -> Result<Vec<C>>;

    /// For tests and benchmarks.
    fn vector(&self, values: &[Scalar]) -> Self::Vector;

    #[cfg(test)]
    fn values(&self, vector: &Self::Vector) -> Vec<Scalar>;
}
