//! SHA-256 over field elements, with its digest cut to 254 bits.

use std::{array, sync::LazyLock};

use blstrs::Scalar;

use super::word::Sum;
pub use super::word::Word;
use crate::{filecoin::merkle::Node, r1cs::Assignment};

/// The first 32 bits of the fractional parts of the `degree`th roots of the first primes.
fn root_fractions<const N: usize>(degree: u32) -> [u32; N] {
    let mut primes = (2u128..).filter(|&n| (2..n).all(|divisor| n % divisor != 0));
    array::from_fn(|_| {
        let scaled = primes.next().expect("primes go on") << (32 * degree);
        let with_bit = |root: u128, bit: u32| {
            if (root | 1 << bit).pow(degree) <= scaled { root | 1 << bit } else { root }
        };
        (0..36).rev().fold(0, with_bit) as u32
    })
}

static INITIAL_STATE: LazyLock<[u32; 8]> = LazyLock::new(|| root_fractions(2));
static ROUND_CONSTANTS: LazyLock<[u32; 64]> = LazyLock::new(|| root_fractions(3));

/// Allocates an element's 255 bits.
pub fn decompose(z: &mut Assignment, value: Scalar) -> [Word; 8] {
    let bytes = value.to_bytes_le();
    for (limb, count) in bytes.as_chunks::<8>().0.iter().zip([64, 64, 64, 63]) {
        z.bits(u64::from_le_bytes(*limb), count);
    }
    words(value)
}

/// The message words of an element whose bits are allocated. Its 256th bit is a constant.
pub fn words(value: Scalar) -> [Word; 8] {
    let bytes = value.to_bytes_le();
    let words = bytes.as_chunks::<4>().0;
    array::from_fn(|i| {
        Word::with_variables(u32::from_be_bytes(words[i]), if i == 7 { !0x80 } else { !0 })
    })
}

/// Allocates the compressions of `message`, then the digest as an element.
pub fn hash(z: &mut Assignment, message: Vec<Word>) -> Scalar {
    hash_repeating(z, message, |block| block)
}

/// The same where each block has the very variables of block `original(block)`, which is not a later
/// one. Their message schedules are then equal.
pub fn hash_repeating(
    z: &mut Assignment,
    mut message: Vec<Word>,
    original: impl Fn(usize) -> usize,
) -> Scalar {
    let bits = 32 * message.len() as u32;
    message.push(Word::constant(1 << 31));
    message.resize((message.len() + 2).next_multiple_of(16) - 1, Word::constant(0));
    message.push(Word::constant(bits));
    let (mut state, mut starts) = (INITIAL_STATE.map(Word::constant), Vec::new());
    for (index, block) in message.as_chunks().0.iter().enumerate() {
        starts.push(z.variables());
        let schedule = schedule(z, block);
        if original(index) < index {
            z.note_equal(starts[original(index)], starts[index]..z.variables());
        }
        state = compress(z, state, schedule);
    }
    z.field(Node::truncated(array::from_fn(|i| state[i / 4].value.to_be_bytes()[i % 4])).0)
}

fn schedule(z: &mut Assignment, block: &[Word; 16]) -> [Word; 64] {
    let mut w = [Word::constant(0); 64];
    w[..16].copy_from_slice(block);
    for i in 16..64 {
        let (x, y) = (w[i - 15], w[i - 2]);
        let s0 = x.rotate(7).xor(z, x.rotate(18)).xor(z, x.shift(3));
        let s1 = y.rotate(17).xor(z, y.rotate(19)).xor(z, y.shift(10));
        w[i] = Sum::of(&[w[i - 16], s0, w[i - 7], s1]).word(z);
    }
    w
}

fn compress(z: &mut Assignment, state: [Word; 8], w: [Word; 64]) -> [Word; 8] {
    // A round leaves its new `a` and `e` as sums, which the next allocates when it needs them.
    let [_, mut b, mut c, mut d, _, mut f, mut g, mut h] = state;
    let (mut next_a, mut next_e) = (Sum::default(), Sum::default());
    for (round, (&constant, w)) in ROUND_CONSTANTS.iter().zip(w).enumerate() {
        let e = if round == 0 { state[4] } else { next_e.word(z) };
        let s1 = e.rotate(6).xor(z, e.rotate(11)).xor(z, e.rotate(25));
        let shared = Sum::of(&[h, s1, Word::choose(z, e, f, g), Word::constant(constant), w]);
        let a = if round == 0 { state[0] } else { next_a.word(z) };
        let s0 = a.rotate(2).xor(z, a.rotate(13)).xor(z, a.rotate(22));
        next_a = shared.plus(s0).plus(Word::majority(z, a, b, c));
        next_e = shared.plus(d);
        (b, c, d, f, g, h) = (a, b, c, e, f, g);
    }
    let alone = |word: Word| Sum::of(&[word]);
    let last = [next_a, alone(b), alone(c), alone(d), next_e, alone(f), alone(g), alone(h)];
    array::from_fn(|i| last[i].plus(state[i]).word(z))
}
