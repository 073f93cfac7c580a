// Adds each group of a bucket's points in pairs, three rounds deep, which leaves one for the
// bucket.
//
// An affine addition is 2 multiplications, a squaring and an inversion. A thread's additions of one
// round share their inversion, at 3 more multiplications each: 6 in all, against 10 in `Xyzz`. The
// operands pass through memory twice, about 570 bytes an addition in G1, so this pays only with
// HBM.
//
// On Hopper these do not make it faster:
// - Copying operands ahead with `cp.async` gains 4% in G1 and loses 7% in G2, for twice the code.
// - Products as calls or loops lose 2-8%: their register moves take the multiplier's slots.
// - Prefetching into L2 loses 30%, and four blocks a multiprocessor change nothing.
// - FP64 beside 32-bit multiply-adds on 39-bit limbs, or Montgomery reduction on the tensor cores,
//   reach 33-34 G products a second in a short loop, but gain nothing in a whole addition.
#pragma once

#include "curve.cuh"
#include "sort.cuh"

// A thread's own list of elements, interleaved with its block's so that accesses coalesce.
template <class F>
struct Scratch {
    Planes<F, POINT_THREADS>* rows;

    DEVICE F get(u32 i) const { return rows[i].get(threadIdx.x); }
    DEVICE void set(u32 i, const F& x) const { rows[i].set(threadIdx.x, x); }
};

struct alignas(16) PairOfEntries {
    Entry first, second;
};

template <class F>
struct Pair {
    Affine<F> a, b;

    // Whether the sum needs a slope, whose run this then gives. If not, the sum is left in `a`.
    DEVICE bool needs_slope(F& run) {
        run = b.x - a.x;
        if (!run.may_be_zero() && !a.y.may_be_zero() && !b.y.may_be_zero()) return true;
        if (b.is_infinity()) return false;
        if (a.is_infinity() || (run.is_zero() && !(a.y == b.y))) {
            a = a.is_infinity() ? b : Affine<F>{};
            return false;
        }
        if (run.is_zero()) {
            // The tangent is the chord whose rise, b.y - a.y, is 3 x^2.
            const F x2 = square(a.x);
            run = a.y + a.y;
            b.y = a.y + x2 + x2 + x2;
        }
        return true;
    }
};

template <class F>
struct Pairs {
    static constexpr u32 WORKERS = POINT_THREADS / F::LANES;  // in a block

    const Entry* entries;  // in groups of GROUP from one bucket
    const u32* entry_count;
    const Stored<Affine<F>>* points;
    Stored<Affine<F>>* sums;  // one for each group
    u32* claimed;             // groups, from zero
    Planes<F, POINT_THREADS>* scratch;
    u32 scratch_rows;  // for each block

    // A thread has every WORKERS-th group from `first_group` on, and numbers their pairs in
    // order.
    DEVICE PairOfEntries entries_of(u32 first_group, u32 pair) const {
        constexpr u32 PAIRS = GROUP / 2;
        const auto* all = reinterpret_cast<const PairOfEntries*>(entries);
        return all[(first_group + pair / PAIRS * WORKERS) * PAIRS + pair % PAIRS];
    }

    DEVICE const Stored<Affine<F>>& read(const Entry& entry) const {
        return points[entry.point & ~NEGATE];
    }

    // Round 0 reads the key's points. Every round leaves its sums at the start of `own`.
    DEVICE void add_groups(u32 first_group, u32 groups, const Scratch<F>& own) const {
        ROLLED for (u32 round = 0, pairs = groups * GROUP / 2; pairs >= groups;
                    round++, pairs /= 2) {
            const auto load = [&](u32 i) -> Pair<F> {
                if (round > 0)
                    return {{own.get(4 * i), own.get(4 * i + 1)},
                            {own.get(4 * i + 2), own.get(4 * i + 3)}};
                const PairOfEntries two = entries_of(first_group, i);
                Pair<F> pair = {read(two.first).get(), read(two.second).get()};
                if (two.first.point & NEGATE) pair.a.y = -pair.a.y;
                if (two.second.point & NEGATE) pair.b.y = -pair.b.y;
                return pair;
            };
            // Where the product of the later pairs' runs waits: in round 0, where the sum will go.
            const auto later = [&](u32 i) { return round == 0 ? 2 * i : GROUP * groups + i; };

            F product = F::one();
            ROLLED for (u32 i = pairs; i-- > 0;) {
                // Only the xs are read, unless they leave a doubt: infinity's is zero.
                F a, b;
                if (round > 0) {
                    a = own.get(4 * i);
                    b = own.get(4 * i + 2);
                } else {
                    const PairOfEntries two = entries_of(first_group, i);
                    a = read(two.first).coordinate(0);
                    b = read(two.second).coordinate(0);
                }
                F run = b - a;
                const bool doubt = a.may_be_zero() || b.may_be_zero() || run.may_be_zero();
                const bool sloped = !doubt || load(i).needs_slope(run);
                own.set(later(i), product);
                if (sloped) product = product.loose_product(run);
            }

            F over_runs = inverse(product.reduced());
            ROLLED for (u32 i = 0; i < pairs; i++) {
                const F later_runs = own.get(later(i));
                Pair<F> pair = load(i);
                auto& [a, b] = pair;
                if (F run; pair.needs_slope(run)) {
                    const F rise = b.y - a.y, over_run = over_runs.loose_product(later_runs);
                    over_runs = over_runs.loose_product(run);
                    const F slope = rise.loose_product(over_run), x = slope.squared() - a.x - b.x;
                    a = {x, slope.loose_product(a.x - x).reduced() - a.y};
                }
                if (pairs > groups) {
                    own.set(2 * i, a.x);
                    own.set(2 * i + 1, a.y);
                } else {
                    sums[first_group + i * WORKERS].set(a);
                }
            }
        }
    }

    // The grid is one wave. Its blocks run at different speeds, so they claim fewer and fewer
    // groups, and end together. A group needs a row of scratch for each coordinate of its first
    // sums, and for each pair of those.
    DEVICE void add_all() const {
        constexpr u32 FEW = 12;  // groups for a thread: fewer would not repay their inversions
        __shared__ u32 first, groups;
        const u32 total = *entry_count / GROUP, workers = gridDim.x * WORKERS;
        const u32 most = scratch_rows / (GROUP + GROUP / 4), share = shared_among(total, workers);
        const auto left_after = [&](u32 taken) { return total - min(total, taken); };
        for (;;) {
            if (threadIdx.x == 0) {
                const u32 guided = left_after(atomicAdd(claimed, 0)) / (workers + workers / 2);
                const u32 wanted = min(most, share <= 2 * FEW ? share : max(FEW, guided));
                first = atomicAdd(claimed, wanted * WORKERS);
                groups = min(wanted, shared_among(left_after(first), WORKERS));
            }
            __syncthreads();
            if (groups == 0) return;
            const u32 own_first = first + threadIdx.x / F::LANES;
            const u32 own = min(groups, shared_among(left_after(own_first), WORKERS));
            if (own > 0) add_groups(own_first, own, {scratch + blockIdx.x * scratch_rows});
            __syncthreads();
        }
    }
};

KERNEL(POINT_THREADS, POINT_BLOCKS) add_pairs_g1(Pairs<Fp> pairs) { pairs.add_all(); }
KERNEL(POINT_THREADS, POINT_BLOCKS) add_pairs_g2(Pairs<Fp2> pairs) { pairs.add_all(); }
