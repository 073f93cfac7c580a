//! Poseidon, in the layout of neptune's legacy circuit.

use blstrs::Scalar;
use ff::Field;
use filecoin_hashers::{POSEIDON_CONSTANTS_2, POSEIDON_CONSTANTS_8, POSEIDON_CONSTANTS_11};
use neptune::{Arity, poseidon::PoseidonConstants};
use storage_proofs_update::constants::POSEIDON_CONSTANTS_GEN_RANDOMNESS;

use crate::r1cs::Assignment;

const MAX_WIDTH: usize = 12;

/// The hash of a tree's node or a column: 2, 8 or 11 elements.
pub fn hash(z: &mut Assignment, preimage: &[Scalar]) -> Scalar {
    match preimage.len() {
        2 => permute(z, preimage, &POSEIDON_CONSTANTS_2),
        8 => permute(z, preimage, &POSEIDON_CONSTANTS_8),
        11 => permute(z, preimage, &POSEIDON_CONSTANTS_11),
        other => unreachable!("no tree or column has arity {other}"),
    }
}

/// The hash that SnapDeals draws its randomness with.
pub fn draw(z: &mut Assignment, preimage: [Scalar; 2]) -> Scalar {
    permute(z, &preimage, &POSEIDON_CONSTANTS_GEN_RANDOMNESS)
}

/// Allocates x^2, x^4 and x^5 + key, for an x that is not a variable.
fn first_s_box(z: &mut Assignment, x: Scalar, key: Scalar) -> Scalar {
    let square = z.field(x.square());
    let fourth = z.field(square.square());
    z.field(fourth * x + key)
}

fn dot<'a>(state: &[Scalar], weights: impl Iterator<Item = &'a Scalar>) -> Scalar {
    let mut sum = Scalar::ZERO;
    state.iter().zip(weights).for_each(|(element, weight)| sum += &(element * weight));
    sum
}

fn mix(state: &mut [Scalar], matrix: &[Vec<Scalar>]) {
    let mut mixed = [Scalar::ZERO; MAX_WIDTH];
    for (column, out) in mixed[..state.len()].iter_mut().enumerate() {
        *out = dot(state, matrix.iter().map(|row| &row[column]));
    }
    state.copy_from_slice(&mixed[..state.len()]);
}

/// An S-box's input is allocated too, except in the first round, where it is a variable plus a key.
fn permute<A: Arity<Scalar>>(
    z: &mut Assignment,
    preimage: &[Scalar],
    constants: &PoseidonConstants<Scalar, A>,
) -> Scalar {
    // The last round has no keys.
    let mut keys = constants.compressed_round_constants.iter();
    let mut key = || keys.next().copied().unwrap_or(Scalar::ZERO);
    let mut state = [constants.domain_tag; MAX_WIDTH];
    let state = &mut state[..=preimage.len()];
    state[1..].copy_from_slice(preimage);

    state.iter_mut().for_each(|element| *element += key());
    state[0] = state[0].square().square() * state[0] + key();
    state[1..].iter_mut().for_each(|element| *element = first_s_box(z, *element, key()));

    for round in 1..constants.full_rounds {
        if round == constants.half_full_rounds {
            mix(state, &constants.pre_sparse_matrix);
            for sparse in &constants.sparse_matrixes {
                state[0] = z.s_box(state[0], key());
                let boxed = state[0];
                state[0] = dot(state, sparse.w_hat.iter());
                state[1..]
                    .iter_mut()
                    .zip(&sparse.v_rest)
                    .for_each(|(element, weight)| *element += &(boxed * weight));
            }
        } else {
            mix(state, &constants.mds_matrices.m);
        }
        state.iter_mut().for_each(|element| *element = z.s_box(*element, key()));
    }
    z.field(dot(state, constants.mds_matrices.m.iter().map(|row| &row[1])))
}
