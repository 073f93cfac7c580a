//! A key's points on the GPU: decoding a file's, and computing a development key's.

use std::io::Write;

use anyhow::Result;
use blstrs::Scalar;

use super::{
    Cuda,
    abi::MULTIPLES_PER_THREAD,
    bytes::{affine_bytes, scalar_bytes},
    memory::{Arena, Buffer},
    stream::{Grid, launch},
};
use crate::backend::{Curve, PointSource, Stay};

/// What deriving a key takes of the GPU besides its list of points.
const DERIVING_BYTES: u64 = 2 << 30;
/// A list in the host's memory crosses the bus twice to be decoded, and a display's watchdog ends a long launch.
const DECODED_PER_LAUNCH: usize = if cfg!(test) { 1000 } else { 1 << 24 };
const MULTIPLES_PER_LAUNCH: usize = 1 << 21;

#[derive(Debug, thiserror::Error)]
#[error("the GPU finds a sound point to be off the curve")]
pub struct Misread;

impl Cuda {
    pub(super) fn read_points<C: Curve>(&self, source: PointSource, stay: Stay) -> Result<Buffer> {
        let bytes = source.count * C::BYTES;
        let points = match stay {
            Stay::Streamed => self.reserved()?.streamed_piece(bytes)?,
            Stay::Anywhere
                if bytes as u64 + DERIVING_BYTES > self.card.memory().allowance_for_another(0) =>
            {
                Arena::on_host(bytes)?.take(bytes)?
            }
            Stay::Resident | Stay::Anywhere => Buffer::new(bytes)?,
        };
        self.uploader.fill(&points, |start, out| source.read::<C>(start, out))?;

        let Some(index) = self.decode::<C>(&points)? else { return Ok(points) };
        // A sound key must not take the blame for a GPU's bad memory.
        let mut encoded = vec![0; C::BYTES];
        source.read::<C>(index * C::BYTES, &mut encoded)?;
        match C::decode(&encoded) {
            Some(_) => Err(Misread.into()),
            None => Err(source.bad_point::<C>(index)),
        }
    }

    /// Decodes points in their place, and returns the index of the first that is not on the curve.
    fn decode<C: Curve>(&self, points: &Buffer) -> Result<Option<usize>> {
        let (stream, first_bad) = (&self.uploader.stream, self.first_bad.lock());
        let (kernel, all) = (format!("decode_{}", C::NAME), points.bytes() / C::BYTES);
        for first in (0..all).step_by(DECODED_PER_LAUNCH) {
            let (count, piece) =
                (DECODED_PER_LAUNCH.min(all - first), points.address() + (first * C::BYTES) as u64);
            stream.fill(&first_bad, 0xff)?;
            // SAFETY: there are `count` points from `piece` on.
            unsafe {
                launch!(
                    stream,
                    &kernel,
                    Grid::of_points::<C>(count),
                    piece,
                    count as u32,
                    first_bad.address()
                )?
            };
            let mut index = [0; 4];
            stream.download(&first_bad, &mut index)?;
            if index != [0xff; 4] {
                return Ok(Some(first + u32::from_le_bytes(index) as usize));
            }
        }
        Ok(None)
    }

    pub(super) fn multiples<C: Curve>(
        &self,
        scalars: &[Scalar],
        out: &mut dyn Write,
    ) -> Result<()> {
        let (width, table) = C::generator_table(scalars.len() / 64);
        let table = self.uploader.copy(affine_bytes::<C>(&table))?;
        let mut encoded = vec![0; scalars.len().min(MULTIPLES_PER_LAUNCH) * C::BYTES];
        let points = Buffer::new(encoded.len())?;
        let kernel = format!("multiples_{}", C::NAME);
        for scalars in scalars.chunks(MULTIPLES_PER_LAUNCH) {
            let input = self.uploader.copy(scalar_bytes(scalars))?;
            let grid = Grid::of_points::<C>(scalars.len().div_ceil(MULTIPLES_PER_THREAD));
            // SAFETY: `points` has room for the largest chunk, and the table covers 255 bits.
            unsafe {
                launch!(
                    self.stream,
                    &kernel,
                    grid,
                    points.address(),
                    input.address(),
                    scalars.len() as u32,
                    table.address(),
                    width as u32
                )?;
            }
            let encoded = &mut encoded[..scalars.len() * C::BYTES];
            self.stream.download(&points, encoded)?;
            out.write_all(encoded)?;
        }
        Ok(())
    }
}
