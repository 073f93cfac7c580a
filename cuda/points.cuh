// Linear maps of a list of G1 points, which derive one key from another. Each takes seconds, so it
// comes in many launches, whose threads count on from `start`. On an H200, the longest launch takes
// 75 ms.
//
// An NTT of 2^27 points takes 11 multiples for every point, and runs close to the arithmetic limit,
// so a large gain needs fewer products. By their count, ladders in affine form with batched
// inversions would save up to a quarter of its time, and a split radix 7%.
#pragma once

#include "ladder.cuh"
#include "r1cs.cuh"
#include "twiddles.cuh"

using G1 = Xyzz<Fp>;

// Stores the points `stride` apart.
template <u32 COUNT>
DEVICE void store_affine(Affine<Fp>* out, u32 stride, const G1 (&points)[COUNT]) {
    normalize(points, COUNT, [&](u32 k, const Affine<Fp>& point) { out[k * stride] = point; });
}

// out = scalars points + addends, if there are any of those. `out` may be either list.
KERNEL(POINT_THREADS, POINT_BLOCKS)
scale_points(u32 start, Affine<Fp>* out, const Affine<Fp>* points, const Fr* scalars,
             const Affine<Fp>* addends, u32 n) {
    const u32 i = start + thread_index();
    if (i >= n) return;
    G1 sum = ladder::multiple(points[i], scalars[i]);
    if (addends) sum = ladder::plus(sum, addends[i]);
    store_affine<1>(out + i, 0, {sum});
}

// The butterflies of the tree's root, whose twiddle is one.
KERNEL(POINT_THREADS, POINT_BLOCKS) split_points(u32 start, Affine<Fp>* points, u32 half) {
    using ladder::plus;
    const u32 i = start + thread_index();
    if (i >= half) return;
    const G1 u = plus(G1::infinity(), points[i]), v = plus(G1::infinity(), points[i + half]);
    store_affine<2>(points + i, half, {plus(u, v), plus(u, -v)});
}

// Descends two levels, with each twiddle or its inverse. Node k has the twiddle w^2 and its
// children have w and w T[1], so four butterflies take three multiples and a quarter turn.
KERNEL(POINT_THREADS, POINT_BLOCKS)
quarter_points(u32 start, Affine<Fp>* points, u32 n, u32 quarter, const Fr* twiddles, u32 inverse) {
    using ladder::plus;
    const u32 t = start + thread_index(), k = t / quarter;
    if (t >= n / 4) return;
    Affine<Fp>* const first = points + 4 * k * quarter + t % quarter;
    const Fr w = inverse && k > 0 ? -twiddle(twiddles, mirror(2 * k)) : twiddle(twiddles, 2 * k);
    G1 y[4];
    Fr power = Fr::one();
    ROLLED for (u32 q = 0; q < 4; q++, power = power * w) {
        y[q] = ladder::multiple(first[q * quarter], power);
    }
    const G1 even = plus(y[0], y[2]), odd = plus(y[1], y[3]), even_change = plus(y[0], -y[2]);
    const G1 turned = ladder::quarter_turn(plus(y[inverse ? 3 : 1], -y[inverse ? 1 : 3]));
    store_affine<4>(
        first, quarter,
        {plus(even, odd), plus(even, -odd), plus(even_change, turned), plus(even_change, -turned)});
}

KERNEL(POINT_THREADS) bit_reverse_points(u32 start, Affine<Fp>* points, u32 log_n) {
    const u32 i = start + thread_index(), mate = __brev(i) >> (32 - log_n);
    if (i >> log_n != 0 || mate <= i) return;
    const Affine<Fp> point = points[i];
    points[i] = points[mate];
    points[mate] = point;
}

// A sparse matrix times the points, with a thread for each of its `rows`.
KERNEL(POINT_THREADS, POINT_BLOCKS)
sum_points(u32 start, Jacobian<Fp>* out, const u32* starts, const Term* terms, u32 rows,
           const Fr* coefficients, const Affine<Fp>* points) {
    const u32 row = start + thread_index();
    if (row >= rows) return;
    G1 sum = G1::infinity();
    for (u32 i = starts[row]; i < starts[row + 1]; i++) {
        const Term term = terms[i];
        sum = ladder::plus(sum,
                           ladder::multiple(points[term.column], coefficients[term.coefficient]));
    }
    out[row] = sum.to_jacobian();
}
