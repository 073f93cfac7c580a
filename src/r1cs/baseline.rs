//! What a derived key knows of a circuit's witnesses beyond its matrices.

use blstrs::Scalar;
use ff::Field;
use rayon::prelude::*;

use super::{
    Assignment, Bits, Mask, Unpacked,
    sboxes::{Limbs, scalar},
    witness::{VALUE_BYTES, table_bytes},
};

/// The `len` variables from `first` on, which equal those from `original` on in every witness. An
/// original is not itself a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EqualVariables {
    pub original: usize,
    pub first: usize,
    pub len: usize,
}

/// A value for each variable. A row whose a and b are those of these values costs a proof nothing, so
/// they should be the commonest. Any values give right proofs.
pub struct Baseline {
    /// The variables that are wide in every witness.
    pub wide: Bits,
    /// Its wide variables are among those, and its others are bits.
    pub values: Unpacked,
}

impl Baseline {
    /// What a prover loads of one, in a domain of `size`, besides its few wide values: its sets, and the
    /// wide rows of A and of B.
    pub fn table_bytes(size: usize) -> u64 {
        table_bytes(size) + 2 * Mask::bytes(size)
    }

    /// The same with this one's wide values.
    pub fn bytes(&self, size: usize) -> u64 {
        Self::table_bytes(size) + VALUE_BYTES * self.values.values.len() as u64
    }
}

#[derive(Default)]
pub struct Hints {
    pub equal: Vec<EqualVariables>,
    pub baseline: Option<Baseline>,
}

/// What several assignments of one run of variables have in common.
struct Common {
    /// The bits that are one in over two thirds of them. Where a bit is as often zero, zero makes
    /// more of a hash's rows equal their baseline.
    ones: Bits,
    /// The wide variables that have one value in all of them, other than zero.
    constants: Vec<(usize, Scalar)>,
}

impl Common {
    fn of(draws: &[Assignment]) -> Self {
        let first = &draws[0];
        let words = (0..first.ones.words().len()).into_par_iter().map(|word| {
            let count =
                |bit: u32| draws.iter().map(|z| z.ones.words()[word] >> bit & 1).sum::<u64>();
            (0..64).map(|bit| u64::from(3 * count(bit) > 2 * draws.len() as u64) << bit).sum()
        });
        let ones = Bits::from_words(words.collect(), first.variables());

        let wide_values = |z: &Assignment| {
            let mut values = vec![Limbs::default(); z.wide_count()];
            z.write_wide_values(&mut values);
            values
        };
        let shared = draws.par_iter().map(wide_values).reduce_with(|mut values, others| {
            let differing = values.iter_mut().zip(others).filter(|(value, other)| *value != other);
            differing.for_each(|(value, _)| *value = Limbs::default());
            values
        });
        let values = shared.into_iter().flatten().map(scalar);
        let constants =
            first.wide.members().zip(values).filter(|(_, value)| *value != Scalar::ZERO);
        Self { ones, constants: constants.collect() }
    }
}

impl Hints {
    /// For a circuit of a head and `count` blocks, from some typical assignments of each.
    pub fn from_draws(heads: &[Assignment], blocks: &[Assignment], count: usize) -> Self {
        let [head, block] = [heads, blocks].map(|draws| (&draws[0], Common::of(draws)));
        let (mut ones, mut wide) = (Bits::default(), Bits::default());
        let (mut equal, mut constants) = (Vec::new(), Vec::new());
        for (z, common) in [&head].into_iter().chain(std::iter::repeat_n(&block, count)) {
            let start = ones.len();
            ones.append(&common.ones);
            wide.append(&z.wide);
            wide.pad_to(ones.len());
            constants.extend(common.constants.iter().map(|&(at, value)| (start + at, value)));
            equal.extend(z.equal.iter().map(|&EqualVariables { original, first, len }| {
                EqualVariables { original: start + original, first: start + first, len }
            }));
        }
        let mut constant = Bits::zeros(ones.len());
        constants.iter().for_each(|&(variable, _)| constant.set(variable));
        let values = constants.into_iter().map(|(_, value)| value).collect();
        let values = Unpacked { first: 0, ones, wide: constant.into(), values };
        Self { equal, baseline: Some(Baseline { wide, values }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_baseline_has_the_bits_that_are_mostly_one_and_the_values_that_never_change() {
        let draw = |(bits, changing): (u64, u64)| {
            let mut z = Assignment::default();
            z.bits(bits, 3);
            z.note_equal(0, 1..2);
            for value in [7, changing, 0] {
                z.field(value.into());
            }
            z
        };
        let blocks = [(0b011, 5), (0b011, 5), (0b111, 5), (0b100, 6)].map(draw);
        let Hints { equal, baseline } =
            Hints::from_draws(&[Assignment::with_inputs([])], &blocks, 2);
        let Baseline { wide, values } = baseline.unwrap();
        let expected = [1, 1, 1, 0, 7, 0, 0, 1, 1, 0, 7, 0, 0].map(Scalar::from);
        assert!((0..values.ones.len()).map(|variable| values.get(variable)).eq(expected));
        assert!(wide.members().eq([4, 5, 6, 10, 11, 12]));
        assert_eq!(equal, [1, 7].map(|at| EqualVariables { original: at, first: at + 1, len: 1 }));
    }
}
