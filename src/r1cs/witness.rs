//! Packed witnesses: a bit for each boolean variable, a field element for each of the rest.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, sync::OnceLock};

use blstrs::Scalar;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ff::Field;
use serde::{Deserialize, Serialize};

use super::{
    Bits, Mask,
    duplicates::Duplicate,
    sboxes::{Expansion, Limbs, OUTPUTS, SBox, scalar},
};

pub const VALUE_BYTES: u64 = size_of::<Limbs>() as u64;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Shape {
    pub variables: usize,
    /// How many of them are field elements.
    pub wide: usize,
    pub repeats: Option<RepeatedBlock>,
    pub(super) packing: Packing,
}

/// A block that comes again and again to the end of a witness, as a short WindowPoSt's last sector
/// does. The file has its wide values once.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct RepeatedBlock {
    pub first_variable: usize,
    /// The block's variables.
    pub period: usize,
}

/// What a witness's file has, in order: the head's wide values, each block's stored values, one
/// block's S-boxes, the duplicates, and the tables.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Packing {
    /// The head's wide values.
    pub head: usize,
    /// The last of them stands for any later ones too.
    pub blocks: usize,
    /// The values that each block stores.
    pub stored: usize,
    /// Of each block.
    pub sboxes: usize,
    pub duplicates: usize,
}

impl Packing {
    /// The wide values of each block.
    pub fn block_values(self) -> usize {
        self.stored + OUTPUTS * self.sboxes
    }

    fn block_at(self, block: usize) -> u64 {
        VALUE_BYTES * (self.head + block * self.stored) as u64
    }

    pub fn sboxes_at(self) -> u64 {
        self.block_at(self.blocks)
    }

    pub fn duplicates_at(self) -> u64 {
        self.sboxes_at() + (self.sboxes * size_of::<SBox>()) as u64
    }

    pub fn tables_at(self) -> u64 {
        self.duplicates_at() + (self.duplicates * size_of::<Duplicate>()) as u64
    }
}

/// Of the tables that follow the values of this many variables.
pub fn table_bytes(variables: usize) -> u64 {
    8 * variables.div_ceil(64) as u64 + Mask::bytes(variables)
}

impl Shape {
    /// Where a loaded witness has its tables: the booleans that are one, the variables that are wide,
    /// and the ranks of those. The wide values come first, in order and in Montgomery form.
    pub fn offsets(self) -> [u64; 3] {
        let (values, set) =
            (VALUE_BYTES * self.wide as u64, 8 * self.variables.div_ceil(64) as u64);
        [values, values + set, values + 2 * set]
    }

    /// Of a loaded witness.
    #[cfg(test)]
    pub fn bytes(self) -> u64 {
        self.offsets()[0] + table_bytes(self.variables)
    }

    /// Of its file.
    pub fn stored_bytes(self) -> u64 {
        self.packing.tables_at() + table_bytes(self.variables)
    }
}

/// The value of every variable of a circuit, in a file in memory that another process can be given.
pub struct Witness {
    pub file: File,
    pub shape: Shape,
    /// Read from the file when the first block is.
    sboxes: OnceLock<Vec<SBox>>,
    view: View,
}

/// How a witness's tables are read from its file, which may be another witness's.
enum View {
    Whole,
    /// The file has the ones, and no variable is wide.
    Booleans,
    /// The file has the values, and these are the tables that follow them.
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

impl Unpacked {
    pub fn is_one(&self, variable: usize) -> bool {
        self.ones.get(variable - self.first)
    }

    /// A variable's value, if it is wide.
    pub fn wide(&self, variable: usize) -> Option<Scalar> {
        let index = variable - self.first;
        self.wide.bits().get(index).then(|| self.values[self.wide.rank(index)])
    }

    pub fn get(&self, variable: usize) -> Scalar {
        let bit = || if self.is_one(variable) { Scalar::ONE } else { Scalar::ZERO };
        self.wide(variable).unwrap_or_else(bit)
    }
}

impl Witness {
    /// The most that alignment adds to a loaded witness.
    pub const PADDING_BYTES: u64 = 256;

    pub fn new(file: File, shape: Shape) -> Self {
        Self { file, shape, sboxes: OnceLock::new(), view: View::Whole }
    }

    fn viewed(&self, (variables, wide): (usize, usize), view: View) -> io::Result<Self> {
        let shape = Shape { variables, wide, repeats: None, ..self.shape };
        Ok(Self { view, ..Self::new(self.file.try_clone()?, shape) })
    }

    /// The same with every wide variable zero. It serves only for MSMs, and loads only its ones.
    pub fn booleans(&self) -> io::Result<Self> {
        self.viewed((self.shape.variables, 0), View::Booleans)
    }

    /// A witness of the wide variables alone, in order.
    pub fn wide_values(&self) -> io::Result<Self> {
        let count = self.shape.wide;
        let (ones, wide) = (Bits::zeros(count), Mask::from(Bits::span(0..count, count)));
        let tables: [&[u8]; 3] =
            [cast_slice(ones.words()), cast_slice(wide.bits().words()), cast_slice(wide.ranks())];
        self.viewed((count, count), View::Wide(tables.concat()))
    }

    /// The variables that are wide.
    pub fn wide_set(&self) -> io::Result<Bits> {
        let Shape { variables, .. } = self.shape;
        Ok(Bits::from_words(self.read(self.shape.offsets()[1], variables.div_ceil(64))?, variables))
    }

    /// Reads from one of the tables, which are where [`Shape::offsets`] says, or else whole values
    /// into memory that is aligned for words.
    pub fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let ([ones, wide, _], tables_at) = (self.shape.offsets(), self.shape.packing.tables_at());
        match &self.view {
            _ if offset < ones => {
                self.read_values(cast_slice_mut(out), (offset / VALUE_BYTES) as usize)?
            }
            View::Booleans if offset >= wide => out.fill(0),
            View::Whole | View::Booleans => {
                self.file.read_exact_at(out, tables_at + offset - ones)?
            }
            View::Wide(tables) => {
                out.copy_from_slice(&tables[(offset - ones) as usize..][..out.len()])
            }
        }
        Ok(())
    }

    fn read_values(&self, out: &mut [Limbs], first: usize) -> io::Result<()> {
        let packing = self.shape.packing;
        let (head, mut out) = out.split_at_mut(out.len().min(packing.head.saturating_sub(first)));
        self.file.read_exact_at(cast_slice_mut(head), VALUE_BYTES * first as u64)?;
        let (mut next, each) = (first.saturating_sub(packing.head), packing.block_values());
        while !out.is_empty() {
            let (block, start) = ((next / each).min(packing.blocks - 1), next % each);
            let part;
            (part, out) = out.split_at_mut(out.len().min(each - start));
            let expansion = Expansion::new(self.sboxes()?, start..start + part.len());
            let offset = packing.block_at(block) + VALUE_BYTES * expansion.stored.start as u64;
            expansion.write(&self.read_file(offset, expansion.stored.len())?, part);
            next += part.len();
        }
        Ok(())
    }

    fn sboxes(&self) -> io::Result<&[SBox]> {
        if let Some(sboxes) = self.sboxes.get() {
            return Ok(sboxes);
        }
        let read = self.read_file(self.shape.packing.sboxes_at(), self.shape.packing.sboxes)?;
        Ok(self.sboxes.get_or_init(|| read))
    }

    #[cfg(any(test, feature = "cuda"))]
    pub fn duplicates(&self) -> io::Result<Vec<Duplicate>> {
        self.read_file(self.shape.packing.duplicates_at(), self.shape.packing.duplicates)
    }

    fn read_file<T: Pod>(&self, offset: u64, count: usize) -> io::Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(count);
        self.file.read_exact_at(cast_slice_mut(&mut items), offset)?;
        Ok(items)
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

    /// Where a loaded witness has the values, the ones, the wide set and the ranks of some variables, from
    /// a multiple of 64.
    pub fn extents(&self, variables: &Range<usize>) -> io::Result<[Range<u64>; 4]> {
        let (first, end) = (variables.start / 64, variables.end.div_ceil(64));
        let value = |word: usize| {
            self.wide_ranks(word..word).map(|ranks| VALUE_BYTES * u64::from(ranks[0]))
        };
        let [ones, wide, ranks] = self.shape.offsets();
        let table = |at: u64, width: u64| at + width * first as u64..at + width * end as u64;
        Ok(match self.view {
            View::Booleans => [0..0, table(ones, 8), wide..wide, ranks..ranks],
            _ => [value(first)?..value(end)?, table(ones, 8), table(wide, 8), table(ranks, 4)],
        })
    }

    /// `None` if the file has every value.
    #[cfg(feature = "cuda")]
    pub fn stored_values(&self) -> io::Result<Option<super::StoredValues<'_>>> {
        let (file, packing, sboxes) = (&self.file, self.shape.packing, self.sboxes()?);
        Ok((!sboxes.is_empty()).then_some(super::StoredValues { file, packing, sboxes }))
    }

    /// For the extent of some values: how many of its bytes must be read, and the period in bytes
    /// with which the rest repeat the last of those.
    #[cfg(feature = "cuda")]
    pub fn distinct_bytes(&self, values: &Range<u64>) -> (u64, u64) {
        let packing = self.shape.packing;
        let period = VALUE_BYTES * packing.block_values() as u64;
        let stored_end = VALUE_BYTES * packing.head as u64 + packing.blocks as u64 * period;
        (values.end.min(stored_end.max(values.start + period)) - values.start, period)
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
        let values = values.into_iter().map(scalar).collect();
        Ok(Unpacked { first: variables.start, ones: set(ones)?, wide: set(wide)?.into(), values })
    }

    /// Every variable as a field element.
    #[cfg(test)]
    pub fn scalars(&self) -> Vec<Scalar> {
        let unpacked = self.unpack(0..self.shape.variables).unwrap();
        (0..self.shape.variables).map(|variable| unpacked.get(variable)).collect()
    }
}
