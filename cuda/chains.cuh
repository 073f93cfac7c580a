// Adds sorted entries into buckets in affine form.
//
// An affine addition is 2 multiplications, a squaring and an inversion. Additions that do not
// depend on each other can share their inversion, at 3 more multiplications each. So the entries
// are cut into equal chains, and a thread takes many of them. In each sweep over its chains, it
// ends one addition of each and begins the next. The six products come in three pairs with a common
// factor, which makes them 1,440 wide multiply-adds, against 2,412 in `Xyzz`. But an addition moves
// about 500 bytes in G1, so this pays only with HBM.
//
// A chain writes each bucket that starts inside it. What it adds before the first of those is its
// carry, and the carries are a shorter list of entries for `accumulate`.
//
// On an H100, a wide multiply-add takes about four cycles and any other instruction one, and they
// do not overlap. So neither Karatsuba's method nor FP64 saves time.
#pragma once

#include "buckets.cuh"
#include "copy.cuh"
#include "factor.cuh"
#include "warp_inverse.cuh"

// How many blocks a multiprocessor runs at once. With three, registers spill, which costs a
// quarter.
constexpr u32 CHAIN_BLOCKS = 2;

// An addition of a and b that waits for the inverse of its run.
template <class F>
struct Addition {
    Affine<F> a;
    F b_x, rise;

    // With a slope of zero, it gives `sum`.
    static DEVICE Addition giving(const Affine<F>& sum) {
        return {{F::zero(), -sum.y}, -sum.x, F::zero()};
    }

    // Of any two points.
    static DEVICE Addition of(const Affine<F>& a, const Affine<F>& b) {
        Addition addition = {a, b.x, b.y - a.y};
        if (a.y.may_be_zero() || b.y.may_be_zero() || a.x.may_equal(b.x)) {
            if (a.is_infinity()) return giving(b);
            if (b.is_infinity()) return giving(a);
            if (a.x == b.x) {
                if (!addition.rise.is_zero()) return giving({});
                const F x2 = square(a.x);
                addition.rise = x2 + x2 + x2;
            }
        }
        return addition;
    }

    // Never zero. A tangent's is 2 y.
    DEVICE F run() const {
        F run = b_x - a.x;
        if (run.may_be_zero() && run.is_zero()) {
            run = F::select(a.is_infinity(), F::one(), a.y + a.y);
        }
        return run;
    }

    DEVICE Affine<F> sum(const F& loose_slope) const {
        const Factor<F> slope(loose_slope);
        const F x = slope.loose_square().less(a.x).less(b_x).folded();
        return {x, slope.loose_product(a.x - x).less(a.y).folded()};
    }
};

// An addition for each thread of a block. Its rise is multiplied by the runs that the thread met
// before it, so the inverse of those and its own run turns that into the slope.
template <class F>
struct Waiting {
    using Row = Planes<F, POINT_THREADS>;
    Row a_x, a_y, b_x, rise;

    DEVICE Addition<F> get() const {
        const u32 t = threadIdx.x;
        return {{a_x.get(t), a_y.get(t)}, b_x.get(t), rise.get(t)};
    }

    DEVICE void fetch(const Waiting& from) {
        UNROLL for (u32 plane = 0; plane < 4 * Row::COUNT; plane++) {
            const u32 i = plane * POINT_THREADS + threadIdx.x;
            start_copy<true>(reinterpret_cast<uint4*>(this) + i,
                             reinterpret_cast<const uint4*>(&from) + i);
        }
    }
};

// A point for each thread of a block, in shared memory.
template <class F>
struct Gathered {
    using Row = Planes<F, POINT_THREADS>;
    Row coordinates[2];

    DEVICE void fetch(const Stored<Affine<F>>* points, u32 point) {
        if (point == NONE) return;
        UNROLL for (u32 c = 0; c < 2; c++) {
            const Fp* from = &points[point & ~NEGATE].parts[c][threadIdx.x % F::LANES];
            UNROLL for (u32 plane = 0; plane < Row::COUNT; plane++) {
                start_copy<false>(&coordinates[c].planes[plane][threadIdx.x],
                                  reinterpret_cast<const uint4*>(from) + plane);
            }
        }
    }

    // Waits for the point that was fetched. NONE is infinity.
    DEVICE Affine<F> get(u32 point) const {
        await_copies();
        if (point == NONE) return {};
        const Affine<F> affine = {coordinates[0].get(threadIdx.x), coordinates[1].get(threadIdx.x)};
        return point & NEGATE ? Affine<F>{affine.x, -affine.y} : affine;
    }
};

template <class F>
struct Chains {
    const Entry* entries;
    const u32* entry_count;
    const Stored<Affine<F>>* points;
    Bucket<F>* buckets;  // start empty
    Stored<Affine<F>>* carries;
    Entry* carry_entries;
    u32* carry_count;
    Waiting<F>* waiting;
    u32 most_each;  // chains that a thread has room for

    // What a chain reads of the entries in one sweep. Past its end, they are NONE.
    struct Step {
        Entry next;
        u32 bucket, first_bucket;  // of the sum so far, and of the carry
    };

    DEVICE void add_all() const {
        const u32 workers = gridDim.x * POINT_THREADS / F::LANES, total = *entry_count,
                  t = threadIdx.x;
        // More chains share each inversion, and leave more carries.
        const u32 each = min(most_each, 1 + u32(sqrtf(2.f * total / workers)));
        const u32 length = max(1u, shared_among(total, each * workers));
        if (thread_index() == 0) *carry_count = shared_among(total, length);
        Waiting<F>* const own = waiting + each * blockIdx.x;

        __shared__ Waiting<F> staged;
        __shared__ Gathered<F> gathered;

        F runs = F::one();
        ROLLED for (u32 sweep = 0; sweep < length; sweep++) {
            // Each sweep goes back the way that the last one came, which undoes its running
            // product.
            const u32 forward = sweep % 2 ? -1 : 1;
            u32 k = sweep % 2 ? each - 1 : 0;
            const auto chain_of = [&](u32 k) { return k * workers + worker_index<F>(); };
            const auto step_of = [&](u32 k) {
                const u32 chain = chain_of(k), at = chain * length + sweep;
                Step step = {{NONE, NONE}, NONE, NONE};
                if (at + 1 < total && sweep + 1 < length) step.next = entries[at + 1];
                if (at < total) step.bucket = entries[at].bucket;
                if (at < total && sweep > 0) step.first_bucket = carry_entries[chain].bucket;
                return step;
            };
            Step next = step_of(k);
            F over_runs = runs;
            // Warps that stay together share the cache of instructions.
            __syncthreads();
            if (sweep > 0) {
                staged.fetch(own[k]);
                over_runs = inverse_in_warp(runs.folded());
            }
            runs = F::one();
            ROLLED for (u32 left = each; left-- > 0; k += forward) {
                Step step = next;
                const u32 chain = chain_of(k);
                Affine<F> a;
                if (sweep == 0) {
                    const u32 first = step.bucket == NONE ? NONE : entries[chain * length].point;
                    gathered.fetch(points, first);
                    a = gathered.get(first);
                    carry_entries[chain] = {chain, step.first_bucket = step.bucket};
                }
                await_copies();
                gathered.fetch(points, step.next.point);
                if (left > 0) next = step_of(k + forward);
                if (sweep > 0) {
                    const Addition<F> addition = staged.get();
                    const F run = addition.run();
                    const Factor<F> inverse(over_runs);
                    const F slope = inverse.loose_product(addition.rise);
                    over_runs = inverse.loose_product(run);
                    a = addition.sum(slope);
                }
                const Affine<F> b = gathered.get(step.next.point);
                if (sweep > 0 && left > 0) staged.fetch(own[k + forward]);
                if (step.next.bucket != step.bucket) {
                    if (step.bucket == step.first_bucket) carries[chain].set(a);
                    else if (!a.is_infinity())
                        buckets[step.bucket].set({a.x, a.y, F::one(), F::one()});
                    a = {};
                }
                if (sweep + 1 == length) continue;
                const Addition<F> begun = Addition<F>::of(a, b);
                own[k].a_x.set(t, begun.a.x);
                own[k].a_y.set(t, begun.a.y);
                own[k].b_x.set(t, begun.b_x);
                const F run = begun.run();
                const Factor<F> earlier_runs(runs);
                own[k].rise.set(t, earlier_runs.loose_product(begun.rise));
                runs = earlier_runs.loose_product(run);
            }
        }
    }
};

KERNEL(POINT_THREADS, CHAIN_BLOCKS) add_chains_g1(Chains<Fp> chains) { chains.add_all(); }
KERNEL(POINT_THREADS, CHAIN_BLOCKS) add_chains_g2(Chains<Fp2> chains) { chains.add_all(); }
