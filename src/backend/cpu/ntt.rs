//! The NTT, depth first, so that each subtree works inside a cache.

use std::ops::{AddAssign, MulAssign, Sub};

use blstrs::{G1Projective, Scalar};
use rayon::prelude::*;

use crate::backend::{Part, Root, twiddles::Twiddles};

/// A scalar or a point.
pub trait Element:
    Copy
    + Send
    + Sync
    + Sub<Output = Self>
    + for<'a> AddAssign<&'a Self>
    + for<'a> MulAssign<&'a Scalar>
{
    /// Below this many elements, a subtree stays on one thread.
    const SERIAL: usize;
}

impl Element for Scalar {
    const SERIAL: usize = 1 << 12;
}

impl Element for G1Projective {
    const SERIAL: usize = 4;
}

/// Descends from `node` of the twiddle tree or, if `INVERSE`, climbs to it.
pub fn transform<const INVERSE: bool, T: Element>(
    values: &mut [T],
    node: usize,
    twiddles: &Twiddles,
) {
    let (low, high) = values.split_at_mut(values.len() / 2);
    if low.is_empty() {
        return;
    }
    let twiddle = twiddles.get(node);
    let butterfly = |(u, v): (&mut T, &mut T)| {
        if !INVERSE {
            *v *= &twiddle;
        }
        let first = *u;
        *u += &*v;
        *v = first - *v;
        if INVERSE {
            *v *= &twiddle;
        }
    };
    let level = |low: &mut [T], high: &mut [T]| match low.len() < T::SERIAL {
        true => low.iter_mut().zip(high).for_each(butterfly),
        false => low.par_iter_mut().zip(high).with_min_len(T::SERIAL).for_each(butterfly),
    };

    if !INVERSE {
        level(low, high);
    }
    if low.len() >= T::SERIAL {
        rayon::join(
            || transform::<INVERSE, T>(low, 2 * node, twiddles),
            || transform::<INVERSE, T>(high, 2 * node + 1, twiddles),
        );
    } else if low.len() > 1 {
        transform::<INVERSE, T>(low, 2 * node, twiddles);
        transform::<INVERSE, T>(high, 2 * node + 1, twiddles);
    }
    if INVERSE {
        level(low, high);
    }
}

fn reversed(index: usize, n: usize) -> usize {
    index.reverse_bits() >> (usize::BITS - n.ilog2())
}

pub fn bit_reversed<T: Element>(values: &[T]) -> Vec<T> {
    (0..values.len()).into_par_iter().map(|i| values[reversed(i, values.len())]).collect()
}

pub fn bit_reverse(values: &mut [Scalar]) {
    for index in 0..values.len() {
        values.swap(index, index.max(reversed(index, values.len())));
    }
}

/// As [`LaneBackend::slopes`](crate::backend::LaneBackend::slopes).
pub fn slopes(values: &mut [Scalar], part: Part) {
    let (first, n) = (part.index * values.len(), part.of * values.len());
    // Read as coefficients, the values transform to n times the coefficients of f(1 / X).
    transform::<false, _>(values, part.index, Twiddles::of(Root::Forward));
    values.par_iter_mut().enumerate().for_each(|(place, coefficient)| {
        *coefficient *= Scalar::from(((n - reversed(first + place, n)) % n) as u64);
    });
    transform::<true, _>(values, part.index, Twiddles::of(Root::Inverse));
}
