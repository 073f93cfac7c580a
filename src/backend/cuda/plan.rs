//! Cuts an MSM's scalars into windows, and those into groups and passes.

use super::{
    abi::Windows,
    budget::{Budget, MAX_WIDTH, MAX_WINDOWS},
};

/// Scalars are halved by their sign to 254 bits, and signed digits need one more.
pub const SCALAR_BITS: u32 = 255;
/// Nothing hides the sort of the first of overlapped passes, so it has only about this many digits.
const FIRST_PASS_DIGITS: usize = 1 << 24;
/// How much larger each later one may be, while the one before it hides its sort. Four passes for a
/// PoRep's H in place of five save 2 of 274 ms on an H200, but an urgent job then waits longer for one. A twelfth
/// window costs 7 ms more.
const PASS_GROWTH: usize = 3;

/// The windows of each group, for `n` scalars in all of `sets` MSMs. Widths differ by at most one, so
/// no window is nearly empty.
pub fn plan(n: usize, sets: usize, budget: Budget) -> Vec<Windows> {
    // In multiplications. A folded bucket costs two additions of 14 and their traffic.
    let (point, bucket) = if budget.scratch_bytes > 0 { (7, 10) } else { (10, 48) };
    let cost = |windows: u32| {
        let (narrow, wider) = (SCALAR_BITS / windows, SCALAR_BITS % windows);
        point * n * windows as usize
            + bucket * sets * (((windows + wider) as usize) << (narrow - 1))
    };
    let fits = |windows: &u32| sets << (SCALAR_BITS.div_ceil(*windows) - 1) <= budget.buckets;
    let candidates = (SCALAR_BITS.div_ceil(MAX_WIDTH)..MAX_WINDOWS).filter(fits);
    let windows = candidates.min_by_key(|&windows| cost(windows)).unwrap_or(MAX_WINDOWS);

    let (narrow, wider) = (SCALAR_BITS / windows, SCALAR_BITS % windows);
    let (mut groups, mut first_bit) = (Vec::new(), 0);
    let mut pass_digits = budget.pass_digits;
    if budget.overlapped {
        pass_digits = pass_digits.min(FIRST_PASS_DIGITS.max(n));
    }
    for (width, mut left) in [(narrow, windows - wider), (narrow + 1, wider)] {
        while left > 0 {
            let per_pass = (pass_digits / n).min((budget.buckets / sets) >> (width - 1)) as u32;
            let passes =
                if budget.overlapped { 1 } else { (budget.group_digits / n) as u32 / per_pass };
            let count = left.min(passes * per_pass);
            pass_digits = budget.pass_digits.min(PASS_GROWTH * pass_digits);
            groups.push(Windows { first_bit, width, count, per_pass });
            first_bit += count * width;
            left -= count;
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use blstrs::G1Projective;

    use super::*;
    use crate::backend::{
        MAX_BATCH,
        cuda::{abi::SORT_TILE, chains::Chaining, sort::Sorter, tile_sort::MOST_SCALARS},
    };

    #[test]
    fn every_plan_covers_the_scalar_within_its_memory() {
        let sizes = (0..=28).flat_map(|log| [1 << log, (3 << log) / 2 + 1]);
        for (n, sets) in sizes.flat_map(|n| [(n, 1), (n, MAX_BATCH)]) {
            let (mut bit, free) = (0, (8 << 20) + if n % 2 == 0 { 80 * n } else { 4000 * n });
            let budget =
                Budget::within::<G1Projective>(n, free, (Sorter::Radix, Chaining::WhenLarge))
                    .unwrap();
            for windows in plan(n, sets, budget) {
                assert_eq!(windows.first_bit, bit);
                assert!(windows.count as usize * n <= budget.group_digits);
                assert!(windows.per_pass as usize * n <= budget.pass_digits);
                assert!(
                    (windows.per_pass as usize * sets) << (windows.width - 1) <= budget.buckets
                );
                assert!(!budget.overlapped || windows.count <= windows.per_pass);
                bit += windows.count * windows.width;
            }
            assert_eq!(bit, SCALAR_BITS);
        }
    }

    #[test]
    fn every_dense_plan_has_buckets_enough_for_the_tile_sort() {
        for free in (23..38).map(|log| 1 << log) {
            for approach in [Chaining::Never, Chaining::WhenLarge].map(|it| (Sorter::Tiles, it)) {
                let most = Budget::most::<G1Projective>(MOST_SCALARS, 0, free, approach);
                for n in (0..most.ilog2()).map(|halvings| most >> halvings) {
                    let budget = Budget::within::<G1Projective>(n, free, approach).unwrap();
                    let narrowest = plan(n, 1, budget)[0].width;
                    assert!(n <= SORT_TILE << (narrowest - 1), "{n} scalars in {free} bytes");
                }
            }
        }
    }
}
