//! A quotient's scalars from rows that are kept as bytes. `cuda/narrow.cuh` has the kernels.

use std::ops::Range;

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, NTT_THREADS},
    memory::{ALIGN, Buffer},
    ntt::Pass,
    r1cs::{GpuBaseline, GpuMatrices},
    stream::{Grid, launch},
    witness::GpuWitness,
};
use crate::{backend::Part, r1cs::Side};

/// One matrix times a witness less the baseline: a byte for each row, and a list of the wide rows' values.
pub struct NarrowVector {
    pub bytes: Buffer,
    pub values: Buffer,
}

/// The passes of each half of a transform, from the root.
type Halves = [Vec<Pass>; 2];

impl GpuBaseline {
    fn view(&self, side: Side, vector: &NarrowVector) -> abi::NarrowVector {
        abi::NarrowVector {
            bytes: vector.bytes.address(),
            wide: self.wide_rows(side).view,
            values: vector.values.address(),
            integers: self.zero,
        }
    }
}

impl Cuda {
    /// As [`LaneBackend::narrow_product_slopes`](crate::backend::LaneBackend::narrow_product_slopes). It takes a
    /// vector and a half besides the rows, and is a little faster with two.
    pub(super) fn narrow_slopes(
        &self,
        matrices: &GpuMatrices,
        z: &GpuWitness,
    ) -> Result<Option<Buffer>> {
        let (n, work) = (matrices.domain, &self.reserved()?.work);
        let Some(baseline) = &matrices.baseline else { return Ok(None) };
        let passes = [
            self.passes(n / 2, Part { index: 0, of: 2 })?,
            self.passes(n / 2, Part { index: 1, of: 2 })?,
        ];
        let wide_rows = baseline.wide_rows(Side::A).count() + baseline.wide_rows(Side::B).count();
        let least_bytes = (32 + 16 + 2) * n + 32 * wide_rows + 6 * ALIGN;
        if work.tail() < least_bytes || !passes.iter().all(|of_half| of_half[0].by_matrices) {
            return Ok(None);
        }
        // The sum comes first, so that the MSM finds the rest of the memory in one piece.
        let sum = self.work(32 * n)?;
        let (a, b) = (
            self.narrow_product(matrices, Side::A, z)?,
            self.narrow_product(matrices, Side::B, z)?,
        );
        let (a, b) = (baseline.view(Side::A, &a), baseline.view(Side::B, &b));
        let at_once = if work.tail() >= 32 * n { 2 } else { 1 };
        let slopes = self.work(16 * n * at_once)?;

        let view = |first: usize, scratch: &Buffer| {
            self.pass_view((scratch, scratch), n / 2, Part { index: first, of: 2 })
        };
        self.all_but_last_pass(view(0, &sum)?, (&passes, 0..2), a)?;
        self.multiply_by_rows(view(0, &sum)?, (&passes, 0..2), b)?;
        for first in (0..2).step_by(at_once) {
            let (view, halves) = (view(first, &slopes)?, (&passes, first..first + at_once));
            self.all_but_last_pass(view, halves.clone(), b)?;
            let adding = abi::NttPass { to: sum.address(), addends: sum.address(), ..view };
            self.multiply_by_rows(adding, halves, a)?;
        }
        Ok(Some(sum))
    }

    /// Every pass of some halves of a derivative but the last. `view` is of the first half.
    fn all_but_last_pass(
        &self,
        view: abi::NttPass,
        (passes, halves): (&Halves, Range<usize>),
        rows: abi::NarrowVector,
    ) -> Result<()> {
        self.pace()?;
        let (first, grid) = passes[halves.start][0].on(view);
        let grid = Grid { blocks: (grid.blocks.0, halves.len()), block: NTT_THREADS };
        // SAFETY: there is a row for each element of both halves, and `view` has room for these halves.
        unsafe { launch!(self.stream, "descend_from_narrow", grid, first, rows)? };
        (0..)
            .zip(&passes[halves])
            .try_for_each(|(k, of_half)| self.inner_passes(&of_half[1..], view.sibling(k)))
    }

    /// The last pass of those halves, whose results are multiplied by the rows.
    fn multiply_by_rows(
        &self,
        view: abi::NttPass,
        (passes, halves): (&Halves, Range<usize>),
        rows: abi::NarrowVector,
    ) -> Result<()> {
        let (last, grid) = passes[halves.start][0].on(view);
        let kernel =
            if halves.len() == 2 { "climb_whole_to_narrow" } else { "climb_half_to_narrow" };
        // SAFETY: `view` reads these halves, and writes a whole vector, which has a row for each element.
        unsafe { launch!(self.stream, kernel, grid, last, rows) }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Card, *};
    use crate::backend::{Demand, DeviceBackend, LaneBackend, cpu::Cpu, suite, twiddle_bytes};

    /// With room for one half of the second derivative at a time, or for both, and with parts in L2.
    fn matches_the_cpu(blocks: usize, log_n: u32, cases: &[(u64, Option<usize>)]) {
        let cpu = Cpu::new(u64::MAX).unwrap();
        let (_, _, [a, b]) = suite::deviating(&cpu, blocks);
        assert_eq!(a.len(), 1 << log_n);
        let expected = cpu.product_slopes(a, b).unwrap();
        for &(bytes_per_row, cached_bytes) in cases {
            let device = Cuda::new(Card { cached_bytes, ..Card::first().unwrap() }).unwrap();
            let demand = Demand {
                twiddle_bytes: twiddle_bytes(1 << log_n),
                work_bytes: bytes_per_row << log_n,
                witness_bytes: 16 << 20,
                piece_bytes: 0,
            };
            let gpu = device.lane(demand).unwrap();
            let (matrices, z, _) = suite::deviating(&gpu, blocks);
            let slopes = gpu.narrow_product_slopes(&matrices, &z).unwrap();
            match slopes.map(|slopes| gpu.values(&slopes)) {
                Some(found) => assert!(found == expected, "in {bytes_per_row} bytes a row"),
                None => assert!(bytes_per_row <= 50),
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn narrow_rows_give_the_slopes_of_whole_ones() {
        matches_the_cpu(150, 15, &[(50, None), (56, Some(64 << 10)), (96, Some(8 << 10))]);
        // Its middle is not twisted, and has a pass above it whose nodes do not fit the cache.
        matches_the_cpu(500, 17, &[(72, Some(16 << 10))]);
    }
}
