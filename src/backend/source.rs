//! Where a list of points is in a key file.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use anyhow::Result;

use super::Curve;

/// Some points of a list, by their rising places in it.
#[derive(Default)]
pub struct Subset {
    /// For each run of consecutive points, the place of its first in the subset and in the list.
    runs: Vec<(usize, usize)>,
    count: usize,
}

impl Extend<usize> for Subset {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, places: I) {
        for place in places {
            if self.runs.last().is_none_or(|&(own, first)| first + self.count - own != place) {
                self.runs.push((self.count, place));
            }
            self.count += 1;
        }
    }
}

impl Subset {
    /// The places in the list of the subset's point `index`, and of those that follow it in its run.
    fn run_from(&self, index: usize) -> Range<usize> {
        let next = self.runs.partition_point(|&(own, _)| own <= index);
        let ((own, first), end) = (self.runs[next - 1], self.runs.get(next));
        first + index - own..first + end.map_or(self.count, |&(end, _)| end) - own
    }
}

/// Points of a key file.
#[derive(Clone, Copy)]
pub struct PointSource<'a> {
    file: &'a File,
    offset: u64,
    /// If the points are not consecutive: a subset of those at `offset`, and their first place in it.
    subset: Option<(&'a Subset, usize)>,
    /// Those of the `count` that come after these are at infinity.
    stored: usize,
    pub(super) count: usize,
}

impl<'a> PointSource<'a> {
    pub fn new(file: &'a File, offset: u64, count: usize) -> Self {
        Self { file, offset, subset: None, stored: count, count }
    }

    /// Filled up to `count` with points at infinity.
    pub fn padded(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// A range of a subset of the points.
    pub fn select(self, subset: &'a Subset, range: Range<usize>) -> Self {
        Self {
            subset: Some((subset, range.start)),
            stored: range.len(),
            count: range.len(),
            ..self
        }
    }

    /// Where the file has byte `start` of the points' encoding, and the bytes that follow it there.
    fn extent<C: Curve>(&self, start: usize) -> Range<u64> {
        let index = start / C::BYTES;
        let run = match self.subset {
            Some((subset, first)) => subset.run_from(first + index),
            None => index..self.stored,
        };
        let [first, end] = [run.start, run.end].map(|at| self.offset + (at * C::BYTES) as u64);
        first + (start % C::BYTES) as u64..end
    }

    /// The points' encoding, from byte `start` of it.
    pub(super) fn read<C: Curve>(&self, start: usize, out: &mut [u8]) -> Result<()> {
        const INFINITY: u8 = 0x40;
        let in_file = (self.stored * C::BYTES).saturating_sub(start).min(out.len());
        let mut done = 0;
        while done < in_file {
            let extent = self.extent::<C>(start + done);
            let end = in_file.min(done + (extent.end - extent.start) as usize);
            self.file.read_exact_at(&mut out[done..end], extent.start)?;
            done = end;
        }
        for (byte, at) in out[in_file..].iter_mut().zip(start + in_file..) {
            *byte = if at % C::BYTES == 0 { INFINITY } else { 0 };
        }
        Ok(())
    }

    pub(super) fn bad_point<C: Curve>(&self, index: usize) -> anyhow::Error {
        let at = self.extent::<C>(index * C::BYTES).start;
        anyhow::anyhow!("the point at byte {at} is not on the curve")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use blstrs::G1Projective as G1;
    use rand::Rng;

    use super::*;
    use crate::backend::suite::rng;

    #[test]
    fn any_bytes_of_a_subset_are_those_of_its_points() {
        const OFFSET: usize = 5;
        let (mut rng, mut file) = (rng(), tempfile::tempfile().unwrap());
        let bytes: Vec<u8> = (0..OFFSET + 200 * G1::BYTES).map(|_| rng.r#gen()).collect();
        file.write_all(&bytes).unwrap();
        let places: Vec<usize> = (0..200).filter(|_| rng.gen_ratio(2, 3)).collect();
        let mut subset = Subset::default();
        subset.extend(places.iter().copied());

        let source = PointSource::new(&file, OFFSET as u64, 200).select(&subset, 7..places.len());
        let point = |&place: &usize| &bytes[OFFSET + place * G1::BYTES..][..G1::BYTES];
        let expected: Vec<u8> = places[7..].iter().flat_map(point).copied().collect();
        for _ in 0..100 {
            let start = rng.gen_range(0..expected.len());
            let mut read = vec![0; rng.gen_range(0..=expected.len() - start)];
            source.read::<G1>(start, &mut read).unwrap();
            assert_eq!(read, expected[start..][..read.len()]);
        }
        let at = OFFSET + places[40] * G1::BYTES;
        assert!(source.bad_point::<G1>(33).to_string().contains(&format!("byte {at} ")));
    }
}
