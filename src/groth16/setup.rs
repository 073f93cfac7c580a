//! Groth16's setup by one party. Whoever runs it could forge proofs, so its keys are for
//! development alone.

use std::{io::Write, mem};

use anyhow::{Result, ensure};
use blstrs::{G1Projective as G1, G2Projective as G2, Scalar};
use ff::{BatchInvert, Field, PrimeField};
use rand::RngCore;
use rayon::prelude::*;

use super::Trapdoor;
use crate::{
    backend::{Backend, Curve},
    r1cs::{Matrices, Side},
};

const STRETCH: usize = 1 << 14;

/// Writes a key in upstream's format. The trapdoor is drawn from `rng`, and is never stored.
///
/// With u, v and w a variable's columns of A, B and C as polynomials at tau, every point is the
/// generator times a scalar: H is tau^i Z(tau) / delta, A is u, B is v, and L is
/// (beta u + alpha v + w) / delta, with gamma in place of delta for a public input.
pub fn generate(
    backend: &impl Backend,
    matrices: &Matrices,
    mut rng: impl RngCore,
    out: &mut dyn Write,
) -> Result<Trapdoor> {
    let [alpha, beta, gamma, delta, tau] = [(); 5].map(|()| Scalar::random(&mut rng));
    let domain = matrices.domain();
    let vanishing = tau.pow_vartime([domain as u64]) - Scalar::ONE;
    ensure!(!(gamma * delta * vanishing).is_zero_vartime(), "the trapdoor is degenerate");
    let [over_gamma, over_delta] = [gamma, delta].map(|x| x.invert().expect("it is not zero"));

    let lagrange = lagrange_basis(domain, tau, vanishing);
    let [mut u, mut v, mut l] =
        [Side::A, Side::B, Side::C].map(|side| columns(matrices, side, &lagrange));
    drop(lagrange);
    (&mut l, &u, &v).into_par_iter().enumerate().for_each(|(variable, (w, u, v))| {
        *w = (beta * u + alpha * v + *w)
            * if variable < matrices.inputs { over_gamma } else { over_delta };
    });
    // A and B leave out their points at infinity.
    u.retain(|u| *u != Scalar::ZERO);
    v.retain(|v| *v != Scalar::ZERO);

    backend.write_multiples::<G1>(&[alpha, beta], out)?;
    backend.write_multiples::<G2>(&[beta, gamma], out)?;
    backend.write_multiples::<G1>(&[delta], out)?;
    backend.write_multiples::<G2>(&[delta], out)?;
    write_query::<G1>(backend, &l[..matrices.inputs], out)?;
    write_query::<G1>(backend, &powers(vanishing * over_delta, tau, domain - 1), out)?;
    write_query::<G1>(backend, &l[matrices.inputs..], out)?;
    write_query::<G1>(backend, &u, out)?;
    write_query::<G1>(backend, &v, out)?;
    write_query::<G2>(backend, &v, out)?;
    Ok(Trapdoor { tau, over_delta, l })
}

fn write_query<C: Curve>(
    backend: &impl Backend,
    scalars: &[Scalar],
    out: &mut dyn Write,
) -> Result<()> {
    out.write_all(&u32::try_from(scalars.len())?.to_be_bytes())?;
    backend.write_multiples::<C>(scalars, out)
}

/// `first * ratio^i` for i below `count`.
pub fn powers(first: Scalar, ratio: Scalar, count: usize) -> Vec<Scalar> {
    let mut powers = Vec::new();
    rayon::iter::repeat_n(Scalar::ZERO, count).collect_into_vec(&mut powers);
    powers.par_chunks_mut(STRETCH).enumerate().for_each(|(stretch, powers)| {
        let mut next = first * ratio.pow_vartime([(stretch * STRETCH) as u64]);
        for power in powers {
            *power = next;
            next *= ratio;
        }
    });
    powers
}

/// Row j's polynomial at tau: Z(tau) w^j / (n (tau - w^j)) = Z(tau) / (n (tau w^-j - 1)).
pub(super) fn lagrange_basis(n: usize, tau: Scalar, vanishing: Scalar) -> Vec<Scalar> {
    let step = Scalar::ROOT_OF_UNITY_INV.pow_vartime([1 << (Scalar::S - n.ilog2())]);
    let scale = Scalar::from(n as u64) * vanishing.invert().expect("tau is outside the domain");
    let mut basis = powers(scale * tau, step, n);
    basis.par_chunks_mut(STRETCH).for_each(|values| {
        values.iter_mut().for_each(|value| *value -= scale);
        values.batch_invert();
    });
    basis
}

/// A matrix's transpose times `weights`.
pub fn columns(matrices: &Matrices, side: Side, weights: &[Scalar]) -> Vec<Scalar> {
    let mut columns = Vec::new();
    rayon::iter::repeat_n(Scalar::ZERO, matrices.variables).collect_into_vec(&mut columns);
    // Each instance sums into its own variables in place, and into its ports on the side.
    let (mut rest, mut passed) = (&mut columns[..], 0);
    let mut tasks = Vec::new();
    for (template, instance) in matrices.instances() {
        let skipped = instance.first_variable as usize - passed;
        let own;
        (own, rest) = mem::take(&mut rest)[skipped..].split_at_mut(template.variables);
        passed += skipped + template.variables;
        tasks.push((template.side(side), instance, own));
    }
    let outside = tasks.into_par_iter().map(|(sparse, instance, own)| {
        let mut outside = rustc_hash::FxHashMap::<usize, Scalar>::default();
        for (row, weight) in
            weights[instance.first_row as usize..][..sparse.rows()].iter().enumerate()
        {
            for &term in sparse.row(row) {
                let sum = match term.own() {
                    Some(offset) => &mut own[offset],
                    None => outside.entry(matrices.variable(instance, term)).or_default(),
                };
                *sum += matrices.coefficients[term.coefficient as usize] * weight;
            }
        }
        outside
    });
    for (variable, sum) in outside.collect::<Vec<_>>().into_iter().flatten() {
        columns[variable] += sum;
    }
    columns
}
