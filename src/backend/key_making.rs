//! The arithmetic on lists of points that generating and deriving a key need.

use std::io::Write;

use anyhow::Result;
use blstrs::{G1Projective, Scalar};

use super::{Curve, DeviceBackend, Root};
use crate::r1cs::Sparse;

pub trait KeyBackend: DeviceBackend {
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
}
