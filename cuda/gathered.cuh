// A pass's points, and how chains fetch the next one while they add the last.
#pragma once

#include "copy.cuh"
#include "curve.cuh"
#include "digits.cuh"

// A pass's points: those of a key, and after them the sums that `add_duplicates` has made.
template <class F>
struct Points {
    const Stored<Affine<F>>* key;
    const Stored<Affine<F>>* sums;  // the address that point 0 would have among them
    u32 key_count;

    DEVICE const Stored<Affine<F>>& operator[](u32 i) const {
        return (i < key_count ? key : sums)[i];
    }
};

// A point for each thread of a block, in shared memory.
template <class F>
struct Gathered {
    using Row = Planes<F, POINT_THREADS>;
    Row coordinates[2];

    DEVICE void fetch(const Points<F>& points, u32 point) {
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
