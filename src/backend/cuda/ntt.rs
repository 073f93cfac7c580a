//! Cuts an NTT into passes.

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, LOG_TILE, NTT_THREADS},
    memory::Buffer,
    queue::{Grid, launch},
};
use crate::backend::{
    Part, Transform,
    twiddles::{MATRIX_BYTES, MATRIX_STAGES, matrix_passes},
};

struct Pass {
    kernel: &'static str,
    grid: Grid,
    first_stage: u32,
    stages: u32,
}

/// From the root. The last is over contiguous tiles; those before it take any stages that are left.
/// The `matrices` bytes of twiddles reach less far below a `root_node` that is deeper in the tree.
fn passes(n: usize, root_node: usize, matrices: usize) -> Vec<Pass> {
    let reach = |passes: &u32| ((root_node + 1) * MATRIX_BYTES) << (MATRIX_STAGES * passes - 1);
    let with_matrices =
        (1..=matrix_passes(n)).filter(|count| reach(count) <= matrices).count() as u32;
    let by_matrices = |index: u32| Pass {
        kernel: "matrix_ntt",
        grid: Grid::of(n / 8, NTT_THREADS),
        first_stage: index * MATRIX_STAGES,
        stages: MATRIX_STAGES,
    };
    let done = MATRIX_STAGES * with_matrices;
    let last = (n.ilog2() - done).min(LOG_TILE);
    let by_products = |first_stage: u32, stages: u32| Pass {
        kernel: "ntt",
        grid: Grid::of(n / 2, 1 << (last - 1)),
        first_stage,
        stages,
    };
    let end = n.ilog2() - last;
    let middle = (done..end).step_by(last as usize).map(|at| by_products(at, last.min(end - at)));
    (0..with_matrices).map(by_matrices).chain(middle).chain([by_products(end, last)]).collect()
}

impl Cuda {
    pub(super) fn twiddle_matrices(&self, bytes: usize) -> Result<Buffer> {
        let matrices = Buffer::new(bytes)?;
        let grid = Grid::of(32 * (bytes / MATRIX_BYTES), 32);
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
        self.pace()?;
        let root = Part { index: transform.root_node(), of: 1 };
        let passes = self.passes(vector, root)?;
        let run =
            |direction: &str, pass: &Pass| self.run_pass(pass, direction, root, vector, vector);
        match transform.is_inverse() {
            true => passes.iter().rev().try_for_each(|pass| run("inverse", pass)),
            false => passes.iter().try_for_each(|pass| run("forward", pass)),
        }
    }

    fn passes(&self, vector: &Buffer, root: Part) -> Result<Vec<Pass>> {
        Ok(passes(vector.bytes() / 32, root.index, self.reserved()?.twiddle_matrices.bytes()))
    }

    /// As [`Backend::slopes`](crate::backend::Backend::slopes). `to` may be `from`.
    pub(super) fn derivative<'a>(
        &self,
        mut from: &'a Buffer,
        to: &'a Buffer,
        part: Part,
    ) -> Result<()> {
        self.pace()?;
        let passes = self.passes(from, part)?;
        let (last, outer) = passes.split_last().expect("a transform has a pass");
        let descent = outer.iter().map(|pass| (pass, "forward"));
        let climb = outer.iter().rev().map(|pass| (pass, "inverse"));
        for (pass, direction) in descent.chain([(last, "derivative")]).chain(climb) {
            self.run_pass(pass, direction, part, from, to)?;
            from = to;
        }
        Ok(())
    }

    fn run_pass(
        &self,
        pass: &Pass,
        direction: &str,
        root: Part,
        from: &Buffer,
        to: &Buffer,
    ) -> Result<()> {
        let (n, matrices) = (from.bytes() / 32, &self.reserved()?.twiddle_matrices);
        assert_eq!(to.bytes(), from.bytes());
        let view = abi::NttPass {
            from: from.address(),
            to: to.address(),
            twiddles: self.twiddles.address(),
            matrices: matrices.address(),
            log_n: n.ilog2(),
            first_stage: pass.first_stage,
            stages: pass.stages,
            root_node: root.index as u32,
            log_parts: root.of.ilog2(),
        };
        // SAFETY: the grid covers the vectors once, and `passes` keeps within the matrices.
        unsafe { launch!(self.queue, &format!("{}_{direction}", pass.kernel), pass.grid, view) }
    }
}
