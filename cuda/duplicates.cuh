// Shortens an MSM in which runs of scalars are equal: the points of equal scalars are added first.
#pragma once

#include "common.cuh"
#include "curve.cuh"
#include "warp_inverse.cuh"

constexpr u32 MOST_EQUAL_RUNS = 30;

// `count` runs of `len` scalars, by the index that each starts at.
struct EqualRuns {
    u32 count, len, firsts[MOST_EQUAL_RUNS];
};

// Each column of the grid takes one of `all`, and has a sum for each of its workers, which comes
// after the key's points in number. The first run's scalars get those sums as their points, and the
// other runs' get NONE.
template <class F>
DEVICE void add_duplicates(Stored<Affine<F>>* sums, u32* point_of, const EqualRuns* all,
                           const Stored<Affine<F>>* points, u32 key_count) {
    constexpr u32 WORKERS = POINT_THREADS / F::LANES;
    const EqualRuns& runs = all[blockIdx.x];
    const u32 offset = blockIdx.y * WORKERS + threadIdx.x / F::LANES;
    const u32 count = offset < runs.len ? runs.count : 0;
    Xyzz<F> sum = Xyzz<F>::infinity();
    ROLLED for (u32 k = 0; k < count; k++) {
        const u32 point = point_of[runs.firsts[k] + offset];
        if (point != NONE) sum.add(points[point].get());
    }
    const bool is_infinity = sum.is_infinity();
    const F over_zzz = inverse_in_warp(F::select(is_infinity, F::one(), sum.zzz));
    const u32 index = blockIdx.x * gridDim.y * WORKERS + offset;
    sums[index].set(sum.to_affine(over_zzz));
    ROLLED for (u32 k = 0; k < count; k++) {
        point_of[runs.firsts[k] + offset] = k > 0 || is_infinity ? NONE : key_count + index;
    }
}

#define DUPLICATE_KERNEL(group, F)                                                       \
    KERNEL(POINT_THREADS, POINT_BLOCKS)                                                  \
    add_duplicates_##group(Stored<Affine<F>>* sums, u32* point_of, const EqualRuns* all, \
                           const Stored<Affine<F>>* points, u32 key_count) {             \
        add_duplicates(sums, point_of, all, points, key_count);                          \
    }

DUPLICATE_KERNEL(g1, Fp)
DUPLICATE_KERNEL(g2, Fp2)
