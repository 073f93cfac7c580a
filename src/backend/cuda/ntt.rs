//! Cuts an NTT into passes.

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, LOG_TILE, LOG_TWISTED, NTT_THREADS, TWISTED_NODES},
    memory::{ALIGN, Buffer},
    stream::{Grid, Stream, launch},
};
use crate::backend::{
    Part, Transform,
    twiddles::{MATRIX_BYTES, MATRIX_STAGES, matrix_passes},
};

/// With less of a vector in L2 than this, its passes would not fill the GPU.
const LEAST_CACHED_BYTES: usize = 8 << 20;

/// Some levels of the twiddle tree, which one kernel takes.
#[derive(Clone, Copy)]
pub struct Pass {
    pub by_matrices: bool,
    /// The elements under a node of its first level, as a power of two.
    log_node: u32,
    stages: u32,
    /// The threads of a block.
    block: usize,
}

impl Pass {
    /// The kernel's argument and its grid, for some vectors.
    pub fn on(self, view: abi::NttPass) -> (abi::NttPass, Grid) {
        let threads = (1 << view.log_n) / if self.by_matrices { 4 } else { 2 };
        let first_stage = view.log_n - self.log_node;
        (abi::NttPass { first_stage, stages: self.stages, ..view }, Grid::of(threads, self.block))
    }
}

impl abi::NttPass {
    /// The part that is `k` places further on, in the tree and in the vectors.
    pub fn sibling(self, k: u32) -> Self {
        let bytes = u64::from(k) * (32 << self.log_n);
        Self { from: self.from + bytes, to: self.to + bytes, root_node: self.root_node + k, ..self }
    }

    /// The first part under it that has 2^log_n elements.
    fn first_part(self, log_n: u32) -> Self {
        let depth = self.log_n - log_n;
        Self {
            log_n,
            root_node: self.root_node << depth,
            log_parts: self.log_parts + depth,
            ..self
        }
    }
}

/// How much of a vector stays in an L2 cache of this size, beside the twiddles.
///
/// On an H200, half as much saves 8 of the 113 ms of a PoRep partition's NTTs. But one more pass then goes
/// through memory in each direction, which is 34 GB in all. No GDDR card has been timed either way.
pub fn cached_bytes(l2_bytes: usize) -> Option<usize> {
    Some(l2_bytes / 3 * 2).filter(|&bytes| bytes >= LEAST_CACHED_BYTES)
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

/// The passes of a part of `n` elements, from its root. The last is over contiguous tiles; those before
/// it take any stages that are left. The `matrices` bytes of twiddles reach less far below a root that
/// is deeper in the tree.
fn passes(n: usize, root: Part, matrices: usize) -> Vec<Pass> {
    let reach = |passes: &u32| ((root.index + 1) * MATRIX_BYTES) << (MATRIX_STAGES * passes - 1);
    let with_matrices =
        (1..=matrix_passes(n)).filter(|count| reach(count) <= matrices).count() as u32;
    let (log_n, done) = (n.ilog2(), MATRIX_STAGES * with_matrices);
    let by_matrices = |index: u32| Pass {
        by_matrices: true,
        log_node: log_n - index * MATRIX_STAGES,
        stages: MATRIX_STAGES,
        block: NTT_THREADS,
    };
    let last = (log_n - done).min(LOG_TILE);
    let by_products = |first_stage: u32, stages: u32| Pass {
        by_matrices: false,
        log_node: log_n - first_stage,
        stages,
        block: 1 << (last - 1),
    };
    let end = log_n - last;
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
                self.stream,
                "twiddle_matrices",
                grid,
                matrices.address(),
                self.twiddles.address(),
                count as u32
            )?
        };
        Ok(matrices)
    }

    /// Fills the constants of `cuda/middle.cuh`, which all of a card's lanes share.
    pub(super) fn prepare_inner_twiddles(&self) -> Result<()> {
        // SAFETY: the kernel reads the first of the twiddles.
        unsafe {
            launch!(
                self.stream,
                "prepare_inner_twiddles",
                Grid::of(1, 256),
                self.twiddles.address()
            )?
        };
        self.stream.finish()
    }

    /// Every twiddle of a transform of `n` elements on the domain, if the lane has room for them.
    /// Without them, a derivative computes each one four times.
    pub(super) fn twiddle_table(&self, n: usize) -> Result<Option<Buffer>> {
        let count = n / 2;
        // The table would push a vector's part out of L2.
        if self.card.cached_bytes.is_some() || self.reserved()?.work.tail() < 32 * count + ALIGN {
            return Ok(None);
        }
        let (table, grid) = (self.work(32 * count)?, Grid::of(count, 256));
        let twiddles = self.twiddles.address();
        // SAFETY: the buffer holds `count` scalars.
        unsafe {
            launch!(self.stream, "twiddle_table", grid, table.address(), twiddles, count as u32)?
        };
        Ok(Some(table))
    }

    pub(super) fn transform(&self, vector: &Buffer, transform: Transform) -> Result<()> {
        self.pace()?;
        let (n, root) = (vector.bytes() / 32, Part { index: transform.root_node(), of: 1 });
        let (passes, view) = (self.passes(n, root)?, self.pass_view((vector, vector), n, root)?);
        let run = |direction: &str, pass: &Pass| run_pass(&self.stream, pass, direction, view);
        match transform.is_inverse() {
            true => passes.iter().rev().try_for_each(|pass| run("inverse", pass)),
            false => passes.iter().try_for_each(|pass| run("forward", pass)),
        }
    }

    pub(super) fn passes(&self, n: usize, root: Part) -> Result<Vec<Pass>> {
        Ok(passes(n, root, self.reserved()?.twiddle_matrices.bytes() - MATRIX_BYTES))
    }

    /// What the passes of a part have in common. It is the first `n` elements of two vectors.
    pub(super) fn pass_view(
        &self,
        (from, to): (&Buffer, &Buffer),
        n: usize,
        root: Part,
    ) -> Result<abi::NttPass> {
        assert!(32 * n <= from.bytes().min(to.bytes()));
        Ok(abi::NttPass {
            from: from.address(),
            to: to.address(),
            twiddles: self.twiddles.address(),
            matrices: self.reserved()?.twiddle_matrices.address(),
            log_n: n.ilog2(),
            root_node: root.index as u32,
            log_parts: root.of.ilog2(),
            ..Default::default()
        })
    }

    /// As [`LaneBackend::slopes`](crate::backend::LaneBackend::slopes). The passes before the last work in `to`.
    pub(super) fn derivative(&self, operands: Operands, part: Part) -> Result<()> {
        self.pace()?;
        let Operands { from, to, factors, addends, table } = operands;
        let (n, address) =
            (from.bytes() / 32, |buffer: Option<&Buffer>| buffer.map_or(0, Buffer::address));
        assert!([Some(to), factors, addends].iter().flatten().all(|other| other.bytes() == 32 * n));
        let first = abi::NttPass { table: address(table), ..self.pass_view((from, to), n, part)? };
        let inner = abi::NttPass { from: to.address(), ..first };
        let last =
            |view| abi::NttPass { factors: address(factors), addends: address(addends), ..view };
        match self.passes(n, part)?.split_first().expect("a transform has a pass") {
            (only, []) => run_pass(&self.stream, only, "derivative", last(first)),
            (outer, rest) => {
                run_pass(&self.stream, outer, "forward", first)?;
                self.inner_passes(rest, inner)?;
                run_pass(&self.stream, outer, "inverse", last(inner))
            }
        }
    }

    /// Descends and climbs through a derivative's innermost passes, in place. From the first of them whose
    /// nodes fit L2, it takes the vector a part at a time, so the rest cost one reading and one writing.
    pub(super) fn inner_passes(&self, passes: &[Pass], view: abi::NttPass) -> Result<()> {
        let log_cached = self.card.cached_bytes.map_or(view.log_n, |bytes| (bytes / 32).ilog2());
        let Some(first) = passes
            .iter()
            .position(|pass| pass.log_node <= log_cached)
            .filter(|_| log_cached < view.log_n)
        else {
            return descend_and_climb(&self.stream, passes, view);
        };
        let (outer, cached) = passes.split_at(first);
        outer.iter().try_for_each(|pass| run_pass(&self.stream, pass, "forward", view))?;
        // Where two parts fit, each fills the GPU while the other's kernel starts or ends.
        let streams = &[&self.stream, &self.sort_stream]
            [..if cached[0].log_node < log_cached { 2 } else { 1 }];
        let log_part = log_cached - streams.len().ilog2();
        self.sort_stream.wait_for(self.stream.mark()?)?;
        let queued = (0..1 << (view.log_n - log_part)).zip(streams.iter().cycle()).try_for_each(
            |(index, stream)| {
                descend_and_climb(stream, cached, view.first_part(log_part).sibling(index))
            },
        );
        // After an error too, the vector's next user must come after both streams.
        self.stream.wait_for(self.sort_stream.mark()?).and(queued)?;
        outer.iter().rev().try_for_each(|pass| run_pass(&self.stream, pass, "inverse", view))
    }
}

/// The innermost passes of a derivative, each over the whole view.
fn descend_and_climb(stream: &Stream, passes: &[Pass], view: abi::NttPass) -> Result<()> {
    let (middle, above) = passes.split_last().expect("a transform has a pass");
    above.iter().try_for_each(|pass| run_pass(stream, pass, "forward", view))?;
    if middle.stages == LOG_TWISTED && view.log_n >= LOG_TWISTED + TWISTED_NODES.ilog2() {
        let grid = Grid::of((1 << view.log_n) / 4, NTT_THREADS);
        // SAFETY: each block has whole nodes of the view. A last pass this short follows one by
        // matrices, so the lane has those of the first six levels.
        unsafe { launch!(stream, "twisted_derivative", grid, view)? };
    } else {
        run_pass(stream, middle, "derivative", view)?;
    }
    above.iter().rev().try_for_each(|pass| run_pass(stream, pass, "inverse", view))
}

fn run_pass(stream: &Stream, pass: &Pass, direction: &str, view: abi::NttPass) -> Result<()> {
    let (view, grid) = pass.on(view);
    let kernel = format!("{}ntt_{direction}", if pass.by_matrices { "matrix_" } else { "" });
    // SAFETY: the grid covers the view's elements once, and `passes` keeps within the matrices.
    unsafe { launch!(stream, &kernel, grid, view) }
}
