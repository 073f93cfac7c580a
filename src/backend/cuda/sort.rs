//! A pass's digits, the room to sort them by bucket, and the radix sort.

use anyhow::Result;

use super::{
    Cuda,
    abi::{self, ENTRY_BYTES, SORT_THREADS, SORT_TILE},
    memory::Buffer,
    stream::{Grid, Stream, launch},
    tile_sort::table_bytes,
};

/// A level with more bits writes shorter runs, so it takes the most only to save a fourth level.
const LEVEL_BITS: u32 = 7;
const MOST_LEVEL_BITS: u32 = SORT_THREADS.ilog2();

/// The digits of some windows.
#[derive(Clone, Copy)]
pub struct Pass {
    /// The address of `n` digits for each window, which only the radix sort reads.
    pub digits: u64,
    pub n: usize,
    /// The address of each digit's point number, or zero for the digit's own index.
    pub point_of: u64,
    pub windows: u32,
    /// Each has 2^bits buckets, and is a window of one MSM.
    pub rows: u32,
    pub bits: u32,
    /// Whether only each row's total is needed, and not its sum for each bit.
    pub totals_only: bool,
    /// For additions in chains, or zero if there is no room for them.
    pub scratch_bytes: usize,
}

impl Pass {
    pub fn digit_count(&self) -> usize {
        self.n * self.windows as usize
    }

    pub fn bucket_count(&self) -> usize {
        (self.rows as usize) << self.bits
    }
}

/// Room for entries or digits, and for where each prefix of their buckets ends.
pub struct List {
    pub entries: Buffer,
    pub ends: Buffer,
}

/// The bytes of a [`List`]'s two parts.
#[derive(Clone, Copy)]
pub struct ListSize([usize; 2]);

impl ListSize {
    /// For a sorted pass.
    pub fn sorted(digits: usize, buckets: usize) -> Self {
        Self([ENTRY_BYTES * digits, 4 * buckets.next_power_of_two()])
    }

    pub fn bytes(self) -> usize {
        self.0.iter().sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sorter {
    /// For any digits.
    Radix,
    /// For the scalars of one dense MSM, if they are evenly spread. It moves fewer bytes.
    Tiles,
}

impl Sorter {
    /// For digits as they are cut from the scalars.
    pub fn cut(self, digits: usize) -> ListSize {
        ListSize([4 * digits, if self == Self::Tiles { table_bytes(digits) } else { 0 }])
    }

    /// For a pass on its way from there to its sorted list.
    pub fn spare(self, digits: usize, buckets: usize) -> ListSize {
        match self {
            Self::Radix => ListSize::sorted(digits, buckets),
            // A window's last list may be short, and has at most an end for each bucket.
            Self::Tiles => ListSize([4 * digits, table_bytes(digits) + 4 * buckets]),
        }
    }
}

/// Entries grouped by bucket. Whoever made them keeps their memory.
#[derive(Clone, Copy)]
pub struct Sorted {
    pub entries: u64,
    /// The address of the number of entries.
    pub count: u64,
    /// The most entries that there may be.
    pub capacity: usize,
}

impl Cuda {
    pub(super) fn list(&self, ListSize([entries, ends]): ListSize) -> Result<List> {
        Ok(List { entries: self.work(entries)?, ends: self.work(ends)? })
    }
}

/// Leaves the entries in `out`. The levels take turns with it and `spare`.
pub fn radix_sort(stream: &Stream, pass: &Pass, out: &List, spare: &List) -> Result<Sorted> {
    let (digits, buckets) = (pass.digit_count(), pass.bucket_count().next_power_of_two());
    let fits = |list: &List| {
        ENTRY_BYTES * digits <= list.entries.bytes() && 4 * buckets <= list.ends.bytes()
    };
    assert!(fits(out) && fits(spare));

    // Each level groups the entries by a longer prefix of their buckets.
    let (mut shift, mut parent) = (buckets.ilog2(), None::<&List>);
    let levels = shift.div_ceil(LEVEL_BITS).min(shift.div_ceil(MOST_LEVEL_BITS).max(3));
    let last_end = |list: &List, prefixes: usize| list.ends.address() + 4 * (prefixes as u64 - 1);
    for levels_left in (1..=levels).rev() {
        let (parents, bits) = (buckets >> shift, shift.div_ceil(levels_left));
        shift -= bits;
        let list = if levels_left % 2 == 1 { out } else { spare };
        let mut level = abi::Level {
            cursors: list.ends.address(),
            out: list.entries.address(),
            n: pass.n as u32,
            shift,
            bits,
            ..Default::default()
        };
        let (blocks, parent_ends) = match parent.replace(list) {
            None => {
                (level.digits, level.points) = (pass.digits, pass.point_of);
                ((pass.n.div_ceil(SORT_TILE), pass.windows as usize), 0)
            }
            Some(parent) => {
                (level.entries, level.count) =
                    (parent.entries.address(), last_end(parent, parents));
                ((digits.div_ceil(SORT_TILE), 1), parent.ends.address())
            }
        };
        let (tiles, parents) =
            (Grid { blocks, block: SORT_THREADS }, Grid::of(parents * SORT_THREADS, SORT_THREADS));
        stream.fill(&list.ends, 0)?;
        // SAFETY: there is a cursor for each prefix, and room for an entry for each digit.
        unsafe {
            launch!(stream, "count_prefixes", tiles, level)?;
            launch!(stream, "place_prefixes", parents, level, parent_ends)?;
            launch!(stream, "move_entries", tiles, level)?;
        }
    }
    Ok(Sorted { entries: out.entries.address(), count: last_end(out, buckets), capacity: digits })
}
