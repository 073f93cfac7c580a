//! Writes a witness's file, from blocks that are made side by side.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io, iter, slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    Assignment, Bits, Shape, Witness,
    duplicates::{self, NodeHash},
    sboxes::{Limbs, SBox},
    witness::{Packing, RepeatedBlock, VALUE_BYTES},
};

/// About how much of a file stays mapped while it is written. What is mapped counts as this
/// process's memory, besides counting as a witness.
const MAPPED_BYTES: usize = 64 << 20;
/// How many words of a table one thread writes at a time.
const TABLE_WORDS: usize = 1 << 14;

/// A witness in the making: a head, then blocks that each have as many wide values, and the same
/// S-boxes. The values go to the file as each block is made, since gathering them would hold a
/// gigabyte twice for a WindowPoSt.
pub struct Draft {
    file: File,
    head: Assignment,
    blocks: usize,
    values: Mutex<Option<Arc<Values>>>,
    placed: AtomicUsize,
}

/// The file's values, once the first block has shown what every block is like.
struct Values {
    /// With sixteen threads, `write`s to one file take twice as long, and a mapping for each block
    /// three times.
    map: MmapRaw,
    /// How many each block stores.
    stored: usize,
    sboxes: Vec<SBox>,
}

/// A block's variables, without their values.
pub struct Placed {
    ones: Bits,
    wide: Bits,
    /// With their places among the whole witness's wide values.
    hashes: Vec<NodeHash>,
}

/// Writes sets end to end over zeros. Each comes with the variable that it starts at.
fn join(sets: &[(usize, &Bits)], out: &mut [u64]) {
    out.par_chunks_mut(TABLE_WORDS).enumerate().for_each(|(index, out)| {
        let (first, end) = (TABLE_WORDS * index, TABLE_WORDS * index + out.len());
        let skipped = sets.partition_point(|(start, set)| start + set.len() <= 64 * first);
        for &(start, set) in sets[skipped..].iter().take_while(|(start, _)| *start < 64 * end) {
            for word in first.max(start / 64)..end.min((start + set.len()).div_ceil(64)) {
                out[word - first] |= set.word_at(64 * word as isize - start as isize);
            }
        }
    });
}

impl Draft {
    pub fn new(head: Assignment, blocks: usize) -> io::Result<Self> {
        let file = memfd_create("witness", MemfdFlags::CLOEXEC)?.into();
        Ok(Self { file, head, blocks, values: Mutex::new(None), placed: AtomicUsize::new(0) })
    }

    /// Copies a block into the file.
    ///
    /// # Safety
    /// No two threads may place one index at once.
    pub unsafe fn place(&self, index: usize, block: &Assignment) -> io::Result<Placed> {
        let (first, count) = (self.head.wide_count(), block.stored.len());
        let values = match &mut *self.values.lock() {
            Some(values) => values.clone(),
            unmapped => {
                self.file.set_len(VALUE_BYTES * (first + self.blocks * count) as u64)?;
                let (map, sboxes) = (MmapRaw::map_raw(&self.file)?, block.sboxes.clone());
                unmapped.insert(Arc::new(Values { map, stored: count, sboxes })).clone()
            }
        };
        let Values { map, stored, sboxes } = &*values;
        assert!(
            index < self.blocks && count == *stored && block.sboxes == *sboxes,
            "the blocks differ in shape"
        );
        // SAFETY: by that check the range is in the mapping, and is this index's alone.
        let out = unsafe {
            slice::from_raw_parts_mut(
                map.as_mut_ptr().cast::<Limbs>().add(first + index * count),
                count,
            )
        };
        out.copy_from_slice(&block.stored);
        let bytes = size_of_val(out);
        if self.placed.fetch_add(bytes, Relaxed) % MAPPED_BYTES + bytes >= MAPPED_BYTES {
            // SAFETY: the mapping is shared, so the file keeps the pages and a later write finds them.
            unsafe { libc::madvise(map.as_mut_ptr().cast(), map.len(), libc::MADV_DONTNEED) };
        }
        let before = first + index * block.wide_count();
        let hashes =
            block.hashes.iter().map(|hash| NodeHash { first: before + hash.first, ..*hash });
        Ok(Placed { ones: block.ones.clone(), wide: block.wide.clone(), hashes: hashes.collect() })
    }

    /// Takes every block, in order. The last then comes `copies` more times.
    pub fn finish(self, blocks: Vec<Placed>, copies: usize) -> io::Result<Witness> {
        let Self { file, head, values, .. } = self;
        let values = values.into_inner();
        let (stored, sboxes) = values.as_ref().map_or((0, &[][..]), |of| (of.stored, &of.sboxes));
        let hashes = head.hashes.iter().chain(blocks.iter().flat_map(|block| &block.hashes));
        let duplicates = duplicates::find(hashes.copied().collect());
        let packing = Packing {
            head: head.wide_count(),
            blocks: blocks.len(),
            stored,
            sboxes: sboxes.len(),
            duplicates: duplicates.len(),
        };

        let repeated = blocks.last().filter(|_| copies > 0);
        let copied = repeated.into_iter().cycle().take(copies);
        let parts = blocks.iter().chain(copied).map(|block| (&block.ones, &block.wide));
        let (mut variables, mut ones, mut wide) = (0, Vec::new(), Vec::new());
        for (its_ones, its_wide) in iter::once((&head.ones, &head.wide)).chain(parts) {
            ones.push((variables, its_ones));
            wide.push((variables, its_wide));
            variables += its_ones.len();
        }
        let repeats = repeated.map(|block| block.ones.len()).map(|period| RepeatedBlock {
            first_variable: variables - (copies + 1) * period,
            period,
        });
        let wide_count = packing.head + (blocks.len() + copies) * packing.block_values();
        let shape = Shape { variables, wide: wide_count, repeats, packing };

        file.set_len(shape.stored_bytes())?;
        // SAFETY: nothing else has the file yet, and no block is being placed.
        let mut map = unsafe { MmapMut::map_mut(&file)? };
        let (front, tables) = map.split_at_mut(packing.tables_at() as usize);
        head.write_wide_values(cast_slice_mut(&mut front[..size_of::<Limbs>() * packing.head]));
        let lists: [&[u8]; 2] = [cast_slice(sboxes), cast_slice(&duplicates)];
        front[packing.sboxes_at() as usize..].copy_from_slice(&lists.concat());
        let words = variables.div_ceil(64);
        let (sets, ranks) = tables.split_at_mut(16 * words);
        let (ones_table, wide_table) = cast_slice_mut(sets).split_at_mut(words);
        join(&ones, ones_table);
        join(&wide, wide_table);
        let mut total = 0;
        for (rank, word) in cast_slice_mut::<_, u32>(ranks)[1..].iter_mut().zip(wide_table) {
            total += word.count_ones();
            *rank = total;
        }
        Ok(Witness::new(file, shape))
    }
}

#[cfg(test)]
impl From<Assignment> for Witness {
    fn from(all: Assignment) -> Self {
        Draft::new(all, 0).unwrap().finish(Vec::new(), 0).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use blstrs::Scalar;
    use ff::Field;

    use super::{super::sboxes::scalar, *};

    /// Allocates a block whose values depend on `seed`, and appends them to `plain`.
    fn allocate(z: &mut Assignment, seed: u64, zeros: usize, plain: &mut Vec<Scalar>) {
        for step in 0..7 {
            let (x, key) = (Scalar::from(seed + step + 2).pow_vartime([99]), Scalar::from(step));
            if step % 3 != 2 {
                z.s_box(x, key);
                plain.extend([1, 2, 4].map(|power| x.pow_vartime([power])));
                plain.push(x.pow_vartime([5]) + key);
            } else {
                z.bits(seed, 3);
                plain.extend((0..3).map(|bit| Scalar::from(seed >> bit & 1)));
                plain.push(z.field(x));
            }
        }
        (0..zeros).for_each(|_| z.bits(0, 1));
        plain.extend(iter::repeat_n(Scalar::ZERO, zeros));
    }

    /// A head, three blocks and copies of the last, and the value of every variable.
    fn example(zeros: usize, copies: usize) -> (Witness, Vec<Scalar>) {
        let (mut head, mut plain) = (Assignment::default(), Vec::new());
        allocate(&mut head, 0, 5, &mut plain);
        let (mut estimate, draft) = (head.bytes(), Draft::new(head, 3).unwrap());
        let place = |index: usize| {
            let mut z = Assignment::default();
            allocate(&mut z, 11 * index as u64 + 9, zeros, &mut plain);
            estimate += if index == 0 { z.stored_bytes(3 + copies) } else { 0 };
            // SAFETY: no other thread has the draft.
            unsafe { draft.place(index, &z) }.unwrap()
        };
        let placed: Vec<_> = (0..3).map(place).collect();
        plain.extend(plain[plain.len() - placed[0].ones.len()..].repeat(copies));
        let witness = draft.finish(placed, copies).unwrap();
        assert!(witness.file.metadata().unwrap().len() <= estimate);
        (witness, plain)
    }

    #[test]
    fn any_run_of_wide_values_is_read_as_it_was_allocated() {
        let (witness, mut plain) = example(0, 2);
        assert!(witness.scalars() == plain);
        plain.retain(|value| ![Scalar::ZERO, Scalar::ONE].contains(value));
        for first in 0..plain.len() {
            for end in first + 1..=plain.len() {
                let mut out = vec![Limbs::default(); end - first];
                witness.read_at(cast_slice_mut(&mut out), VALUE_BYTES * first as u64).unwrap();
                assert!(out.into_iter().map(scalar).eq(plain[first..end].iter().copied()));
            }
        }
    }

    #[test]
    fn tables_that_several_threads_write_have_every_variable() {
        let (witness, plain) = example(3, 64 * TABLE_WORDS / 30);
        assert!(plain.len() > 64 * TABLE_WORDS && witness.scalars() == plain);
        let words = plain.len().div_ceil(64);
        let wide = crate::r1cs::Mask::from(witness.wide_set().unwrap());
        assert!(witness.wide_ranks(0..words).unwrap() == wide.ranks());
    }

    #[test]
    fn a_file_keeps_the_blocks_that_are_no_longer_mapped() {
        let (count, mut z) = (1001, Assignment::default());
        (0..count).for_each(|value| _ = z.field(Scalar::from(value)));
        let blocks = MAPPED_BYTES / size_of_val(&z.stored[..]) + 50;
        let draft = Draft::new(Assignment::default(), blocks).unwrap();
        // SAFETY: each block comes once.
        let place = |index: usize| unsafe { draft.place(index, &z) }.unwrap();
        let placed = (0..blocks).into_par_iter().map(place).collect();
        let (witness, mut out) = (draft.finish(placed, 0).unwrap(), z.stored.clone());
        for block in 0..blocks as u64 {
            witness.read_at(cast_slice_mut(&mut out), VALUE_BYTES * count * block).unwrap();
            assert!(out == z.stored, "block {block}");
        }
    }
}
