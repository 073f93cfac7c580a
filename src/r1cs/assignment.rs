//! The values of a run of variables, as gadgets allocate them.

use std::ops::Range;

use blstrs::Scalar;

use super::{
    Bits, EqualVariables,
    duplicates::{Duplicate, NodeHash},
    sboxes::{Expansion, Limbs, OUTPUTS, SBox, limbs, scalar, write_outputs},
    witness::{VALUE_BYTES, table_bytes},
};

/// The values of a run of variables, in the order of their allocation.
#[derive(Default)]
pub struct Assignment {
    pub(super) ones: Bits,
    /// Ends at the last wide variable.
    pub(super) wide: Bits,
    /// The wide values, without the outputs of `sboxes`.
    pub(super) stored: Vec<Limbs>,
    pub(super) sboxes: Vec<SBox>,
    pub(super) hashes: Vec<NodeHash>,
    pub(super) equal: Vec<EqualVariables>,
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
        self.allocate_wide(1);
        self.stored.push(limbs(value));
        value
    }

    /// Allocates x, x^2, x^4 and x^5 + key, and hands the last back. `key` is a constant of the circuit.
    #[inline]
    pub fn s_box(&mut self, x: Scalar, key: Scalar) -> Scalar {
        self.allocate_wide(1 + OUTPUTS as u32);
        let (x, key, mut outputs) = (limbs(x), limbs(key), Default::default());
        self.sboxes.push(SBox { input: self.wide_count(), key });
        self.stored.push(x);
        write_outputs(&x, &key, &mut outputs);
        scalar(outputs[OUTPUTS - 1])
    }

    /// Calls `hash`, which allocates the hash of the node at `place` in a row of a tree, and hands its
    /// digest back. Its wide values must follow from the preimage alone.
    pub fn node_hash(&mut self, place: u64, hash: impl FnOnce(&mut Self) -> Scalar) -> Scalar {
        let (first, digest) = (self.wide_count(), hash(self));
        let (node, len) = ((place, limbs(digest)), self.wide_count() - first);
        self.hashes.push(NodeHash { node, first, len });
        digest
    }

    /// Notes that the circuit makes `copy` equal to the variables from `original` on, whatever its inputs.
    pub fn note_equal(&mut self, original: usize, copy: Range<usize>) {
        self.equal.push(EqualVariables { original, first: copy.start, len: copy.len() });
    }

    #[inline]
    fn allocate_wide(&mut self, count: u32) {
        self.wide.pad_to(self.ones.len());
        self.wide.push(u64::MAX, count);
        self.ones.push(0, count);
    }

    /// Empties it, and keeps its memory for the next block.
    pub fn clear(&mut self) {
        self.ones.clear();
        self.wide.clear();
        self.stored.clear();
        self.sboxes.clear();
        self.hashes.clear();
        self.equal.clear();
    }

    pub fn variables(&self) -> usize {
        self.ones.len()
    }

    pub(super) fn wide_count(&self) -> usize {
        self.stored.len() + OUTPUTS * self.sboxes.len()
    }

    pub(super) fn write_wide_values(&self, out: &mut [Limbs]) {
        Expansion::new(&self.sboxes, 0..self.wide_count()).write(&self.stored, out)
    }

    /// What these variables add to a loaded witness, rounded up.
    pub fn bytes(&self) -> u64 {
        VALUE_BYTES * self.wide_count() as u64 + table_bytes(self.variables())
    }

    /// What this many blocks like this one add to a witness's file, rounded up.
    pub fn stored_bytes(&self, blocks: usize) -> u64 {
        let listed = size_of_val(&self.stored[..]) + size_of::<Duplicate>() * self.hashes.len();
        let each = listed as u64 + table_bytes(self.variables());
        blocks as u64 * each + size_of_val(&self.sboxes[..]) as u64
    }
}
