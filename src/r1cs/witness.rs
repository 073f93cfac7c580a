//! Packed witnesses: a bit for each boolean variable, a field element for each of the rest.

use std::{fs::File, io, iter, ops::Range, os::unix::fs::FileExt, slice, sync::Arc};

use blst::blst_fr;
use blstrs::Scalar;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use memmap2::MmapRaw;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::{Bits, Mask};

const VALUE_BYTES: u64 = 32;

/// The values of a run of variables, in the order of their allocation.
#[derive(Default)]
pub struct Assignment {
    ones: Bits,
    /// Ends at the last wide variable.
    wide: Bits,
    values: Vec<Scalar>,
}

impl Assignment {
    /// The start of a witness: the constant one, then the public inputs.
    pub fn with_inputs(inputs: impl IntoIterator<Item = Scalar>) -> Self {
        let mut assignment = Self::default();
        assignment.bits(1, 1);
        for input in inputs {
            assignment.field(input);
        }
        assignment
    }

    /// Allocates the low `count` bits of `value`, least significant first.
    #[inline]
    pub fn bits(&mut self, value: u64, count: u32) {
        self.ones.push(value, count);
    }

    /// Allocates a wide variable and hands its value back.
    #[inline]
    pub fn field(&mut self, value: Scalar) -> Scalar {
        self.wide.pad_to(self.ones.len());
        self.wide.push(1, 1);
        self.ones.push(0, 1);
        self.values.push(value);
        value
    }

    /// Empties it, and keeps its memory for the next block.
    pub fn clear(&mut self) {
        self.ones.clear();
        self.wide.clear();
        self.values.clear();
    }

    pub fn variables(&self) -> usize {
        self.ones.len()
    }

    /// What these variables add to [`Shape::bytes`], rounded up.
    pub fn bytes(&self) -> u64 {
        Shape { variables: self.ones.len(), wide: self.values.len(), repeats: None }.bytes()
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Shape {
    pub variables: usize,
    /// How many of them are field elements.
    pub wide: usize,
    pub repeats: Option<Repeats>,
}

/// A block that comes again and again to the end of a witness, as a short WindowPoSt's last sector
/// does. The file has its wide values once, and a hole in the place of the others.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Repeats {
    pub first_variable: usize,
    /// The block's variables.
    pub period: usize,
    /// The block's first wide value, and the end of its last.
    values: (usize, usize),
}

impl Shape {
    /// Where a witness's file has the booleans that are one, the variables that are wide, and the
    /// ranks of those. The wide values come first, in order and in Montgomery form.
    pub fn offsets(self) -> [u64; 3] {
        let (values, set) =
            (VALUE_BYTES * self.wide as u64, 8 * self.variables.div_ceil(64) as u64);
        [values, values + set, values + 2 * set]
    }

    pub fn bytes(self) -> u64 {
        self.offsets()[1] + Mask::bytes(self.variables)
    }
}

/// The value of every variable of a circuit, in a file in memory that another process can be given.
pub struct Witness {
    pub file: File,
    pub shape: Shape,
    /// The bytes of the last values that the file stores, which stand for any later ones too.
    last_values: Range<u64>,
    view: View,
}

/// How a witness's tables are read from its file, which may be another witness's.
enum View {
    Whole,
    /// The file has the ones at this offset, and no variable is wide.
    Booleans(u64),
    /// The file starts with the values, and these are the tables that follow them.
    Wide(Vec<u8>),
}

/// A run of a witness's variables, in this process's own memory.
pub struct Unpacked {
    /// The variable that the sets' first bit stands for.
    pub first: usize,
    pub ones: Bits,
    pub wide: Mask,
    pub values: Vec<Scalar>,
}

/// A witness in the making: a head, then blocks that each have as many wide values. Those go to the
/// file as each block is made, since gathering them would hold gigabytes twice for a WindowPoSt.
pub struct Draft {
    file: File,
    head: Assignment,
    blocks: usize,
    /// Of all the values, once the first block has shown their number. With sixteen threads, `write`s
    /// to one file take twice as long, and a mapping for each block three times.
    map: Mutex<Option<Arc<MmapRaw>>>,
}

/// A block's variables, without their values.
pub struct Placed {
    ones: Bits,
    wide: Bits,
}

fn limbs(&value: &Scalar) -> [u64; 4] {
    blst_fr::from(value).l
}

/// What follows the values in a witness's file.
fn tables<'a>(ones: &'a Bits, wide: &'a Mask) -> [&'a [u8]; 3] {
    [cast_slice(ones.words()), cast_slice(wide.bits().words()), cast_slice(wide.ranks())]
}

impl Draft {
    pub fn new(head: Assignment, blocks: usize) -> io::Result<Self> {
        let file = memfd_create("witness", MemfdFlags::CLOEXEC)?.into();
        Ok(Self { file, head, blocks, map: Mutex::new(None) })
    }

    /// Copies a block into the file.
    ///
    /// # Safety
    /// No two threads may place one index at once.
    #[allow(unsafe_code)]
    pub unsafe fn place(&self, index: usize, block: &Assignment) -> io::Result<Placed> {
        let (first, count) = (self.head.values.len(), block.values.len());
        let bytes = VALUE_BYTES * (first + self.blocks * count) as u64;
        let map = match &mut *self.map.lock() {
            Some(map) => map.clone(),
            unmapped => {
                self.file.set_len(bytes)?;
                unmapped.insert(MmapRaw::map_raw(&self.file)?.into()).clone()
            }
        };
        assert!(index < self.blocks && map.len() as u64 == bytes, "the blocks differ in size");
        // SAFETY: by that check the range is in the mapping, and is this index's alone.
        let out = unsafe {
            slice::from_raw_parts_mut(
                map.as_mut_ptr().cast::<[u64; 4]>().add(first + index * count),
                count,
            )
        };
        out.iter_mut().zip(&block.values).for_each(|(out, value)| *out = limbs(value));
        Ok(Placed { ones: block.ones.clone(), wide: block.wide.clone() })
    }

    /// Takes every block, in order. The last then comes `copies` more times.
    pub fn finish(self, blocks: Vec<Placed>, copies: usize) -> io::Result<Witness> {
        let (mut ones, mut wide) = (Bits::default(), Bits::default());
        let repeated = blocks.last().filter(|_| copies > 0);
        let copied = repeated.into_iter().cycle().take(copies);
        let blocks = blocks.iter().chain(copied).map(|block| (&block.ones, &block.wide));
        for (its_ones, its_wide) in iter::once((&self.head.ones, &self.head.wide)).chain(blocks) {
            ones.append(its_ones);
            wide.append(its_wide);
            wide.pad_to(ones.len());
        }
        let (wide, file) = (Mask::from(wide), self.file);
        let repeats = repeated.map(|block| {
            let period = block.ones.len();
            let first_variable = ones.len() - (copies + 1) * period;
            let values = (wide.rank(first_variable), wide.rank(first_variable + period));
            Repeats { first_variable, period, values }
        });
        let shape = Shape { variables: ones.len(), wide: wide.count(), repeats };
        for (table, offset) in tables(&ones, &wide).into_iter().zip(shape.offsets()) {
            file.write_all_at(table, offset)?;
        }
        file.write_all_at(cast_slice(&self.head.values.iter().map(limbs).collect::<Vec<_>>()), 0)?;
        Ok(Witness::new(file, shape))
    }
}

impl Witness {
    /// The most that alignment adds to a loaded witness.
    pub const PADDING_BYTES: u64 = 256;

    pub fn new(file: File, shape: Shape) -> Self {
        let (first, end) = shape.repeats.map_or((0, shape.wide), |repeats| repeats.values);
        let last_values = VALUE_BYTES * first as u64..VALUE_BYTES * end as u64;
        Self { file, shape, last_values, view: View::Whole }
    }

    fn viewed(&self, (variables, wide): (usize, usize), view: View) -> io::Result<Self> {
        let (file, last_values) = (self.file.try_clone()?, self.last_values.clone());
        Ok(Self { file, shape: Shape { variables, wide, repeats: None }, last_values, view })
    }

    /// The same with every wide variable zero. It serves only for MSMs, and loads only its ones.
    pub fn booleans(&self) -> io::Result<Self> {
        self.viewed((self.shape.variables, 0), View::Booleans(self.shape.offsets()[0]))
    }

    /// A witness of the wide variables alone, in order.
    pub fn wide_values(&self) -> io::Result<Self> {
        let count = self.shape.wide;
        let (ones, wide) = (Bits::span(0..0, count), Mask::from(Bits::span(0..count, count)));
        self.viewed((count, count), View::Wide(tables(&ones, &wide).concat()))
    }

    /// The variables that are wide.
    pub fn wide_set(&self) -> io::Result<Bits> {
        let Shape { variables, .. } = self.shape;
        Ok(Bits::from_words(self.read(self.shape.offsets()[1], variables.div_ceil(64))?, variables))
    }

    /// Reads from one of the tables, which are where [`Shape::offsets`] says.
    pub fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let [ones, wide, _] = self.shape.offsets();
        match &self.view {
            View::Booleans(stored) if offset < wide => {
                self.file.read_exact_at(out, stored + offset)?
            }
            View::Booleans(_) => out.fill(0),
            View::Wide(tables) if offset >= ones => {
                out.copy_from_slice(&tables[(offset - ones) as usize..][..out.len()])
            }
            View::Whole if offset >= ones => self.file.read_exact_at(out, offset)?,
            View::Whole | View::Wide(_) => self.read_values(out, offset)?,
        }
        Ok(())
    }

    fn read_values(&self, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
        let Range { start, end } = self.last_values;
        while !out.is_empty() {
            if offset >= end {
                offset = start + (offset - start) % (end - start);
            }
            let stored;
            (stored, out) = out.split_at_mut(out.len().min((end - offset) as usize));
            self.file.read_exact_at(stored, offset)?;
            offset = end;
        }
        Ok(())
    }

    fn read<T: Pod>(&self, offset: u64, count: usize) -> io::Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(count);
        self.read_at(cast_slice_mut(&mut items), offset)?;
        Ok(items)
    }

    /// The number of wide variables before each of these words, then before the next.
    pub fn wide_ranks(&self, words: Range<usize>) -> io::Result<Vec<u32>> {
        self.read(self.shape.offsets()[2] + 4 * words.start as u64, words.len() + 1)
    }

    /// Where the file has the values, the ones, the wide set and the ranks of some variables, from
    /// a multiple of 64.
    pub fn extents(&self, variables: &Range<usize>) -> io::Result<[Range<u64>; 4]> {
        let (first, end) = (variables.start / 64, variables.end.div_ceil(64));
        let value = |word: usize| {
            self.wide_ranks(word..word).map(|ranks| VALUE_BYTES * u64::from(ranks[0]))
        };
        let [ones, wide, ranks] = self.shape.offsets();
        let table = |at: u64, width: u64| at + width * first as u64..at + width * end as u64;
        Ok(match self.view {
            View::Booleans(_) => [0..0, table(ones, 8), wide..wide, ranks..ranks],
            _ => [value(first)?..value(end)?, table(ones, 8), table(wide, 8), table(ranks, 4)],
        })
    }

    /// What those variables take of a lane's memory.
    pub fn loaded_bytes(&self, variables: &Range<usize>) -> io::Result<u64> {
        let extents = self.extents(variables)?;
        Ok(Self::PADDING_BYTES + extents.iter().map(|bytes| bytes.end - bytes.start).sum::<u64>())
    }

    /// The variables start at a multiple of 64.
    pub fn unpack(&self, variables: Range<usize>) -> io::Result<Unpacked> {
        let [values, ones, wide, _] = self.extents(&variables)?;
        let len = self.shape.variables.min(variables.end.next_multiple_of(64)) - variables.start;
        let set = |bytes: Range<u64>| {
            self.read(bytes.start, len.div_ceil(64)).map(|words| Bits::from_words(words, len))
        };
        let values =
            self.read(values.start, ((values.end - values.start) / VALUE_BYTES) as usize)?;
        let values = values.into_iter().map(|l| blst_fr { l }.into()).collect();
        Ok(Unpacked { first: variables.start, ones: set(ones)?, wide: set(wide)?.into(), values })
    }

    /// Every variable as a field element.
    #[cfg(test)]
    pub fn scalars(&self) -> Vec<Scalar> {
        let Unpacked { ones, wide, values, .. } = self.unpack(0..self.shape.variables).unwrap();
        let mut values = values.into_iter();
        (0..ones.len())
            .map(|i| match wide.bits().get(i) {
                true => values.next().unwrap(),
                false => Scalar::from(u64::from(ones.get(i))),
            })
            .collect()
    }
}

#[cfg(test)]
impl From<Assignment> for Witness {
    fn from(all: Assignment) -> Self {
        Draft::new(all, 0).unwrap().finish(Vec::new(), 0).unwrap()
    }
}
