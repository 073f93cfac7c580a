//! The NTT, depth first, so that each subtree works inside a cache.

use blstrs::Scalar;
use rayon::prelude::*;

use crate::backend::twiddles::Twiddles;

/// Below this many elements, a subtree stays on one thread.
const SERIAL: usize = 1 << 12;

/// Descends from `node` of the twiddle tree or, if `INVERSE`, climbs to it.
pub fn transform<const INVERSE: bool>(values: &mut [Scalar], node: usize, twiddles: &Twiddles) {
    let (low, high) = values.split_at_mut(values.len() / 2);
    if low.is_empty() {
        return;
    }
    let twiddle = twiddles.get(node);
    let butterfly = |(u, v): (&mut Scalar, &mut Scalar)| {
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
    let level = |low: &mut [Scalar], high: &mut [Scalar]| match low.len() < SERIAL {
        true => low.iter_mut().zip(high).for_each(butterfly),
        false => low.par_iter_mut().zip(high).with_min_len(SERIAL).for_each(butterfly),
    };

    if !INVERSE {
        level(low, high);
    }
    if low.len() >= SERIAL {
        rayon::join(
            || transform::<INVERSE>(low, 2 * node, twiddles),
            || transform::<INVERSE>(high, 2 * node + 1, twiddles),
        );
    } else if low.len() > 1 {
        transform::<INVERSE>(low, 2 * node, twiddles);
        transform::<INVERSE>(high, 2 * node + 1, twiddles);
    }
    if INVERSE {
        level(low, high);
    }
}
