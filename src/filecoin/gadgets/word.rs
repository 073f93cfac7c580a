//! bellperson's `UInt32`, thirty-two bits at a time.
//!
//! There a bit is a constant, a variable, or a negated variable. Operations fold constants away
//! and pass negations on, so which variables they allocate depends on both.

use crate::r1cs::Assignment;

#[derive(Clone, Copy)]
pub struct Word {
    pub value: u32,
    /// The bits that are not constants.
    variable: u32,
    /// The bits that are negated variables or constant ones: `value ^ negated` is what is stored.
    negated: u32,
}

/// Allocates the bits of `value` that are in `mask`.
#[inline]
fn allocate(z: &mut Assignment, value: u32, mask: u32) {
    if mask & mask.wrapping_add(1) == 0 {
        z.bits(value.into(), mask.count_ones());
    } else {
        (0..32).filter(|bit| mask >> bit & 1 == 1).for_each(|bit| z.bits((value >> bit).into(), 1));
    }
}

/// Moves bit i to bit 2i.
fn spread(word: u32) -> u64 {
    const STEPS: [(u32, u64); 5] = [
        (16, 0x0000_ffff_0000_ffff),
        (8, 0x00ff_00ff_00ff_00ff),
        (4, 0x0f0f_0f0f_0f0f_0f0f),
        (2, 0x3333_3333_3333_3333),
        (1, 0x5555_5555_5555_5555),
    ];
    STEPS.iter().fold(word.into(), |bits, (shift, keep)| (bits | bits << shift) & keep)
}

impl Word {
    pub fn constant(value: u32) -> Self {
        Self::with_variables(value, 0)
    }

    /// Plain variables in `variable`, and constants elsewhere.
    pub fn with_variables(value: u32, variable: u32) -> Self {
        Self { value, variable, negated: value & !variable }
    }

    fn map(self, f: impl Fn(u32) -> u32) -> Self {
        Self { value: f(self.value), variable: f(self.variable), negated: f(self.negated) }
    }

    pub fn rotate(self, by: u32) -> Self {
        self.map(|bits| bits.rotate_right(by))
    }

    pub fn shift(self, by: u32) -> Self {
        self.map(|bits| bits >> by)
    }

    fn zeros(self) -> u32 {
        !self.variable & !self.value
    }

    fn ones(self) -> u32 {
        !self.variable & self.value
    }

    fn stored(self) -> u32 {
        self.value ^ self.negated
    }

    fn flip(self, mask: u32) -> Self {
        Self { value: self.value ^ mask, negated: self.negated ^ mask, ..self }
    }

    /// `self` in `mask`, and `other` elsewhere.
    fn within(self, mask: u32, other: Self) -> Self {
        let mix = |own: u32, others: u32| own & mask | others & !mask;
        Self {
            value: mix(self.value, other.value),
            variable: mix(self.variable, other.variable),
            negated: mix(self.negated, other.negated),
        }
    }

    /// The AND, and where it needs a new variable: a constant one passes the other bit through.
    fn and(self, other: Self) -> (Self, u32) {
        let fresh = self.variable & other.variable;
        let result = Self::with_variables(self.value & other.value, fresh);
        (other.within(self.ones(), self.within(other.ones(), result)), fresh)
    }

    /// A new variable is the XOR of the two stored bits.
    #[inline]
    pub fn xor(self, z: &mut Assignment, other: Self) -> Self {
        allocate(z, self.stored() ^ other.stored(), self.variable & other.variable);
        Self {
            value: self.value ^ other.value,
            variable: self.variable | other.variable,
            negated: self.negated ^ other.negated,
        }
    }

    /// `b` where `a` is set, else `c`. The first of these that applies replaces a new variable:
    /// a or b is 0: !a & c. c is 0: a & b. c is 1: !(a & !b). b is 1: !(!a & !c).
    /// All constants fold, as the first four cases cover every constant b and c.
    #[inline]
    pub fn choose(z: &mut Assignment, a: Self, b: Self, c: Self) -> Self {
        let takes_c = a.zeros() | b.zeros();
        let takes_b = !takes_c & !c.variable;
        let b_is_one = !takes_c & !takes_b & b.ones();
        let general = !(takes_c | takes_b | b_is_one);
        let flipped = takes_b & c.ones() | b_is_one;
        let (and, fresh) = a.flip(takes_c | b_is_one).and(b.within(takes_b, c).flip(flipped));
        let value = a.value & b.value | !a.value & c.value;
        let result = Self::with_variables(value, !0).within(general, and.flip(flipped));
        allocate(z, result.stored(), general | fresh);
        result
    }

    /// The majority. Three variables allocate it and then b & c. Otherwise the first of a, b, c that
    /// is 0 leaves the AND of the others; failing that, the first of c, b, a that is 1 leaves their OR.
    #[inline]
    pub fn majority(z: &mut Assignment, a: Self, b: Self, c: Self) -> Self {
        let value = a.value & b.value | c.value & (a.value | b.value);
        let general = a.variable & b.variable & c.variable;
        if general == !0 {
            z.bits(spread(value) | spread(b.value & c.value) << 1, 64);
            return Self::with_variables(value, general);
        }
        let flipped = !(a.zeros() | b.zeros() | c.zeros() | general);
        let drops_a = a.zeros() | flipped & c.variable & b.variable;
        let drops_b = !drops_a & (b.zeros() | flipped & c.variable);
        let (left, right) = (b.within(drops_a, a), c.within(drops_a | drops_b, b));
        let (and, fresh) = left.flip(flipped).and(right.flip(flipped));
        for bit in 0..32 {
            if general >> bit & 1 == 1 {
                z.bits((value >> bit & 1 | (b.value & c.value) >> bit << 1).into(), 2);
            } else if fresh >> bit & 1 == 1 {
                z.bits((and.value >> bit).into(), 1);
            }
        }
        Self::with_variables(value, general).within(general, and.flip(flipped))
    }
}

/// A sum whose variables are not allocated yet.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    total: u64,
    terms: u64,
    variable: bool,
}

impl Sum {
    pub fn of(words: &[Word]) -> Self {
        words.iter().fold(Self::default(), |sum, &word| sum.plus(word))
    }

    pub fn plus(self, word: Word) -> Self {
        Self {
            total: self.total + u64::from(word.value),
            terms: self.terms + 1,
            variable: self.variable || word.variable != 0,
        }
    }

    /// Allocates as many bits as the largest possible total has, unless every term is constant.
    #[inline]
    pub fn word(self, z: &mut Assignment) -> Word {
        if !self.variable {
            return Word::constant(self.total as u32);
        }
        z.bits(self.total, (self.terms * u64::from(u32::MAX)).ilog2() + 1);
        Word::with_variables(self.total as u32, !0)
    }
}

#[cfg(test)]
mod tests {
    use bellperson::{
        Circuit, ConstraintSystem, SynthesisError,
        gadgets::{
            boolean::{AllocatedBit, Boolean},
            uint32::UInt32,
        },
    };
    use blstrs::Scalar;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::r1cs::{Witness, reference::Synthesis};

    /// XORs each result with a variable, which exposes whether its bits are constant or negated.
    struct Operations([Word; 4]);

    impl Circuit<Scalar> for Operations {
        fn synthesize<CS: ConstraintSystem<Scalar>>(
            self,
            cs: &mut CS,
        ) -> Result<(), SynthesisError> {
            let [a, b, c, probe] = self.0.map(|word| {
                let bits = (0..32).map(|i| {
                    let stored = match word.variable >> i & 1 {
                        0 => Boolean::constant(false),
                        _ => AllocatedBit::alloc(&mut *cs, Some(word.stored() >> i & 1 == 1))
                            .unwrap()
                            .into(),
                    };
                    if word.negated >> i & 1 == 1 { stored.not() } else { stored }
                });
                UInt32::from_bits(&bits.collect::<Vec<_>>())
            });
            UInt32::sha256_ch(&mut *cs, &a, &b, &c)?.xor(&mut *cs, &probe)?;
            UInt32::sha256_maj(&mut *cs, &a, &b, &c)?.xor(&mut *cs, &probe)?;
            a.xor(&mut *cs, &b)?.xor(&mut *cs, &probe)?;
            Ok(())
        }
    }

    #[test]
    fn every_mix_of_constants_and_negations_allocates_as_bellperson_does() {
        let mut rng = ChaCha8Rng::seed_from_u64(2);
        for _ in 0..200 {
            let [a, b, c] =
                [(); 3].map(|()| Word::with_variables(rng.r#gen(), rng.r#gen()).flip(rng.r#gen()));
            let probe = Word::with_variables(rng.r#gen(), !0);
            let mut z = Assignment::with_inputs([]);
            for word in [a, b, c, probe] {
                allocate(&mut z, word.stored(), word.variable);
            }
            Word::choose(&mut z, a, b, c).xor(&mut z, probe);
            Word::majority(&mut z, a, b, c).xor(&mut z, probe);
            a.xor(&mut z, b).xor(&mut z, probe);
            let expected = Synthesis::of(Operations([a, b, c, probe])).variables();
            assert!(Witness::from(z).scalars() == expected);
        }
    }
}
