//! The variables of Poseidon's S-boxes that follow from their inputs.
//!
//! An S-box allocates x, x^2, x^4 and x^5 + key, one after the other. Only x is stored, and whoever
//! reads the witness computes the rest. They are two thirds of a WindowPoSt's variables.

use std::ops::Range;

use blst::{blst_fr, blst_fr_add, blst_fr_mul, blst_fr_sqr};
use blstrs::Scalar;
use bytemuck::{Pod, Zeroable};

/// A field element in Montgomery form.
pub type Limbs = [u64; 4];

/// How many of an S-box's variables are not stored.
pub const OUTPUTS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SBox {
    /// The place of x among its block's wide values.
    pub input: usize,
    pub key: Limbs,
}

pub fn limbs(value: Scalar) -> Limbs {
    blst_fr::from(value).l
}

pub fn scalar(l: Limbs) -> Scalar {
    blst_fr { l }.into()
}

/// Writes x^2, x^4 and x^5 + key. `Scalar`'s operators copy their operands, and take a third longer.
#[inline]
#[allow(unsafe_code)]
pub fn write_outputs(x: &Limbs, key: &Limbs, out: &mut [Limbs; OUTPUTS]) {
    let [x, key] = [x, key].map(|limbs| limbs.as_ptr().cast::<blst_fr>());
    let [square, fourth, last] = out.each_mut().map(|limbs| limbs.as_mut_ptr().cast::<blst_fr>());
    // SAFETY: a `blst_fr` is its limbs, and blst lets a result be one of the operands.
    unsafe {
        blst_fr_sqr(square, x);
        blst_fr_sqr(fourth, square);
        blst_fr_mul(last, fourth, x);
        blst_fr_add(last, last, key);
    }
}

/// How some of a block's wide values follow from its stored ones.
pub struct Expansion<'a> {
    /// The stored values that it needs.
    pub stored: Range<usize>,
    wanted: Range<usize>,
    /// The place of the first of `stored` among the wide values.
    first: usize,
    sboxes: &'a [SBox],
}

impl<'a> Expansion<'a> {
    /// `all` has the block's S-boxes, in order. `wanted` may start and end inside one.
    pub fn new(all: &'a [SBox], wanted: Range<usize>) -> Self {
        let before = all.partition_point(|sbox| sbox.input + OUTPUTS < wanted.start);
        let count = all[before..].partition_point(|sbox| sbox.input < wanted.end);
        let sboxes = &all[before..before + count];
        let first = sboxes.first().map_or(wanted.start, |sbox| wanted.start.min(sbox.input));
        let end = sboxes.last().map_or(wanted.end, |sbox| wanted.end.max(sbox.input + 1 + OUTPUTS));
        let stored = first - OUTPUTS * before..end - OUTPUTS * (before + count);
        Self { stored, wanted, first, sboxes }
    }

    /// Writes the wanted values, given those of [`Self::stored`].
    pub fn write(&self, stored: &[Limbs], out: &mut [Limbs]) {
        assert!(stored.len() == self.stored.len() && out.len() == self.wanted.len());
        // A place before the wanted ones wraps to an index after them.
        let index = |place: usize| place.wrapping_sub(self.wanted.start);
        let put = |out: &mut [Limbs], place: usize, value: Limbs| {
            if let Some(out) = out.get_mut(index(place)) {
                *out = value;
            }
        };
        let (mut place, mut sboxes) = (self.first, self.sboxes.iter().peekable());
        for value in stored {
            put(out, place, *value);
            place += 1;
            let Some(sbox) = sboxes.next_if(|sbox| sbox.input + 1 == place) else { continue };
            match out.get_mut(index(place)..).and_then(<[_]>::first_chunk_mut) {
                Some(outputs) => write_outputs(value, &sbox.key, outputs),
                None => {
                    let mut outputs = Default::default();
                    write_outputs(value, &sbox.key, &mut outputs);
                    (place..).zip(outputs).for_each(|(place, output)| put(out, place, output));
                }
            }
            place += OUTPUTS;
        }
    }
}
