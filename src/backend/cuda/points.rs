//! Linear maps of a list of G1 points. They run once for a key, so they allocate as they go.

use std::io::Write;

use anyhow::Result;
use blstrs::{G1Projective, Scalar};
use bytemuck::cast_slice;
use group::Group;

use super::{
    Cuda,
    abi::{POINT_BLOCKS, POINT_THREADS},
    bytes::{point_bytes_mut, scalar_bytes},
    memory::Buffer,
    stream::{Grid, launch},
};
use crate::{
    backend::{Curve, Root},
    r1cs::Sparse,
};

const POINT: usize = G1Projective::BYTES;
/// The points whose scalars, or encodings, are on the GPU at a time.
const PIECE: usize = if cfg!(test) { 100 } else { 1 << 22 };

/// How many times a launch fills the GPU with threads that multiply points. Each time takes tens of
/// milliseconds on any card, and a display's watchdog ends a launch that takes seconds.
const WAVES: usize = 8;

impl Cuda {
    /// Cuts the threads of a kernel into launches, each with its first thread.
    fn launches(&self, threads: usize) -> impl Iterator<Item = (u32, Grid)> {
        let most = match cfg!(test) {
            true => POINT_THREADS,
            false => WAVES * self.card.multiprocessors * POINT_BLOCKS * POINT_THREADS,
        };
        let launch =
            move |first: usize| (first as u32, Grid::of(most.min(threads - first), POINT_THREADS));
        (0..threads).step_by(most).map(launch)
    }

    pub(super) fn transform_points(&self, points: &Buffer, root: Root) -> Result<()> {
        let (n, points) = (points.bytes() / POINT, points.address());
        assert!(n.is_power_of_two() && n > 1);
        let (stream, log_n, inverse) = (&self.stream, n.ilog2(), u32::from(root == Root::Inverse));
        let twiddles = self.twiddles.address();
        // SAFETY: each kernel stays within the `n` points.
        unsafe {
            if log_n % 2 == 1 {
                for (first, grid) in self.launches(n / 2) {
                    launch!(stream, "split_points", grid, first, points, n as u32 / 2)?;
                }
            }
            for quarter in (0..log_n / 2).rev().map(|level| 1u32 << (2 * level)) {
                for (first, grid) in self.launches(n / 4) {
                    launch!(
                        stream,
                        "quarter_points",
                        grid,
                        first,
                        points,
                        n as u32,
                        quarter,
                        twiddles,
                        inverse
                    )?;
                }
                // The driver spins while its stream is full.
                stream.finish()?;
            }
            for (first, grid) in self.launches(n) {
                launch!(stream, "bit_reverse_points", grid, first, points, log_n)?;
            }
        }
        stream.finish()
    }

    /// Multiplies the points in their place, or adds their multiples to `sums`, from an index on.
    pub(super) fn scale(
        &self,
        points: &Buffer,
        sums: Option<(&Buffer, usize)>,
        scalar: impl Fn(usize) -> Scalar + Sync,
    ) -> Result<()> {
        let n = points.bytes() / POINT;
        assert!(sums.is_none_or(|(sums, start)| (start + n) * POINT <= sums.bytes()));
        for first in (0..n).step_by(PIECE) {
            let count = PIECE.min(n - first);
            let scalars = Buffer::new(32 * count)?;
            self.uploader.fill(&scalars, |start, out| {
                for (bytes, index) in out.chunks_mut(32).zip(first + start / 32..) {
                    bytes.copy_from_slice(scalar_bytes(&[scalar(index)]));
                }
                Ok(())
            })?;
            let piece = points.address() + (first * POINT) as u64;
            let addends =
                sums.map(|(sums, start)| sums.address() + ((start + first) * POINT) as u64);
            for (first, grid) in self.launches(count) {
                // SAFETY: there are `count` points from `piece` on, and as many scalars and sums.
                unsafe {
                    launch!(
                        self.stream,
                        "scale_points",
                        grid,
                        first,
                        addends.unwrap_or(piece),
                        piece,
                        scalars.address(),
                        addends.unwrap_or(0),
                        count as u32
                    )?
                };
            }
            self.stream.finish()?;
        }
        Ok(())
    }

    pub(super) fn sparse_sums(
        &self,
        points: &Buffer,
        matrix: &Sparse,
        coefficients: &[Scalar],
    ) -> Result<Vec<G1Projective>> {
        let limits = (points.bytes() / POINT, coefficients.len());
        assert!(matrix.terms.iter().all(
            |term| (term.column as usize) < limits.0 && (term.coefficient as usize) < limits.1
        ));
        let starts = self.uploader.copy(cast_slice(&matrix.starts))?;
        let terms = self.uploader.copy(cast_slice(&matrix.terms))?;
        let coefficients = self.uploader.copy(scalar_bytes(coefficients))?;
        let mut sums = vec![G1Projective::identity(); matrix.rows()];
        let out = Buffer::new(size_of_val(&sums[..]))?;
        for (first, grid) in self.launches(sums.len()) {
            // SAFETY: `out` has a point for each row, and the terms are checked above.
            unsafe {
                launch!(
                    self.stream,
                    "sum_points",
                    grid,
                    first,
                    out.address(),
                    starts.address(),
                    terms.address(),
                    sums.len() as u32,
                    coefficients.address(),
                    points.address()
                )?;
            }
        }
        self.stream.download(&out, point_bytes_mut(&mut sums))?;
        Ok(sums)
    }

    pub(super) fn encode(&self, points: &Buffer, count: usize, out: &mut dyn Write) -> Result<()> {
        assert!(count * POINT <= points.bytes());
        let mut bytes = vec![0; count.min(PIECE) * POINT];
        let encoded = Buffer::new(bytes.len())?;
        for first in (0..count).step_by(PIECE) {
            let (n, piece) = (PIECE.min(count - first), points.address() + (first * POINT) as u64);
            // SAFETY: both lists have `n` points.
            unsafe {
                launch!(
                    self.stream,
                    "encode_g1",
                    Grid::of(n, 128),
                    encoded.address(),
                    piece,
                    n as u32
                )?
            };
            self.stream.download(&encoded, &mut bytes[..n * POINT])?;
            out.write_all(&bytes[..n * POINT])?;
        }
        Ok(())
    }
}
