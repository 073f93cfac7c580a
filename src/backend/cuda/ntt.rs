//! Cuts an NTT into passes.

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, LOG_TILE, NTT_THREADS},
    memory::{ALIGN, Buffer},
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

/// The vectors of a pass, or of a whole derivative. They are equally long.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub from: &'a Buffer,
    /// May be `from`.
    pub to: &'a Buffer,
    /// What each result of a climb is multiplied by, and what is then added to it.
    pub factors: Option<&'a Buffer>,
    pub addends: Option<&'a Buffer>,
    /// From [`Cuda::twiddle_table`], for a whole derivative.
    pub table: Option<&'a Buffer>,
}

impl<'a> Operands<'a> {
    pub fn plain(from: &'a Buffer, to: &'a Buffer) -> Self {
        Self { from, to, factors: None, addends: None, table: None }
    }
}

/// From the root. The last is over contiguous tiles; those before it take any stages that are left.
/// The `matrices` bytes of twiddles reach less far below a `root_node` that is deeper in the tree.
fn passes(n: usize, root_node: usize, matrices: usize) -> Vec<Pass> {
    let reach = |passes: &u32| ((root_node + 1) * MATRIX_BYTES) << (MATRIX_STAGES * passes - 1);
    let with_matrices =
        (1..=matrix_passes(n)).filter(|count| reach(count) <= matrices).count() as u32;
    let by_matrices = |index: u32| Pass {
        kernel: "matrix_ntt",
        grid: Grid::of(n / 4, NTT_THREADS),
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
        // The first is of -1.
        let count = 1 + bytes / MATRIX_BYTES;
        let (matrices, grid) = (Buffer::new(count * MATRIX_BYTES)?, Grid::of(4 * count, 256));
        // SAFETY: the buffer holds `count` matrices.
        unsafe {
            launch!(
                self.queue,
                "twiddle_matrices",
                grid,
                matrices.address(),
                self.twiddles.address(),
                count as u32
            )?
        };
        Ok(matrices)
    }

    /// Every twiddle of a transform of `n` elements on the domain, if the lane has room for them.
    /// Without them, a derivative computes each one four times.
    pub(super) fn twiddle_table(&self, n: usize) -> Result<Option<Buffer>> {
        let count = n / 2;
        if self.reserved()?.work.tail() < 32 * count + ALIGN {
            return Ok(None);
        }
        let (table, grid) = (self.work(32 * count)?, Grid::of(count, 256));
        let twiddles = self.twiddles.address();
        // SAFETY: the buffer holds `count` scalars.
        unsafe {
            launch!(self.queue, "twiddle_table", grid, table.address(), twiddles, count as u32)?
        };
        Ok(Some(table))
    }

    pub(super) fn transform(&self, vector: &Buffer, transform: Transform) -> Result<()> {
        self.pace()?;
        let root = Part { index: transform.root_node(), of: 1 };
        let passes = self.passes(vector, root)?;
        let run = |direction: &str, pass: &Pass| {
            self.run_pass(pass, direction, root, Operands::plain(vector, vector))
        };
        match transform.is_inverse() {
            true => passes.iter().rev().try_for_each(|pass| run("inverse", pass)),
            false => passes.iter().try_for_each(|pass| run("forward", pass)),
        }
    }

    fn passes(&self, vector: &Buffer, root: Part) -> Result<Vec<Pass>> {
        let matrices = self.reserved()?.twiddle_matrices.bytes() - MATRIX_BYTES;
        Ok(passes(vector.bytes() / 32, root.index, matrices))
    }

    /// As [`Backend::slopes`](crate::backend::Backend::slopes). The passes before the last work in `to`.
    pub(super) fn derivative(&self, operands: Operands, part: Part) -> Result<()> {
        self.pace()?;
        let passes = self.passes(operands.from, part)?;
        let (middle, outer) = passes.split_last().expect("a transform has a pass");
        let descent = outer.iter().map(|pass| (pass, "forward"));
        let climb = outer.iter().rev().map(|pass| (pass, "inverse"));
        let mut steps = descent.chain([(middle, "derivative")]).chain(climb);
        let (last, last_direction) = steps.next_back().expect("there is a middle");
        let Operands { mut from, to, table, .. } = operands;
        for (pass, direction) in steps {
            self.run_pass(pass, direction, part, Operands { table, ..Operands::plain(from, to) })?;
            from = to;
        }
        self.run_pass(last, last_direction, part, Operands { from, ..operands })
    }

    fn run_pass(&self, pass: &Pass, direction: &str, root: Part, operands: Operands) -> Result<()> {
        let Operands { from, to, factors, addends, table } = operands;
        let (n, matrices) = (from.bytes() / 32, &self.reserved()?.twiddle_matrices);
        assert!([Some(to), factors, addends].iter().flatten().all(|other| other.bytes() == 32 * n));
        let view = abi::NttPass {
            from: from.address(),
            to: to.address(),
            factors: factors.map_or(0, Buffer::address),
            addends: addends.map_or(0, Buffer::address),
            twiddles: self.twiddles.address(),
            matrices: matrices.address(),
            table: table.map_or(0, Buffer::address),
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
