// Adds sorted entries in affine form.
//
// An affine addition is 2 multiplications, a squaring and an inversion. Additions that do not
// depend on each other can share their inversion, at 3 more multiplications each. So the entries
// are cut into equal chains, and a thread takes many of them. In each sweep over its chains, it
// ends one addition of each and begins the next. The six products come in three pairs with a common
// factor, which makes them 1,440 wide multiply-adds, against 2,316 in a `BucketSum`. But an
// addition moves about 500 bytes in G1, so this pays only with fast memory.
//
// Chains turn a pass into a shorter one with the same totals. A chain writes its sum wherever a
// bucket ends, and goes on adding to it. The next bucket of the row then counts that sum too, with
// a larger digit, so the sum's own digit is the negated difference: nearly always -1. That is
// summation by parts, and it leaves one affine addition for each bucket where `fold` takes two in
// `Xyzz`. Only at the end of a row or of the chain does a sum keep its bucket's digit.
//
// On an H100, a wide multiply-add takes about four cycles and any other instruction one, and they
// do not overlap. So neither Karatsuba's method nor FP64 saves time. Nor does a barrier before each
// addition.
#pragma once

#include "factor.cuh"
#include "gathered.cuh"
#include "slopes.cuh"
#include "sort.cuh"

// How many blocks a multiprocessor runs at once, and each thread's registers. They leave room for a
// block of a sort, which saves 31 of 439 ms in a dense MSM of 2^27 on an H200. With three blocks,
// registers spill, which costs a quarter. After a change, read `nvcc -Xptxas -v`: `add_chains_g1`
// spills 8 bytes, and 80 bytes of reloads cost a tenth of the MSM.
constexpr u32 CHAIN_BLOCKS = 2, CHAIN_REGISTERS = 192;

// A link is the point of a chain's next entry, with NEW_BUCKET and NEW_ROW if it starts those. Past
// the chain's end it is NONE. No query has 2^29 points. A warp's chains are far apart in the
// entries, so reading one entry of each would waste most of every access. So the links of several
// sweeps are copied side by side.
constexpr u32 NEW_BUCKET = 1 << 30, NEW_ROW = 1 << 29, LINKED_SWEEPS = 16;

// A chain's sum so far. With its coordinates negated, most steps of an addition are sums, which
// need no reduction to stay positive. Only `minus_x` is reduced; `minus_y` is below 6p.
template <class F>
struct Running {
    F minus_x, minus_y;

    static DEVICE Running of(const Affine<F>& point) { return {-point.x, -point.y}; }
    DEVICE Affine<F> point() const { return {-minus_x, -minus_y.folded()}; }
};

// An addition of a and b that waits for the inverse of its run. The rise is below 7p.
template <class F>
struct Addition {
    Affine<F> b;
    F minus_a_x, rise;

    // With a slope of zero, it gives `sum`.
    static DEVICE Addition giving(const Affine<F>& sum) {
        return {{F::zero(), -sum.y}, sum.x, F::zero()};
    }

    // Of any two points. At infinity, x is zero.
    static DEVICE Addition of(const Running<F>& sum, const Affine<F>& b) {
        Addition addition = {b, sum.minus_x, b.y.loose_sum(sum.minus_y)};
        if (sum.minus_x.may_be_zero() || b.x.may_be_zero() || b.x.may_cancel(sum.minus_x)) {
            const Affine<F> a = sum.point();
            if (a.is_infinity()) return giving(b);
            if (b.is_infinity()) return giving(a);
            if (a.x == b.x) {
                if (!(a.y == b.y)) return giving({});
                const F x2 = square(a.x);
                addition.rise = x2 + x2 + x2;
            }
        }
        return addition;
    }

    // Below 2p, and never zero modulo p. A tangent's is 2 y.
    DEVICE F run() const {
        F run = b.x.loose_sum(minus_a_x);
        if (b.x.may_cancel(minus_a_x) && run.reduced().is_zero()) {
            run = F::select(b.is_infinity(), F::one(), b.y + b.y);
        }
        return run;
    }

    // The slope is below 5.3 p, so its square is below 5.9 p and its product below 4.1 p.
    DEVICE Running<F> sum(const F& loose_slope) const {
        const Factor<F> slope(loose_slope);
        const F minus_x = b.x.less(minus_a_x).less(slope.loose_square()).template folded<7>();
        return {minus_x, b.y.loose_difference(slope.loose_product(b.x.loose_sum(minus_x)))};
    }
};

// An addition for each thread of a block.
template <class F>
struct Waiting {
    Planes<F, POINT_THREADS> b_x, b_y, minus_a_x;
    typename Slopes<F>::Kept slope;

    // Without its rise.
    DEVICE Addition<F> get() const {
        const u32 t = threadIdx.x;
        return {{b_x.get(t), b_y.get(t)}, minus_a_x.get(t), F::zero()};
    }

    DEVICE void fetch(const Waiting& from) {
        uint4* const to = reinterpret_cast<uint4*>(this) + threadIdx.x;
        const uint4* const first = reinterpret_cast<const uint4*>(&from) + threadIdx.x;
        UNROLL for (u32 i = 0; i < sizeof(Waiting) / sizeof(uint4); i += POINT_THREADS) {
            start_copy<true>(to + i, first + i);
        }
    }
};

template <class F>
struct Chains {
    const Entry* entries;
    const u32* entry_count;
    Points<F> points;
    // A place for each bucket, and then one for each chain. The digits start as NONE.
    Stored<Affine<F>>* sums;
    u32* digits;
    Waiting<F>* waiting;
    u32* links;  // LINKED_SWEEPS for each chain of each thread
    u32 buckets;
    u32 row_bits;   // zero keeps every bucket apart
    u32 most_each;  // chains that a thread has room for: a multiple of F::LANES

    // Writes the links that follow a chain's entry `first`, and the digits of the sums that end
    // there.
    DEVICE void link(u32* out, u32 chain, u32 first, u32 end) const {
        Entry run[LINKED_SWEEPS + 1];
        UNROLL for (u32 i = 0; i <= LINKED_SWEEPS; i++) {
            run[i] = first + i < end ? entries[first + i] : Entry{NONE, NONE};
        }
        UNROLL for (u32 i = 0; i < LINKED_SWEEPS; i++) {
            const u32 bucket = run[i].bucket, next = run[i + 1].bucket;
            u32 link = run[i + 1].point;
            if (next != bucket) {
                const bool new_row = (bucket ^ next) >> row_bits;
                const u32 step = (bucket >> row_bits << row_bits) + next - bucket - 1;
                digits[next == NONE ? buckets + chain : bucket] = new_row ? bucket : step | NEGATE;
                link |= new_row ? NEW_BUCKET | NEW_ROW : NEW_BUCKET;
            }
            out[i * POINT_THREADS] = link;
        }
    }

    DEVICE void add_all() const {
        const u32 workers = gridDim.x * POINT_THREADS / F::LANES, total = *entry_count,
                  t = threadIdx.x;
        // More chains share each inversion, and leave more sums.
        const u32 each =
            min(most_each, (u32(sqrtf(2.f * total / workers)) / F::LANES + 1) * F::LANES);
        const u32 length = max(1u, shared_among(total, each * workers));
        Waiting<F>* const own = waiting + each * blockIdx.x;
        const auto chain_of = [&](u32 k) { return k * workers + worker_index<F>(); };
        const auto link_of = [&](u32 k, u32 sweep) {
            const u32 row = (each * blockIdx.x + k) * LINKED_SWEEPS + sweep % LINKED_SWEEPS;
            return links + row * POINT_THREADS + t;
        };

        __shared__ Waiting<F> staged;
        __shared__ Gathered<F> gathered;

        Slopes<F> slopes;
        ROLLED for (u32 sweep = 0; sweep < length; sweep++) {
            ROLLED for (u32 k = 0; k < each && sweep % LINKED_SWEEPS == 0; k++) {
                const u32 start = chain_of(k) * length;
                link(link_of(k, sweep), chain_of(k), start + sweep, min(start + length, total));
            }
            // Each sweep goes back the way that the last one came.
            const u32 forward = sweep % 2 ? -1 : 1;
            u32 k = sweep % 2 ? each - 1 : 0, next_link = *link_of(k, sweep);
            // Warps that stay together share the cache of instructions.
            __syncthreads();
            if (sweep > 0) {
                staged.fetch(own[k]);
                slopes.invert();
            }
            ROLLED for (u32 left = each; left-- > 0; k += forward) {
                const u32 chain = chain_of(k), at = chain * length + sweep, link = next_link;
                const u32 point = link == NONE ? NONE : link & ~(NEW_BUCKET | NEW_ROW);
                const bool ends_bucket = link & NEW_BUCKET && at < total;
                Running<F> sum;
                if (sweep == 0) {
                    const u32 first = at < total ? entries[at].point : NONE;
                    gathered.fetch(points, first);
                    sum = Running<F>::of(gathered.get(first));
                }
                await_copies();
                gathered.fetch(points, point);
                if (left > 0) next_link = *link_of(k + forward, sweep);
                u32 place = buckets + chain;
                if (ends_bucket && link != NONE) place = entries[at].bucket;
                if (sweep > 0) {
                    const F slope =
                        slopes.end(staged.slope, left, [&] { return staged.get().run(); });
                    reread_memory();
                    sum = staged.get().sum(slope);
                }
                if (ends_bucket) sums[place].set(sum.point());
                const Affine<F> b = gathered.get(point);
                if (sweep > 0 && left > 0) staged.fetch(own[k + forward]);
                if (sweep + 1 == length) continue;
                if (link & NEW_ROW) sum = {};
                const Addition<F> begun = Addition<F>::of(sum, b);
                own[k].b_x.set(t, begun.b.x);
                own[k].b_y.set(t, begun.b.y);
                own[k].minus_a_x.set(t, begun.minus_a_x);
                const u32 last = left + 1 < each ? k - forward : k;
                slopes.begin(own[k].slope, own[last].slope, left, begun.rise, begun.run());
            }
        }
    }
};

extern "C" __global__ void __maxnreg__(CHAIN_REGISTERS) add_chains_g1(Chains<Fp> chains) {
    chains.add_all();
}
extern "C" __global__ void __maxnreg__(CHAIN_REGISTERS) add_chains_g2(Chains<Fp2> chains) {
    chains.add_all();
}
