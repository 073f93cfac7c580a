//! A witness's values as its file has them, for a device that computes the S-boxes' outputs itself.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use super::{
    sboxes::{OUTPUTS, SBox},
    witness::{Packing, VALUE_BYTES},
};

/// The blocks' stored values. An index counts those, and a place counts all the wide values.
pub struct StoredValues<'a> {
    pub(super) file: &'a File,
    pub packing: Packing,
    /// Of each block. There is at least one.
    pub sboxes: &'a [SBox],
}

impl StoredValues<'_> {
    /// The index of the first stored value at or after `place`, or else their number.
    pub fn index_from(&self, place: usize) -> usize {
        let Packing { head, blocks, stored, .. } = self.packing;
        let (place, each) = (place.saturating_sub(head), self.packing.block_values());
        let within = place % each;
        let before = &self.sboxes[..self.sboxes.partition_point(|sbox| sbox.input < within)];
        let rounded = before.last().map_or(within, |last| within.max(last.input + 1 + OUTPUTS));
        (place / each * stored + rounded - OUTPUTS * before.len()).min(blocks * stored)
    }

    /// The first place that has this stored value or a later one.
    pub fn place_of(&self, index: usize) -> usize {
        let Packing { head, stored, .. } = self.packing;
        let inputs = self.sboxes.iter().enumerate().map(|(rank, sbox)| sbox.input - OUTPUTS * rank);
        let before = inputs.take_while(|&input| input < index % stored).count();
        head + index / stored * self.packing.block_values() + index % stored + OUTPUTS * before
    }

    /// The stored values in `places` whose outputs, if they have any, are there too.
    pub fn within(&self, places: Range<usize>) -> Range<usize> {
        self.index_from(places.start)..self.index_from(places.end.saturating_sub(OUTPUTS))
    }

    pub fn read(&self, out: &mut [u8], first: usize) -> io::Result<()> {
        self.file.read_exact_at(out, VALUE_BYTES * (self.packing.head + first) as u64)
    }
}
