//! Adds the points of a witness's [duplicates](Duplicate) before an MSM, which then has a scalar for
//! only one of each.

use std::{cmp::Reverse, ops::Range};

use anyhow::Result;

use super::{
    Cuda,
    abi::{EqualRuns, MOST_EQUAL_RUNS, POINT_THREADS, Points},
    bytes::run_bytes,
    memory::{ALIGN, Buffer},
    stream::{Grid, launch},
};
use crate::{backend::Curve, r1cs::Duplicate};

/// The working memory that the sums may take for each scalar of an MSM: a twelfth of a point. A
/// full-size PoRep, which has the most, needs a fourteenth.
pub const fn sum_bytes<C: Curve>() -> usize {
    C::BYTES / 12
}

/// The runs of equal scalars in an MSM, which numbers its scalars set after set. A set is a witness's
/// duplicates, and the places of its scalars among its wide values. The runs that save the most come
/// first.
pub fn equal_runs<'a>(
    sets: impl Iterator<Item = (&'a [Duplicate], Range<usize>)>,
) -> Vec<EqualRuns> {
    let (mut all, mut earlier) = (Vec::new(), 0);
    for (duplicates, Range { start, end }) in sets {
        let is_within = |run: &&Duplicate| start <= run.first && run.first + run.len <= end;
        let within: Vec<&Duplicate> = duplicates.iter().filter(is_within).collect();
        let equal = within.chunk_by(|a, b| a.original == b.original);
        let parts = equal.flat_map(|runs| runs.chunks(MOST_EQUAL_RUNS));
        for runs in parts.filter(|runs| runs.len() > 1) {
            let mut firsts = [0; MOST_EQUAL_RUNS];
            for (first, run) in firsts.iter_mut().zip(runs) {
                *first = (earlier + run.first - start) as u32;
            }
            all.push(EqualRuns { count: runs.len() as u32, len: runs[0].len as u32, firsts });
        }
        earlier += end - start;
    }
    all.sort_by_key(|runs| Reverse((runs.count - 1) * runs.len));
    all
}

impl Cuda {
    /// Adds the points of as many of `all` as there is room for. `point_of` has the point of each scalar,
    /// and is changed to name those sums, which are numbered after the `n` points. Returns the MSM's
    /// points, and the memory of the sums among them.
    pub(super) fn add_duplicates<C: Curve>(
        &self,
        (points, n): (u64, usize),
        point_of: &Buffer,
        all: &[EqualRuns],
    ) -> Result<(Points, Option<Buffer>)> {
        let longest = all.iter().map(|runs| runs.len as usize).max().unwrap_or(0);
        let rows = Grid::of_points::<C>(longest).blocks.0;
        let each = rows * POINT_THREADS / C::LANES * C::BYTES;
        let room = (point_of.bytes() / 4 * sum_bytes::<C>()).saturating_sub(ALIGN);
        let all = &all[..all.len().min(room / (each + size_of::<EqualRuns>()))];
        if all.is_empty() {
            return Ok((Points::at(points), None));
        }
        let table_at = each * all.len();
        let sums = self.work(table_at + size_of_val(all))?;
        // SAFETY: the table outlives the wait for its copy.
        unsafe { self.stream.upload(&sums, table_at, run_bytes(all))? };
        self.stream.finish()?;
        self.pace()?;
        // SAFETY: the runs are within `point_of` and apart, and there is a sum for each worker.
        unsafe {
            launch!(
                self.stream,
                &format!("add_duplicates_{}", C::NAME),
                Grid { blocks: (all.len(), rows), block: POINT_THREADS },
                sums.address(),
                point_of.address(),
                sums.address() + table_at as u64,
                points,
                n as u32
            )?
        };
        let origin = sums.address().wrapping_sub((n * C::BYTES) as u64);
        Ok((Points { key: points, sums: origin, key_count: n as u32 }, Some(sums)))
    }
}

#[cfg(test)]
mod tests {
    use blstrs::G1Projective as G1;
    use bytemuck::{cast_slice, cast_slice_mut};
    use group::Group;

    use super::{super::Card, *};
    use crate::{backend::suite, r1cs::reference::pack_hashes};

    #[test]
    fn a_run_counts_if_it_and_its_equal_are_wholly_within_a_set() {
        let duplicates = pack_hashes(&[4, 9, 4, 5, 9, 4, 9]).duplicates().unwrap();
        let found =
            equal_runs([0..44, 1..43, 13..31].into_iter().map(|set| (&duplicates[..], set)));
        let found: Vec<_> =
            found.iter().map(|runs| (runs.len, &runs.firsts[..runs.count as usize])).collect();
        assert_eq!(
            found,
            [(9, &[4, 22, 35][..]), (9, &[47, 65]), (4, &[0, 13, 31]), (4, &[56, 74])]
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn only_the_first_of_equal_runs_keeps_its_scalars_as_far_as_there_is_room() {
        let gpu = suite::lane(Cuda::new(Card::first().unwrap()).unwrap());
        let duplicates = pack_hashes(&[3, 2, 3, 2, 3]).duplicates().unwrap();
        // So many scalars leave room for one block's sums.
        let (points, mut point_of) = (suite::loaded(&gpu, &[G1::generator()]), [0u32; 2000]);
        let equal = equal_runs([(&duplicates[..], 0..point_of.len())].into_iter());
        let buffer = gpu.uploader.copy(cast_slice(&point_of)).unwrap();
        let _sums = gpu.add_duplicates::<G1>((points.address(), 1), &buffer, &equal).unwrap();
        gpu.stream.download(&buffer, cast_slice_mut(&mut point_of)).unwrap();
        let point_of = point_of.map(u32::cast_signed);
        assert_eq!(point_of[..14], [1, 2, 3, 0, 0, -1, -1, -1, 0, 0, -1, -1, -1, 0]);
    }
}
