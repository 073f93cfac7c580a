// Shortens an MSM whose scalars repeat: the points of equal scalars are added first.
#pragma once

#include "curve.cuh"
#include "digits.cuh"

// The selection's variables repeat every `period` of them. For each of the first `period`, writes
// its value, and the sum of the points of all that are equal to it.
template <class F>
DEVICE void add_repeats(Stored<Affine<F>>* sums, Fr* values, u32 period, Selection selection,
                        Witness z, const Stored<Affine<F>>* points) {
    const u32 i = worker_index<F>(), first = selection.first + i;
    if (i >= period) return;
    Fr value = Fr::select(z.is_one(first), Fr::one(), Fr::zero());
    if (z.wide.test(first)) value = z.values[z.wide.rank(first)];
    values[i] = value;
    Xyzz<F> sum = Xyzz<F>::infinity();
    ROLLED for (u32 variable = first; variable < selection.end; variable += period) {
        if (selection.used.test(variable)) sum.add(points[selection.point(variable)].get());
    }
    normalize<F, 1>({sum}, 1, [&](u32, const Affine<F>& affine) { sums[i].set(affine); });
}

#define REPEAT_KERNEL(group, F)                                                               \
    KERNEL(POINT_THREADS, POINT_BLOCKS)                                                       \
    add_repeats_##group(Stored<Affine<F>>* sums, Fr* values, u32 period, Selection selection, \
                        Witness z, const Stored<Affine<F>>* points) {                         \
        add_repeats(sums, values, period, selection, z, points);                              \
    }

REPEAT_KERNEL(g1, Fp)
REPEAT_KERNEL(g2, Fp2)
