// Adds a G1 pass's points in pairs, three rounds deep, so that an eighth are left for the buckets.
//
// An affine addition is 2 multiplications, a squaring and an inversion. A thread's additions of one
// round share their inversion, at 3 more multiplications each: 6 in all, against 10 in `Xyzz`. The
// operands pass through memory twice, about 570 bytes an addition, so this pays only with HBM.
#pragma once

#include "curve.cuh"
#include "sort.cuh"

constexpr u32 PAIR_THREADS = 128;

// A thread's own list of elements, interleaved with its block's so that accesses coalesce.
struct Scratch {
    uint4* words;

    DEVICE Fp get(u32 i) const {
        const uint4* const at = words + 3 * i * PAIR_THREADS;
        Fp x;
        UNROLL for (int j = 0; j < 3; j++) x.set_plane(j, at[j * PAIR_THREADS]);
        return x;
    }

    DEVICE void set(u32 i, const Fp& x) const {
        uint4* const at = words + 3 * i * PAIR_THREADS;
        UNROLL for (int j = 0; j < 3; j++) at[j * PAIR_THREADS] = x.plane(j);
    }
};

struct alignas(16) PairOfEntries {
    Entry first, second;
};

struct Pair {
    Affine<Fp> a, b;

    // Whether the sum needs a slope, whose run this then gives. If not, the sum is left in `a`.
    DEVICE bool needs_slope(Fp& run) {
        if (b.is_infinity()) return false;
        run = b.x - a.x;
        if (run.limb[0] != 0 && a.y.limb[0] != 0) return true;
        if (a.is_infinity() || (run.is_zero() && !(a.y == b.y))) {
            a = a.is_infinity() ? b : Affine<Fp>{};
            return false;
        }
        if (run.is_zero()) {
            // The tangent is the chord whose rise, b.y - a.y, is 3 x^2.
            const Fp x2 = square(a.x);
            run = a.y + a.y;
            b.y = a.y + x2 + x2 + x2;
        }
        return true;
    }
};

struct Pairs {
    const Entry* entries;  // in groups of GROUP from one bucket, padded with NONE
    const u32* entry_count;
    const Affine<Fp>* points;
    // For each group: its sum, and an entry for that.
    Affine<Fp>* sums;
    Entry* sum_entries;
    u32* sum_count;
    uint4* scratch;  // 10 elements for each of a thread's `most_groups`
    u32 most_groups;

    // A thread has every PAIR_THREADS-th group from `first_group` on, and numbers their pairs in
    // order.
    DEVICE PairOfEntries entries_of(u32 first_group, u32 pair) const {
        constexpr u32 PAIRS = GROUP / 2;
        const auto* all = reinterpret_cast<const PairOfEntries*>(entries);
        return all[(first_group + pair / PAIRS * PAIR_THREADS) * PAIRS + pair % PAIRS];
    }

    // Padding reads point 0, so that no branch stands between a pair's loads.
    DEVICE const Affine<Fp>& read(const Entry& entry) const {
        return points[entry.point == NONE ? 0 : entry.point & ~NEGATE];
    }

    static DEVICE void apply(const Entry& entry, Affine<Fp>& point) {
        if (entry.point == NONE) point = {};
        else if (entry.point & NEGATE) point.y = -point.y;
    }

    // Round 0 reads the key's points. Every round leaves its sums at the start of `own`.
    DEVICE void add_groups(u32 first_group, u32 groups, const Scratch& own) const {
        ROLLED for (u32 round = 0, pairs = groups * GROUP / 2; pairs >= groups;
                    round++, pairs /= 2) {
            const auto load = [&](u32 i) -> Pair {
                if (round > 0)
                    return {{own.get(4 * i), own.get(4 * i + 1)},
                            {own.get(4 * i + 2), own.get(4 * i + 3)}};
                const PairOfEntries two = entries_of(first_group, i);
                Pair pair = {read(two.first), read(two.second)};
                apply(two.first, pair.a);
                apply(two.second, pair.b);
                return pair;
            };
            // Where the product of the later pairs' runs waits: in round 0, where the sum will go.
            const auto later = [&](u32 i) { return round == 0 ? 2 * i : GROUP * groups + i; };

            Fp product = Fp::one();
            ROLLED for (u32 i = pairs; i-- > 0;) {
                // Only the xs are read, unless they leave a doubt: infinity's is zero.
                Fp a, b;
                bool sloped = true;
                if (round > 0) {
                    a = own.get(4 * i);
                    b = own.get(4 * i + 2);
                } else {
                    const PairOfEntries two = entries_of(first_group, i);
                    a = read(two.first).x;
                    b = read(two.second).x;
                    sloped = two.second.point != NONE;
                }
                Fp run = b - a;
                if (sloped && (a.limb[0] == 0 || b.limb[0] == 0 || run.limb[0] == 0))
                    sloped = load(i).needs_slope(run);
                own.set(later(i), product);
                if (sloped) product = product.loose_product(run);
            }

            Fp over_runs = inverse(product.reduced());
            ROLLED for (u32 i = 0; i < pairs; i++) {
                const Fp later_runs = own.get(later(i));
                Pair pair = load(i);
                auto& [a, b] = pair;
                if (Fp run; pair.needs_slope(run)) {
                    const Fp rise = b.y - a.y, over_run = over_runs.loose_product(later_runs);
                    over_runs = over_runs.loose_product(run);
                    const Fp slope = rise.loose_product(over_run), x = slope.squared() - a.x - b.x;
                    a = {x, slope.loose_product(a.x - x).reduced() - a.y};
                }
                if (pairs > groups) {
                    own.set(2 * i, a.x);
                    own.set(2 * i + 1, a.y);
                } else {
                    const u32 group = first_group + i * PAIR_THREADS;
                    sums[group] = a;
                    sum_entries[group] = {group, entries[group * GROUP].bucket};
                }
            }
        }
    }
};

// The grid is one wave. Its blocks take equal shares, in as few turns as their scratch allows.
KERNEL(PAIR_THREADS, 3) add_pairs(Pairs pairs) {
    const u32 total = *pairs.entry_count / GROUP;
    if (thread_index() == 0) *pairs.sum_count = total;
    const auto shared_among = [](u32 count, u32 parts) { return (count + parts - 1) / parts; };
    const u32 each = shared_among(total, gridDim.x * PAIR_THREADS);
    const u32 turns = shared_among(each, pairs.most_groups);
    const Scratch own = {pairs.scratch + u64(blockIdx.x) * pairs.most_groups * 30 * PAIR_THREADS +
                         threadIdx.x};
    for (u32 turn = 0; turn < turns; turn++) {
        const u32 from = turn * each / turns, to = (turn + 1) * each / turns;
        const u32 first = (blockIdx.x * each + from) * PAIR_THREADS + threadIdx.x;
        if (first >= total) return;
        pairs.add_groups(first, min(to - from, shared_among(total - first, PAIR_THREADS)), own);
    }
}
