//! Fits an MSM into the working memory that there is.

use super::{abi::ENTRY_BYTES, buckets, chains::Chaining};
use crate::backend::{Curve, MAX_BATCH, last_fitting};

pub const MAX_WINDOWS: u32 = 64;
pub const MAX_WIDTH: u32 = 22;
/// For the results, the sort's upper levels, and the rounding of every piece.
const SMALL_BUFFERS: usize = 2 << 20;

/// How an MSM spends its memory.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most digits that one pass sorts. Small MSMs take many windows in a pass, to fill the GPU.
    pub pass_digits: usize,
    /// The most digits that are cut from one reading of the scalars.
    pub group_digits: usize,
    /// The most buckets that a pass fills.
    pub buckets: usize,
    /// For additions in chains, or zero.
    pub scratch_bytes: usize,
}

impl Budget {
    /// Besides the digits, a pass has its sorted list, and in turn the sort's other list and the
    /// buckets. Chains add their scratch to the buckets.
    fn bytes<C: Curve>(self) -> usize {
        let Self { pass_digits: digits, group_digits, buckets, scratch_bytes } = self;
        let later = buckets::working_bytes::<C>(digits, buckets) + scratch_bytes;
        let (list, cursors) = (ENTRY_BYTES * digits, 4 * buckets.next_power_of_two());
        SMALL_BUFFERS + 4 * group_digits + list + cursors + later.max(list)
    }

    /// The fastest for `n` scalars in `free` bytes, if there is one.
    pub fn within<C: Curve>(n: usize, free: usize, chaining: Chaining) -> Option<Self> {
        let widest = n.max((MAX_WINDOWS as usize * n).min(1 << 25));
        let passes = std::iter::successors(Some(widest), |&d| (d > n).then(|| n.max(d / 2)));
        let choices =
            passes.flat_map(|digits| [(4, 6), (4, 3), (16, 3), (16, 1)].map(|rest| (digits, rest)));
        choices.into_iter().find_map(|(pass_digits, (digits_per_bucket, windows))| {
            let scratch = chaining.scratch_bytes(n, pass_digits);
            let least = Self {
                pass_digits,
                group_digits: pass_digits.max(windows * n),
                buckets: (pass_digits / digits_per_bucket)
                    .clamp(1 << MAX_BATCH, 1 << (MAX_WIDTH - 1)),
                scratch_bytes: *scratch.start(),
            };
            let spare = free.checked_sub(least.bytes::<C>())?;
            Some(Self { scratch_bytes: (scratch.start() + spare).min(*scratch.end()), ..least })
        })
    }

    /// The most scalars, of `n`, that one MSM takes in `free` bytes, if each needs `extra` besides.
    pub fn most<C: Curve>(n: usize, extra: usize, free: usize, chaining: Chaining) -> usize {
        last_fitting(0..=n, |n| {
            Self::within::<C>(n, free.saturating_sub(extra * n), chaining).is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use blstrs::{G1Projective, G2Projective};

    use super::*;
    use crate::backend::LEAST_SCRATCH_BYTES;

    #[test]
    fn a_chunk_fits_any_scratch_and_has_a_word_of_every_witness() {
        fn check<C: Curve>(free: usize, chaining: Chaining) {
            let most = Budget::most::<C>(1 << 27, 4, free, chaining);
            assert!(most >= 64 * MAX_BATCH);
            for n in [1, most / 3, most - 1, most] {
                assert!(
                    Budget::within::<C>(n, free - 4 * n, chaining).unwrap().bytes::<C>() <= free
                );
            }
        }
        for free in (0..12).map(|doublings| (LEAST_SCRATCH_BYTES as usize) << doublings) {
            for chaining in [Chaining::Never, Chaining::WhenLarge] {
                check::<G1Projective>(free, chaining);
                check::<G2Projective>(free, chaining);
            }
        }
    }
}
