//! Sorts a pass's digits by bucket.

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, ENTRY_BYTES, SORT_THREADS, SORT_TILE},
    memory::Buffer,
    queue::{Grid, launch},
};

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
    /// For additions in chains, or zero if there is no room for them.
    pub scratch_bytes: usize,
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

/// Entries grouped by bucket.
pub struct Sorted {
    pub entries: Buffer,
    /// Its last word is the number of entries.
    pub ends: Buffer,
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

impl Cuda {
    /// What outlives the sort is allocated first, so that the rest leaves one gap.
    pub(super) fn sort(&self, pass: &Pass) -> Result<Sorted> {
        let (digits, buckets) = (pass.digit_count(), pass.bucket_count().next_power_of_two());
        let (last_list, ends) = (self.work(ENTRY_BYTES * digits)?, self.work(4 * buckets)?);
        let other_list = self.work(ENTRY_BYTES * digits)?;

        // Each level groups the entries by a longer prefix of their buckets. This has the last
        // level's list, and where each of its prefixes ends.
        let (mut shift, mut parent) = (buckets.ilog2(), None::<(&Buffer, Buffer)>);
        for levels_left in (1..=shift.div_ceil(MAX_LEVEL_BITS)).rev() {
            let (parents, bits) = (buckets >> shift, shift.div_ceil(levels_left));
            shift -= bits;
            let list = if levels_left % 2 == 1 { &last_list } else { &other_list };
            let own_ends = (shift > 0).then(|| self.work(4 * (parents << bits))).transpose()?;
            let cursors = own_ends.as_ref().unwrap_or(&ends);
            let mut level = abi::Level {
                cursors: cursors.address(),
                out: list.address(),
                n: pass.n as u32,
                shift,
                bits,
                ..Default::default()
            };
            let (blocks, parent_ends) = match &parent {
                None => {
                    (level.digits, level.points) = (pass.digits, pass.point_of);
                    ((pass.n.div_ceil(SORT_TILE), pass.windows as usize), 0)
                }
                Some((entries, ends)) => {
                    level.entries = entries.address();
                    level.count = ends.address() + ends.bytes() as u64 - 4;
                    ((digits.div_ceil(SORT_TILE), 1), ends.address())
                }
            };
            let (tiles, parents) = (
                Grid { blocks, block: SORT_THREADS },
                Grid::of(parents * SORT_THREADS, SORT_THREADS),
            );
            self.queue.fill(cursors, 0)?;
            // SAFETY: there is a cursor for each prefix, and room for an entry for each digit.
            unsafe {
                launch!(self.queue, "count_prefixes", tiles, level)?;
                launch!(self.queue, "place_prefixes", parents, level, parent_ends)?;
                launch!(self.queue, "move_entries", tiles, level)?;
            }
            parent = own_ends.map(|ends| (list, ends));
        }
        Ok(Sorted { entries: last_list, ends })
    }
}
