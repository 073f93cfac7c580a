//! Fits an MSM into the working memory that there is.

use super::{
    buckets,
    chains::{self, Chaining},
    sort::{ListSize, Sorter},
};
use crate::backend::{Curve, MAX_BATCH, last_fitting};

pub const MAX_WINDOWS: u32 = 64;
pub const MAX_WIDTH: u32 = 24;
/// Every budget has a bucket for each pattern of this many witnesses' bits.
const LEAST_PATTERN_BITS: u32 = 11;
/// For the results, and the rounding of every piece.
const SMALL_BUFFERS: usize = 2 << 20;

/// The digits of a window over a full-size domain, and the most buckets that repay their folding there.
const WINDOW_DIGITS: usize = 1 << 27;
const WINDOW_BUCKETS: usize = 1 << 21;
/// Chains make buckets cheap, and a sort of three levels tells this many apart.
const CHAINED_BUCKETS: usize = 1 << 24;
/// The most of such windows in a pass. It has fewer chains and inversions than they would have
/// apart, and takes about 0.1 s in G1, which is as long as an urgent job should wait for it.
const MOST_PASS_WINDOWS: usize = 3;

/// How an MSM sorts its digits, and adds its points.
pub type Approach = (Sorter, Chaining);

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
    /// Whether each pass is sorted while the one before it is added. A group is then one pass.
    pub overlapped: bool,
    pub sorter: Sorter,
}

impl Budget {
    /// Besides the digits, a pass has its sorted list, and in turn the sort's spare list and the
    /// buckets. Overlapped passes have all of it at once, and the next one's list too.
    fn bytes<C: Curve>(self) -> usize {
        let Self { pass_digits: digits, group_digits, buckets, scratch_bytes, overlapped, sorter } =
            self;
        let adding = match scratch_bytes {
            0 => buckets::working_bytes::<C>(digits, buckets),
            _ => chains::working_bytes::<C>(digits, buckets) + scratch_bytes,
        };
        let list = ListSize::sorted(digits, buckets).bytes();
        let spare = sorter.spare(digits, buckets).bytes();
        let rest = if overlapped { adding + list + spare } else { adding.max(spare) };
        SMALL_BUFFERS + sorter.cut(group_digits).bytes() + list + rest
    }

    /// The fastest for `n` scalars in `free` bytes, if there is one.
    pub fn within<C: Curve>(n: usize, free: usize, (sorter, chaining): Approach) -> Option<Self> {
        let halves = |most: usize| {
            std::iter::successors(Some(n.max(most)), move |&d| (d > n).then(|| n.max(d / 2)))
        };
        let least = |pass_digits: usize, group_digits: usize, buckets: usize, overlapped: bool| {
            let windows = pass_digits.div_ceil(WINDOW_DIGITS).clamp(1, MOST_PASS_WINDOWS);
            let scratch_bytes = *chaining.scratch_bytes(n, pass_digits).start();
            let chained = CHAINED_BUCKETS >> u32::from(windows < MOST_PASS_WINDOWS);
            let most = (scratch_bytes > 0).then_some(chained).into_iter();
            most.chain([windows * WINDOW_BUCKETS]).map(move |most| {
                let buckets = buckets.clamp(1 << LEAST_PATTERN_BITS, most);
                Self { pass_digits, group_digits, buckets, scratch_bytes, overlapped, sorter }
            })
        };
        // An addition in G2 takes four times as long.
        let longest = MOST_PASS_WINDOWS * WINDOW_DIGITS / C::LANES.pow(2);
        let overlapped = (1..=(longest / n.max(1)).clamp(1, MAX_WINDOWS as usize / 4)).rev();
        let overlapped =
            overlapped.flat_map(|windows| least(windows * n, windows * n, windows * n / 4, true));
        let in_turn = halves((MAX_WINDOWS as usize * n).min(1 << 25)).flat_map(|digits| {
            [(4, 6), (4, 3), (16, 3), (16, 1)].into_iter().flat_map(
                move |(digits_per_bucket, windows)| {
                    least(digits, digits.max(windows * n), digits / digits_per_bucket, false)
                },
            )
        });
        // Only chains leave room on a multiprocessor for a sort.
        let overlapped = overlapped.filter(|budget| budget.scratch_bytes > 0);
        overlapped.chain(in_turn).find_map(|least| {
            let spare = free.checked_sub(least.bytes::<C>())?;
            let most = *chaining.scratch_bytes(n, least.pass_digits).end();
            Some(Self { scratch_bytes: (least.scratch_bytes + spare).min(most), ..least })
        })
    }

    /// How many witnesses' bits one pass has the buckets for. Chains hand all of such a pass's buckets on
    /// to a shorter pass, which has room for a quarter of the budget's at these sizes.
    pub fn pattern_bits(self) -> usize {
        ((self.buckets / 4).ilog2().max(LEAST_PATTERN_BITS) as usize).min(MAX_BATCH)
    }

    /// The most scalars, of `n`, that one MSM takes in `free` bytes, if each needs `extra` besides.
    pub fn most<C: Curve>(n: usize, extra: usize, free: usize, approach: Approach) -> usize {
        last_fitting(0..=n, |n| {
            Self::within::<C>(n, free.saturating_sub(extra * n), approach).is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use blstrs::{G1Projective, G2Projective};

    use super::{super::duplicates::sum_bytes, *};
    use crate::backend::LEAST_SCRATCH_BYTES;

    #[test]
    fn a_chunk_fits_any_scratch_and_has_a_word_of_every_witness() {
        fn check<C: Curve>(free: usize, approach: Approach) {
            let extra = 4 + sum_bytes::<C>();
            let most = Budget::most::<C>(1 << 27, extra, free, approach);
            assert!(most >= 64 * MAX_BATCH);
            for n in [1, most / 3, most - 1, most] {
                assert!(
                    Budget::within::<C>(n, free - extra * n, approach).unwrap().bytes::<C>()
                        <= free
                );
            }
        }
        for free in (0..12).map(|doublings| (LEAST_SCRATCH_BYTES as usize) << doublings) {
            for chaining in [Chaining::Never, Chaining::WhenLarge] {
                for sorter in [Sorter::Radix, Sorter::Tiles] {
                    check::<G1Projective>(free, (sorter, chaining));
                    check::<G2Projective>(free, (sorter, chaining));
                }
            }
        }
    }
}
