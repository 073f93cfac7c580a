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
//!   W(s) = (s . y) y / delta + s e.

use std::fs::File;

use anyhow::Result;
use blstrs::{G1Projective as G1, G2Projective as G2, Scalar};
use ff::{Field, PrimeField};
use rayon::prelude::*;

use super::{
    Plan,
    derived_file::DerivedFile,
    reduction::Reduction,
    setup::{columns, lagrange_basis, powers},
};
use crate::{
    backend::Backend,
    r1cs::{Hints, Query, Side},
};

/// The secrets of a key from [`generate`](super::generate) that its derived key is computed from.
pub struct Trapdoor {
    pub(super) tau: Scalar,
    pub(super) over_delta: Scalar,
    /// The logarithm of each variable's point in L, or in the verifying key for a public input.
    pub(super) l: Vec<Scalar>,
}

impl Trapdoor {
    /// Writes to an empty file the bytes that [`Plan::derive`] would. `plan` must be of the key that
    /// was generated with this trapdoor. It holds five scalars for each element of the domain.
    pub fn write_derived(
        self,
        backend: &impl Backend,
        plan: &Plan,
        hints: Hints,
        mut out: &File,
    ) -> Result<()> {
        let Self { tau, over_delta, mut l } = self;
        let (matrices, n) = (&*plan.matrices, plan.matrices.domain());
        let reduction = Reduction::new(matrices, hints);
        DerivedFile::start(out, plan, &reduction.tables)?;
        let (size, last_power) = (Scalar::from(n as u64), tau.pow_vartime([n as u64 - 1]));
        let vanishing = last_power * tau - Scalar::ONE;
        let (k, y) = (vanishing * over_delta, lagrange_basis(n, tau, vanishing));

        let root = Scalar::ROOT_OF_UNITY.pow_vartime([1 << (Scalar::S - n.ilog2())]);
        let (mut h, nk) = (powers(-k * last_power, root, matrices.rows), size * k);
        (&mut h, &y).into_par_iter().for_each(|(h, y)| *h += nk * y);
        backend.write_multiples::<G1>(&h, &mut out)?;

        let scale = (size - Scalar::ONE) * size.square().invert().expect("the domain is not empty");
        let mut e = h;
        (&mut e, &y).into_par_iter().for_each(|(e, y)| *e = scale * *e - y.square() * over_delta);

        l[..matrices.inputs].fill(Scalar::ZERO);
        let add = |l: &mut Vec<Scalar>, sums: &[Scalar]| {
            (l, sums).into_par_iter().for_each(|(l, sum)| *l += sum);
        };
        for baseline in reduction.tables.baseline.iter().map(|baseline| &baseline.values) {
            for (side, other) in [(Side::A, Side::B), (Side::B, Side::A)] {
                let mut w = baseline.rows(&plan.shortened, side);
                let at_tau =
                    (&w, &y).into_par_iter().map(|(s, y)| s * y).sum::<Scalar>() * over_delta;
                (&mut w, &y, &e).into_par_iter().for_each(|(s, y, e)| *s = at_tau * y + *s * e);
                let sums = columns(&plan.shortened, other, &w);
                add(&mut l, &sums);
                if other == Side::B {
                    let terms = sums.par_iter().enumerate().map(|(at, sum)| baseline.get(at) * sum);
                    l[0] -= terms.sum::<Scalar>();
                }
            }
        }
        (&mut e, &y).into_par_iter().for_each(|(e, y)| *e = -(y * over_delta + *e));
        add(&mut l, &columns(matrices, Side::C, &e));
        drop(e);

        backend.write_multiples::<G1>(&reduction.of_logarithms(Some(Query::L), l), &mut out)?;
        let at_tau = |side: Side| columns(matrices, side, &y);
        backend.write_multiples::<G1>(
            &reduction.of_logarithms(Some(Query::A), at_tau(Side::A)),
            &mut out,
        )?;
        backend.write_multiples::<G2>(&reduction.of_logarithms(None, at_tau(Side::B)), &mut out)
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
        r1cs::{Matrices, record, reference::Mixer},
    };

    /// Squares a value this many times and publishes the result.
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

    fn both_ways_agree(matrices: Matrices, hints: impl Fn() -> Hints) {
        let cpu = Cpu::new(u64::MAX).unwrap();
        let [public, direct, derived] = [(); 3].map(|()| NamedTempFile::new().unwrap());
        let trapdoor = generate(&cpu, &matrices, rng(), &mut public.as_file()).unwrap();
        let plan = Plan::new(KeyFile::open(public.path()).unwrap(), matrices.into()).unwrap();
        trapdoor.write_derived(&cpu, &plan, hints(), direct.as_file()).unwrap();
        plan.derive(&cpu, hints(), (derived.as_file(), derived.path()), drop).unwrap();
        assert!(fs::read(direct).unwrap() == fs::read(derived).unwrap());
    }

    #[test]
    fn the_bytes_are_derives_with_a_baseline() {
        let circuit = Mixer { seed: 11, blocks: 3 };
        both_ways_agree(record(Mixer { blocks: 1, ..circuit }, 3).unwrap(), || circuit.hints());
    }

    #[test]
    fn the_bytes_are_derives_without_a_baseline() {
        // The rows fill the domain, or leave almost half of it as padding.
        for (squares, rows) in [(61, 64), (62, 65)] {
            let matrices = record(Squares(squares), 1).unwrap();
            assert_eq!(matrices.rows, rows);
            both_ways_agree(matrices, Hints::default);
        }
    }
}
