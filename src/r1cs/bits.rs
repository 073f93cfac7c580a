//! Bit sets over variables.

use std::ops::Range;

/// A growable string of bits. The bits of the last word past `len` are zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bits {
    words: Vec<u64>,
    len: usize,
}

impl Bits {
    /// `len` bits, set in `range` alone.
    pub fn span(range: Range<usize>, len: usize) -> Self {
        let mut bits = Self::default();
        bits.pad_to(range.start);
        for start in range.clone().step_by(64) {
            bits.push(u64::MAX, (range.end - start).min(64) as u32);
        }
        bits.pad_to(len);
        bits
    }

    pub fn zeros(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(64)], len }
    }

    /// The bits of the last word past `len` must be zero.
    pub fn from_words(words: Vec<u64>, len: usize) -> Self {
        Self { words, len }
    }

    pub(super) fn clear(&mut self) {
        self.words.clear();
        self.len = 0;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The number of set bits.
    pub fn count(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    pub fn get(&self, index: usize) -> bool {
        self.words[index / 64] >> (index % 64) & 1 == 1
    }

    /// The 64 bits from `first`, with zeros for those before the start and after the end.
    pub fn word_at(&self, first: isize) -> u64 {
        let word =
            |index: isize| self.words.get(index as usize).map_or(0, |&word| u128::from(word));
        let (index, shift) = (first.div_euclid(64), first.rem_euclid(64));
        ((word(index + 1) << 64 | word(index)) >> shift) as u64
    }

    pub fn set(&mut self, index: usize) {
        self.words[index / 64] |= 1 << (index % 64);
    }

    pub fn unset(&mut self, index: usize) {
        self.words[index / 64] &= !(1 << (index % 64));
    }

    /// The places of the set bits, in rising order.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        let words = self.words.iter().enumerate().filter(|&(_, &word)| word != 0);
        words.flat_map(|(index, &word)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| 64 * index + bit)
        })
    }

    /// Appends the low `count` bits of `value`, least significant first.
    #[inline]
    pub fn push(&mut self, value: u64, count: u32) {
        if count == 0 {
            return;
        }
        let value = value & (u64::MAX >> (64 - count));
        let used = (self.len % 64) as u32;
        match self.words.last_mut() {
            Some(last) if used > 0 => {
                *last |= value << used;
                if used + count > 64 {
                    self.words.push(value >> (64 - used));
                }
            }
            _ => self.words.push(value),
        }
        self.len += count as usize;
    }

    pub fn append(&mut self, other: &Self) {
        for (first, &word) in (0..).step_by(64).zip(&other.words) {
            self.push(word, (other.len - first).min(64) as u32);
        }
    }

    /// Appends zeros up to `len`.
    pub fn pad_to(&mut self, len: usize) {
        debug_assert!(len >= self.len);
        self.words.resize(len.div_ceil(64), 0);
        self.len = len;
    }
}

/// A bit set that counts its members below any index in constant time.
#[derive(Clone, Debug)]
pub struct Mask {
    bits: Bits,
    /// The set bits before each word, then the total.
    ranks: Vec<u32>,
}

impl From<Bits> for Mask {
    fn from(bits: Bits) -> Self {
        let running = bits.words.iter().scan(0, |total, word| {
            *total += word.count_ones();
            Some(*total)
        });
        let ranks = std::iter::once(0).chain(running).collect();
        Self { bits, ranks }
    }
}

impl Mask {
    pub fn bits(&self) -> &Bits {
        &self.bits
    }

    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    pub fn count(&self) -> usize {
        self.rank(self.bits.len)
    }

    /// The number of members below `index`.
    pub fn rank(&self, index: usize) -> usize {
        let word = self.bits.words.get(index / 64).unwrap_or(&0);
        (self.ranks[index / 64] + (word & ((1 << (index % 64)) - 1)).count_ones()) as usize
    }

    /// The end of the longest run of whole words from `start` that holds at most `members`.
    pub fn reach(&self, start: usize, members: usize) -> usize {
        let limit = self.rank(start).saturating_add(members);
        let words = self.ranks.partition_point(|&rank| rank as usize <= limit) - 1;
        (64 * words).min(self.bits.len)
    }

    /// The bytes of a mask over `len` variables.
    pub fn bytes(len: usize) -> u64 {
        12 * len.div_ceil(64) as u64 + 4
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn pushes_words_and_ranks_match_a_vector_of_bools() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let (mut bits, mut plain) = (Bits::default(), Vec::new());
        for _ in 0..90 {
            let (value, count) = (rng.r#gen::<u64>(), rng.gen_range(0..=64));
            bits.push(value, count);
            plain.extend((0..count).map(|bit| value >> bit & 1 == 1));
        }
        for first in -130..plain.len() as isize + 130 {
            let bit =
                |bit: isize| u64::from(plain.get((first + bit) as usize) == Some(&true)) << bit;
            assert_eq!(bits.word_at(first), (0..64).map(bit).sum::<u64>());
        }
        assert_eq!((0..bits.len()).map(|i| bits.get(i)).collect::<Vec<_>>(), plain);
        assert!(bits.members().eq((0..plain.len()).filter(|&i| plain[i])));

        let mask = Mask::from(bits);
        for index in 0..=plain.len() {
            assert_eq!(mask.rank(index), plain[..index].iter().filter(|&&bit| bit).count());
        }
        let end = mask.reach(128, 200);
        assert!(mask.rank(end) - mask.rank(128) <= 200);
        assert!(mask.rank(end + 64) - mask.rank(128) > 200);
        assert_eq!(mask.reach(0, usize::MAX), plain.len());
    }
}
