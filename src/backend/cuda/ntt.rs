//! Cuts an NTT into passes.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, launch},
};
use crate::backend::Transform;

const LOG_TILE: u32 = 9;
/// The last pass is the slower kind, but its twiddles are too many to keep as matrices.
const MIN_LAST_STAGES: u32 = 8;
const MATRIX_STAGES: u32 = 6;
const MATRIX_BYTES: usize = 1024;

/// How many passes, from the root, take their twiddles as matrices.
fn matrix_passes(n: usize) -> u32 {
    n.max(1).ilog2().saturating_sub(MIN_LAST_STAGES) / MATRIX_STAGES
}

/// Of the matrices that transforms of up to `size` elements read: at most 8 bytes an element.
pub fn matrix_bytes(size: usize) -> usize {
    (2 * MATRIX_BYTES) << (MATRIX_STAGES * matrix_passes(size))
}

struct Pass {
    kernel: &'static str,
    grid: Grid,
    first_stage: u32,
    stages: u32,
}

/// From the root. The last is over contiguous tiles; one before it takes any stages that are left.
fn passes(n: usize) -> Vec<Pass> {
    let by_matrices = |index: u32| Pass {
        kernel: "matrix_ntt",
        grid: Grid::of(n / 8, 256),
        first_stage: index * MATRIX_STAGES,
        stages: MATRIX_STAGES,
    };
    let done = MATRIX_STAGES * matrix_passes(n);
    let last = (n.ilog2() - done).min(LOG_TILE);
    let by_products =
        [(done, n.ilog2() - last - done), (n.ilog2() - last, last)].map(|(first_stage, stages)| {
            Pass { kernel: "ntt", grid: Grid::of(n / 2, 1 << (last - 1)), first_stage, stages }
        });
    let all = (0..matrix_passes(n)).map(by_matrices).chain(by_products);
    all.filter(|pass| pass.stages > 0).collect()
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
        let (passes, root) = (passes(vector.bytes() / 32), transform.root_node());
        let run =
            |direction: &str, pass: &Pass| self.run_pass(pass, direction, root, vector, vector);
        match transform.is_inverse() {
            true => passes.iter().rev().try_for_each(|pass| run("inverse", pass)),
            false => passes.iter().try_for_each(|pass| run("forward", pass)),
        }
    }

    /// From a polynomial f's values on the domain, in natural order, to those of n X f'. `to` may
    /// be `from`.
    pub(super) fn slopes<'a>(&self, mut from: &'a Buffer, to: &'a Buffer) -> Result<()> {
        let passes = passes(from.bytes() / 32);
        let (last, outer) = passes.split_last().expect("a transform has a pass");
        let descent = outer.iter().map(|pass| (pass, "forward"));
        let climb = outer.iter().rev().map(|pass| (pass, "inverse"));
        for (pass, direction) in descent.chain([(last, "derivative")]).chain(climb) {
            self.run_pass(pass, direction, 0, from, to)?;
            from = to;
        }
        Ok(())
    }

    fn run_pass(
        &self,
        pass: &Pass,
        direction: &str,
        root_node: usize,
        from: &Buffer,
        to: &Buffer,
    ) -> Result<()> {
        let (n, matrices) = (from.bytes() / 32, &self.reserved()?.twiddle_matrices);
        assert!(matrix_bytes(n) <= matrices.bytes() && to.bytes() == from.bytes());
        let view = layout::NttPass {
            from: from.address(),
            to: to.address(),
            twiddles: self.twiddles.address(),
            matrices: matrices.address(),
            log_n: n.ilog2(),
            first_stage: pass.first_stage,
            stages: pass.stages,
            root_node: root_node as u32,
        };
        // SAFETY: the grid covers the vectors once, and their sizes and the matrices' are checked.
        unsafe { launch!(self.queue, &format!("{}_{direction}", pass.kernel), pass.grid, view) }
    }
}
