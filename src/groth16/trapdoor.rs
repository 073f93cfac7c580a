//! Writes a development key's derived key from the setup's secrets, with no NTT of points.
//!
//! The linear maps of `derive.rs`, whose notation this follows, are applied to the points'
//! logarithms, where they have closed forms. Let w be the domain's root, y_j be row j's Lagrange
//! polynomial at tau, and k = Z(tau) / delta. H is k tau^i for i below n - 1, so F' H and F' J H are
//! a geometric series and its derivative:
//!
//!   H'_j = k (n y_j - tau^(n - 1) w^j),
//!   F' J H / n^2 = y / delta + e, where e = (n - 1) H' / n^2 - y^2 / delta.
//!
//! D's entries are w^i / (w^j - w^i) in row j and column i, and (n - 1) / 2 on the diagonal. The sum
//! of D_ji H'_j and D_ij H'_i is therefore n^2 y_j y_i / (Z(tau) delta) where i is not j, and so
//!
//!   (n Ds H' + F' J F (s H')) / n^3 = (s . y) y / delta + s e.

use std::{fs::File, path::Path};

use anyhow::Result;
use blstrs::{G1Projective as G1, Scalar};
use ff::{Field, PrimeField};
use rayon::prelude::*;

use super::{
    Plan,
    derive::shift,
    derived_file::DerivedFile,
    setup::{columns, lagrange_basis, powers},
};
use crate::{backend::Backend, r1cs::Side};

/// The secrets of a key from [`generate`](super::generate) that its derived key is computed from.
pub struct Trapdoor {
    pub(super) tau: Scalar,
    pub(super) over_delta: Scalar,
    /// The logarithm of each variable's point in L, or in the verifying key for a public input.
    pub(super) l: Vec<Scalar>,
}

impl Trapdoor {
    /// Writes to an empty file the bytes that [`Plan::derive`] would. `plan` must be of the key that
    /// was generated with this trapdoor. It holds four scalars for each element of the domain.
    pub fn write_derived(
        self,
        backend: &impl Backend,
        plan: &Plan,
        mut out: &File,
        path: &Path,
    ) -> Result<()> {
        let Self { tau, over_delta, mut l } = self;
        let (matrices, n) = (&*plan.matrices, plan.matrices.domain());
        let DerivedFile { shift, .. } = DerivedFile::start(out, path, plan, shift(matrices))?;
        let (size, last_power) = (Scalar::from(n as u64), tau.pow_vartime([n as u64 - 1]));
        let vanishing = last_power * tau - Scalar::ONE;
        let (k, y) = (vanishing * over_delta, lagrange_basis(n, tau, vanishing));

        let root = Scalar::ROOT_OF_UNITY.pow_vartime([1 << (Scalar::S - n.ilog2())]);
        let (mut h, nk) = (powers(-k * last_power, root, matrices.rows), size * k);
        (&mut h, &y).into_par_iter().for_each(|(h, y)| *h += nk * y);
        backend.write_multiples::<G1>(&h, &mut out)?;

        // Each row's weight in C^T takes the place of H', and its weight in B^T that of y.
        let shifted = (0..matrices.rows).into_par_iter().filter(|&row| shift.get(row));
        let shift_at_tau: Scalar = shifted.map(|row| y[row]).sum();
        let scale = (size - Scalar::ONE) * size.square().invert().expect("the domain is not empty");
        let (mut c_weights, mut b_weights) = (h, y);
        (&mut c_weights, &mut b_weights).into_par_iter().enumerate().for_each(|(row, (c, b))| {
            let (h, y) = (*c, *b);
            let y_over_delta = y * over_delta;
            let e = scale * h - y * y_over_delta;
            *c = -(y_over_delta + e);
            *b = shift_at_tau * y_over_delta + if shift.get(row) { e } else { Scalar::ZERO };
        });

        l[..matrices.inputs].fill(Scalar::ZERO);
        for (side, weights) in [(Side::B, b_weights), (Side::C, c_weights)] {
            let sums = columns(matrices, side, &weights);
            (&mut l, &sums).into_par_iter().for_each(|(l, sum)| *l += sum);
        }
        backend.write_multiples::<G1>(&l, &mut out)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use bellperson::{Circuit, ConstraintSystem, SynthesisError, gadgets::num::AllocatedNum};
    use tempfile::NamedTempFile;

    use super::*;
    use crate::{
        backend::{cpu::Cpu, suite::rng},
        groth16::{KeyFile, generate},
        r1cs::{Matrices, record, reference::Toy},
    };

    /// Squares a value this many times and publishes the result, so it has no row to shift.
    struct Squares(usize);

    impl Circuit<Scalar> for Squares {
        fn synthesize<CS: ConstraintSystem<Scalar>>(
            self,
            cs: &mut CS,
        ) -> Result<(), SynthesisError> {
            let mut value = AllocatedNum::alloc(&mut *cs, || Ok(Scalar::ONE))?;
            for _ in 0..self.0 {
                value = value.square(&mut *cs)?;
            }
            value.inputize(cs)
        }
    }

    fn both_ways_agree(matrices: Matrices, shifted: bool) {
        assert_eq!(shift(&matrices).words().iter().any(|&word| word != 0), shifted);
        let cpu = Cpu::new(u64::MAX).unwrap();
        let [public, direct, derived] = [(); 3].map(|()| NamedTempFile::new().unwrap());
        let trapdoor = generate(&cpu, &matrices, rng(), &mut public.as_file()).unwrap();
        let plan = Plan::new(KeyFile::open(public.path()).unwrap(), matrices.into()).unwrap();
        trapdoor.write_derived(&cpu, &plan, direct.as_file(), direct.path()).unwrap();
        plan.derive(&cpu, derived.as_file(), derived.path(), drop).unwrap();
        assert!(fs::read(direct).unwrap() == fs::read(derived).unwrap());
    }

    #[test]
    fn the_bytes_are_derives_with_a_shift() {
        both_ways_agree(record(Toy { seed: 11, blocks: 1 }, 3).unwrap(), true);
    }

    #[test]
    fn the_bytes_are_derives_without_a_shift() {
        // The rows fill the domain, or leave almost half of it as padding.
        for (squares, rows) in [(61, 64), (62, 65)] {
            let matrices = record(Squares(squares), 1).unwrap();
            assert_eq!(matrices.rows, rows);
            both_ways_agree(matrices, false);
        }
    }
}
