//! Sorts a dense MSM's digits by bucket as they are cut from the scalars. `cuda/tile_sort.cuh`
//! says how.

use std::ops::Range;

use anyhow::Result;

use super::{
    abi::{ENTRY_BYTES, KEPT_BITS, Lists, Outcome, SORT_THREADS, SORT_TILE, Windows},
    budget::MAX_WINDOWS,
    memory::Buffer,
    msm::Scalars,
    sort::{List, Sorted},
    stream::{Grid, Stream, launch},
};

/// The most bits that one step sorts by. A merge joins at most as many lists as that tells apart.
const STEP_BITS: u32 = SORT_THREADS.ilog2();
/// What two merges can join.
pub const MOST_SCALARS: usize = SORT_TILE << (2 * STEP_BITS);

/// The bytes of the tables of the tiles that hold so many digits. Each window may end in a short tile.
pub fn table_bytes(digits: usize) -> usize {
    4 * SORT_THREADS * (digits / SORT_TILE + MAX_WINDOWS as usize)
}

/// How the three steps share the bits of a bucket's number.
#[derive(Clone, Copy)]
pub struct TileSort {
    n: usize,
    tile_bits: u32,
    /// With the tiles' bits.
    list_bits: u32,
    last_bits: u32,
}

impl TileSort {
    /// For windows of `width` bits of `n` scalars. The entries that share a list's prefix are a
    /// tile's worth or fewer, if there are buckets enough.
    pub fn new(n: usize, width: u32) -> Self {
        assert!(n <= MOST_SCALARS);
        let (bits, tiles) = (width - 1, n.div_ceil(SORT_TILE));
        let list_bits = tiles.next_power_of_two().ilog2().max(bits.saturating_sub(STEP_BITS));
        assert!(list_bits <= bits, "{n} scalars need windows of more than {width} bits");
        Self { n, tile_bits: list_bits.div_ceil(2), list_bits, last_bits: bits - list_bits }
    }

    /// The lists of some `windows` in `room`, each of which joins 2^`joined_bits` tiles.
    fn lists(self, room: &List, windows: &Range<u32>, joined_bits: u32, prefix_bits: u32) -> Lists {
        let count = self.n.div_ceil(SORT_TILE << joined_bits);
        let [entry_bytes, end_bytes] = [4 * self.n, (4 * count) << prefix_bits];
        let place = |buffer: &Buffer, bytes: usize| {
            assert!(bytes * windows.end as usize <= buffer.bytes());
            buffer.address() + bytes as u64 * u64::from(windows.start)
        };
        Lists {
            entries: place(&room.entries, entry_bytes),
            ends: place(&room.ends, end_bytes),
            n: self.n as u32,
            count: count as u32,
            range_bits: SORT_TILE.ilog2() + joined_bits,
            prefix_bits,
        }
    }

    /// Leaves the sorted tiles of each window in `tiles`.
    pub fn cut(
        self,
        stream: &Stream,
        scalars: &Scalars,
        windows: Windows,
        tiles: &List,
    ) -> Result<()> {
        assert_eq!(scalars.count, self.n);
        let per_reading = (KEPT_BITS - 1) / windows.width;
        (0..windows.count).step_by(per_reading as usize).try_for_each(|first| {
            let count = per_reading.min(windows.count - first);
            let out = self.lists(tiles, &(first..first + count), 0, self.tile_bits);
            let first_bit = windows.first_bit + first * windows.width;
            let (read, grid) = (Windows { first_bit, count, ..windows }, blocks(out.count, 1));
            // SAFETY: there are `n` scalars, and `lists` has checked the room for these windows.
            unsafe {
                launch!(stream, "sort_tiles", grid, out, scalars.address, read, self.last_bits)
            }
        })
    }

    /// Merges the `tiles` of some `windows` into `out`, by way of `spare`. If the digits are too
    /// crowded for that, it sets the word in `crowded` and leaves no entries.
    pub fn merge(
        self,
        stream: &Stream,
        (tiles, windows): (&List, Range<u32>),
        [out, spare]: [&List; 2],
        crowded: &Buffer,
    ) -> Result<Sorted> {
        let (rows, capacity) = (windows.len() as u32, windows.len() * self.n);
        assert!(ENTRY_BYTES * capacity <= out.entries.bytes());
        let tiles = self.lists(tiles, &windows, 0, self.tile_bits);
        let lists = self.lists(spare, &(0..rows), self.tile_bits, self.list_bits);
        let (entries, count) = (out.entries.address(), out.ends.address());
        let outcome = Outcome { entry_count: count, crowded: crowded.address() };
        let [first, last] =
            [lists.count << self.tile_bits, 1 << self.list_bits].map(|each| blocks(each, rows));
        // SAFETY: the room is checked above, and a merge follows only tables that are whole.
        unsafe {
            launch!(stream, "merge_tiles", first, lists, tiles, outcome)?;
            launch!(stream, "merge_lists", last, entries, lists, self.last_bits, outcome)?;
        }
        Ok(Sorted { entries, count, capacity })
    }
}

fn blocks(each: u32, windows: u32) -> Grid {
    Grid { blocks: (each as usize, windows as usize), block: SORT_THREADS }
}
