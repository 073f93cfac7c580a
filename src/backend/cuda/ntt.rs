//! Cuts an NTT into passes.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, launch},
};
use crate::backend::Transform;

const LOG_TILE: u32 = 9;
const MATRIX_STAGES: u32 = 6;
const MATRIX_BYTES: usize = 1024;

/// How many passes, from the root, take their twiddles as matrices.
fn matrix_passes(n: usize) -> u32 {
    n.max(1).ilog2().saturating_sub(LOG_TILE) / MATRIX_STAGES
}

/// Of the matrices that transforms of up to `size` elements read: at most 4 bytes an element.
pub fn matrix_bytes(size: usize) -> usize {
    (2 * MATRIX_BYTES) << (MATRIX_STAGES * matrix_passes(size))
}

impl Cuda {
    pub(super) fn twiddle_matrices(&self, size: usize) -> Result<Buffer> {
        let matrices = Buffer::new(matrix_bytes(size))?;
        let grid = Grid::of(32 * matrices.bytes() / MATRIX_BYTES, 32);
        // SAFETY: a warp for each matrix.
        unsafe {
            launch!(
                self.queue,
                "twiddle_matrices",
                grid,
                matrices.address(),
                self.twiddles.address()
            )?
        };
        Ok(matrices)
    }

    pub(super) fn transform(&self, vector: &Buffer, transform: Transform) -> Result<()> {
        let (n, matrices) = (vector.bytes() / 32, &self.reserved()?.twiddle_matrices);
        assert!(matrix_bytes(n) <= matrices.bytes());
        let by_matrices = ("matrix_ntt", Grid::of(n / 8, 256));
        let by_products = ("ntt", Grid::of(n / 2, n.min(1 << LOG_TILE) / 2));
        // The last pass is over contiguous tiles; one before it takes any stages that are left.
        let last = n.ilog2().min(LOG_TILE);
        let between = n.ilog2() - last - MATRIX_STAGES * matrix_passes(n);
        let kinds = (0..matrix_passes(n)).map(|_| (by_matrices, MATRIX_STAGES));

        let (mut first_stage, mut passes) = (0, Vec::new());
        for (kind, stages) in kinds.chain([(by_products, between), (by_products, last)]) {
            let pass = layout::NttPass {
                data: vector.address(),
                twiddles: self.twiddles.address(),
                matrices: matrices.address(),
                log_n: n.ilog2(),
                first_stage,
                stages,
                root_node: transform.root_node() as u32,
            };
            passes.extend((stages > 0).then_some((kind, pass)));
            first_stage += stages;
        }
        if transform.is_inverse() {
            passes.reverse();
        }
        let direction = if transform.is_inverse() { "inverse" } else { "forward" };
        for ((kernel, grid), pass) in passes {
            // SAFETY: each grid covers the vector once, and the matrices are checked above.
            unsafe { launch!(self.queue, &format!("{kernel}_{direction}"), grid, pass)? };
        }
        Ok(())
    }
}
