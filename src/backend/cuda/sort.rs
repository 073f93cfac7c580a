//! Sorts a pass's digits by bucket.

use std::mem;

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    pairs::GROUP,
    queue::{Grid, launch},
};

const THREADS: usize = 256;
const TILE: usize = 16 * THREADS;
const MAX_LEVEL_BITS: u32 = 7;

/// The digits of some windows.
pub struct Pass {
    /// The address of `n` digits for each window.
    pub digits: u64,
    pub n: usize,
    /// The address of each digit's point number, or zero for the digit's own index.
    pub point_of: u64,
    pub windows: u32,
    /// A window has a row of 2^bits buckets for each of this many MSMs.
    pub sets: u32,
    pub bits: u32,
}

impl Pass {
    pub fn digit_count(&self) -> usize {
        self.n * self.windows as usize
    }

    pub fn rows(&self) -> u32 {
        self.windows * self.sets
    }

    pub fn bucket_count(&self) -> usize {
        (self.rows() as usize) << self.bits
    }
}

/// Entries grouped by bucket, or by a prefix of it.
pub struct Sorted {
    pub entries: Buffer,
    /// Its last word is the number of entries. Between levels, it has where each prefix's end.
    ends: Buffer,
    /// If the buckets are split, `entries` is the second list, and this has the first.
    pub groups: Option<Groups>,
}

pub struct Groups {
    pub entries: Buffer,
    /// The address of the number of entries.
    pub count: u64,
    _splits: Buffer,
}

impl Sorted {
    /// The address of the number of entries.
    pub fn count(&self) -> u64 {
        self.ends.address() + self.ends.bytes() as u64 - 4
    }

    /// The most entries that there may be.
    pub fn capacity(&self) -> usize {
        self.entries.bytes() / 8
    }
}

/// The most entries in the second list of a split.
pub fn rest_capacity(digits: usize, buckets: usize) -> usize {
    digits.min(digits / GROUP + (GROUP - 1) * buckets)
}

impl Cuda {
    /// With `split`, each bucket's whole groups go to a list of their own.
    pub(super) fn sort(&self, pass: &Pass, split: bool) -> Result<Sorted> {
        let bucket_bits = pass.bucket_count().next_power_of_two().ilog2();
        let (mut shift, mut parent) = (bucket_bits, None::<Sorted>);
        for levels_left in (1..=bucket_bits.div_ceil(MAX_LEVEL_BITS)).rev() {
            let (parents, bits) = (1 << (bucket_bits - shift), shift.div_ceil(levels_left));
            shift -= bits;
            let (splits, prefixes) = (split && shift == 0, parents << bits);
            let mut next = Sorted {
                entries: self.work(8 * pass.digit_count())?,
                ends: self.work(4 * (prefixes + if splits { 2 } else { 0 }))?,
                groups: None,
            };
            let mut level = layout::Level {
                cursors: next.ends.address(),
                out: next.entries.address(),
                n: pass.n as u32,
                shift,
                bits,
                ..Default::default()
            };
            if splits {
                let rest = self.work(8 * rest_capacity(pass.digit_count(), pass.bucket_count()))?;
                let (entries, splits) =
                    (mem::replace(&mut next.entries, rest), self.work(8 * prefixes)?);
                (level.splits, level.rest) = (splits.address(), next.entries.address());
                next.groups = Some(Groups { entries, count: next.count() - 4, _splits: splits });
            }
            let (blocks, parent_ends) = match &parent {
                None => {
                    (level.digits, level.points) = (pass.digits, pass.point_of);
                    ((pass.n.div_ceil(TILE), pass.windows as usize), 0)
                }
                Some(parent) => {
                    (level.entries, level.count) = (parent.entries.address(), parent.count());
                    ((pass.digit_count().div_ceil(TILE), 1), parent.ends.address())
                }
            };
            let (tiles, parents) =
                (Grid { blocks, block: THREADS }, Grid::of(parents * THREADS, THREADS));
            self.queue.fill(&next.ends, 0)?;
            // SAFETY: there is a cursor for each prefix, and room for an entry for each digit.
            unsafe {
                launch!(self.queue, "count_prefixes", tiles, level)?;
                match &next.groups {
                    Some(groups) => {
                        launch!(self.queue, "place_groups", parents, level, groups.count)?
                    }
                    None => launch!(self.queue, "place_prefixes", parents, level, parent_ends)?,
                }
                launch!(self.queue, "move_entries", tiles, level)?;
            }
            parent = Some(next);
        }
        Ok(parent.expect("a pass has at least two buckets"))
    }
}
