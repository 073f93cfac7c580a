//! The prover. Its two steps are independent, so they may run in any order and on different GPUs.

use anyhow::{Result, ensure};
use bellperson::groth16::Proof;
use blstrs::{Bls12, G1Projective, G2Projective, Scalar};
use ff::Field;
use rand::{CryptoRng, RngCore};
use serde::{Deserialize, Serialize};

use super::{Key, LaneInput, Lap, Stage, Sums, lane::Running, lean::Lean};
use crate::{
    backend::{Backend, Order, Transform},
    r1cs::Witness,
};

/// The points of the verifying key that a proof is built on.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub struct Header {
    pub(super) alpha: G1Projective,
    pub(super) beta: G2Projective,
    pub(super) delta: G2Projective,
}

/// What makes a proof reveal nothing of its witness. `scale` is not zero.
#[derive(Clone, Copy)]
pub struct Blinding {
    pub(super) scale: Scalar,
    pub(super) shift: Scalar,
}

impl Blinding {
    pub fn random(mut rng: impl RngCore + CryptoRng) -> Self {
        loop {
            let (scale, shift) = (Scalar::random(&mut rng), Scalar::random(&mut rng));
            if !scale.is_zero_vartime() {
                return Self { scale, shift };
            }
        }
    }
}

impl<B: Backend> Key<B> {
    fn check(&self, task: &LaneInput) -> Result<()> {
        let fits = task.own.iter().all(|(_, Witness { shape, .. })| {
            shape.variables == self.variables
                && self.wide_variables.is_none_or(|wide| wide == shape.wide)
        });
        ensure!(fits, "a witness does not fit its circuit");
        Ok(())
    }

    /// The queries A, B and L times each witness of a batch.
    pub fn sums(&self, task: &LaneInput) -> Result<(Vec<Sums>, Vec<Lap>)> {
        self.check(task)?;
        match &self.side {
            Some(side) => side.sums(&self.queries, &self.main, task),
            // The sums need the slots that hold the last pieces of H.
            None => self.queries.sums(&self.main, task, || self.h.forget()),
        }
    }

    /// The part of C that is not linear in the witness. How C is split between this and the sums
    /// depends on whether the key is derived, so a proof takes both from one kind of key.
    pub fn quotient(&self, task: &LaneInput) -> Result<(G1Projective, Vec<Lap>)> {
        self.check(task)?;
        let over_n = Scalar::from(self.domain as u64).invert().expect("the domain is not empty");
        self.main.run(task, |Running { watch, turn, whole }| {
            let (witness, whole) = (&task.own[0].1, whole.map(|whole| whole[0]));
            // `derive.rs` explains the scalars of a derived key.
            let narrow =
                |z: &B::Witness| self.main.backend.narrow_product_slopes(&self.matrices, z);
            let (scalars, scale) = match (self.layout.parts, whole) {
                (_, Some(z)) if let Some(slopes) = narrow(z)? => {
                    watch.time(Stage::Ntt, |_| Ok((slopes, over_n.cube())))?
                }
                (None, Some(z)) => {
                    let shift = self.shift.as_ref();
                    let order = if self.is_derived { Order::Natural } else { Order::BitReversed };
                    let evaluate = |backend: &B| backend.evaluate(&self.matrices, z, order, shift);
                    let [a, b] = watch.time(Stage::Evaluate, evaluate)?;
                    watch.time(Stage::Ntt, |backend| {
                        Ok(match self.is_derived {
                            false => (Self::coefficients(backend, [a, b], over_n)?, Scalar::ONE),
                            true => (backend.product_slopes(a, b)?, over_n.cube()),
                        })
                    })?
                }
                (parts, whole) => {
                    let lean = Lean { key: self, parts: parts.unwrap_or(1), witness, whole };
                    let scalars = watch.time(Stage::Ntt, |_| match self.is_derived {
                        false => lean.coefficients(),
                        true => lean.product_slopes(),
                    })?;
                    (scalars, over_n.cube())
                }
            };
            Ok(watch.time(Stage::Msm('H'), |backend| self.h.msm(backend, turn, &scalars))? * scale)
        })
    }

    /// The coefficients of h = (a b - c) / (X^n - 1).
    ///
    /// Write a b = low + X^n h, with both of degree below n. On the domain X^n = 1, so c = low + h,
    /// and c's values there are the products of a's and b's: the matrix C is never read. On the
    /// coset X^n = -1, so the products interpolate to t = low - h. Then h = (c - t) / 2, for six
    /// NTTs. Each inverse NTT leaves a factor of n, which the last step takes out.
    fn coefficients(
        backend: &B,
        [mut a, mut b]: [B::Vector; 2],
        over_n: Scalar,
    ) -> Result<B::Vector> {
        let mut c = backend.product(&a, &b)?;
        backend.ntt(&mut c, Transform::FromDomain)?;
        for factor in [&mut a, &mut b] {
            backend.ntt(factor, Transform::FromDomain)?;
            backend.ntt(factor, Transform::ToCoset)?;
        }
        let mut t = backend.product_in_place(a, b)?;
        backend.ntt(&mut t, Transform::FromCoset)?;
        let over_2n = over_n * <Scalar as ff::PrimeField>::TWO_INV;
        backend.combine((t, -over_2n * over_n.square()), (c, over_2n))
    }
}

impl Header {
    /// The proof for r = s = 0, re-randomised.
    ///
    /// A verifier checks e(A, B) = e(C, delta) * (public terms), which still holds for
    /// (A / scale, scale (B + shift delta), C + shift A). For uniform `scale` and `shift`, the new A
    /// and B are uniform and independent and they fix C, exactly as with uniform r and s. Unlike r,
    /// this needs no sum over B in G1. With `scale` one it is the proof for r = 0 and s = `shift`.
    pub fn assemble(
        &self,
        sums: &Sums,
        quotient: G1Projective,
        blinding: Blinding,
    ) -> Proof<Bls12> {
        let Blinding { scale, shift } = blinding;
        let a = self.alpha + sums.a;
        Proof {
            a: (a * scale.invert().expect("the scale is not zero")).into(),
            b: ((self.beta + sums.b + self.delta * shift) * scale).into(),
            c: (sums.l + quotient + a * shift).into(),
        }
    }
}
