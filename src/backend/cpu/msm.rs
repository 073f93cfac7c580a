//! Sums of points on the CPU.

use std::io::{self, Write};

use blstrs::Scalar;
use group::prime::PrimeCurveAffine;
use rayon::prelude::*;

use crate::backend::Curve;

/// Pippenger's method, with a task for each window of each share of the points.
pub fn msm<C: Curve>(points: &[C::Affine], scalars: &[Scalar]) -> C {
    const WINDOWS: usize = 16;
    let scalars_le: Vec<[u8; 32]> = scalars.par_iter().map(Scalar::to_bytes_le).collect();
    let shares = rayon::current_num_threads().div_ceil(WINDOWS);
    let share = points.len().div_ceil(shares).max(1);
    let width = (share.ilog2() as usize).saturating_sub(4).clamp(3, 18);
    let inputs =
        (points.par_chunks(share), scalars.par_chunks(share), scalars_le.par_chunks(share));
    let sums = inputs.into_par_iter().map(|(points, scalars, scalars_le)| {
        if let [point] = points {
            return *point * scalars[0];
        }
        // A signed window borrows from the next, so the windows cover 256 bits.
        let windows: Vec<C> = (0..256usize.div_ceil(width))
            .into_par_iter()
            .map(|window| C::window_sum(points, scalars_le, window * width, width))
            .collect();
        let shifted = |sum: C| (0..width).fold(sum, |point, _| point.double());
        windows.iter().rfold(C::identity(), |sum, window| shifted(sum) + window)
    });
    sums.sum()
}

/// Writes the generator times each scalar: a table entry for each window, and no doublings.
pub fn write_multiples<C: Curve>(scalars: &[Scalar], out: &mut dyn Write) -> io::Result<()> {
    let (width, table) = C::generator_table(scalars.len());
    let multiples = |scalars: &[Scalar]| {
        let integers: Vec<[u8; 32]> = scalars.iter().map(Scalar::to_bytes_le).collect();
        let mut sums = vec![C::Affine::identity(); scalars.len()];
        for (row, bit) in table.chunks(1 << width).zip((0..).step_by(width)) {
            let entry = |bytes: &[u8; 32]| {
                let word = std::array::from_fn(|i| bytes.get(bit / 8 + i).copied().unwrap_or(0));
                row[(u32::from_le_bytes(word) >> (bit % 8)) as usize % row.len()]
            };
            C::add_each(&mut sums, &integers.iter().map(entry).collect::<Vec<_>>());
        }
        C::encode(&sums)
    };
    for scalars in scalars.chunks(1 << 18) {
        let encoded = scalars.par_chunks(1 << 10).map(multiples);
        encoded.collect::<Vec<_>>().iter().try_for_each(|bytes| out.write_all(bytes))?;
    }
    Ok(())
}
