// Key files' points: reading them, and making them for a development key. A file holds x then y as
// big-endian integers, the imaginary part of an Fp2 first; infinity is 0x40 and then zeros.
#pragma once

#include "common.cuh"
#include "curve.cuh"

constexpr u32 INFINITY_FLAG = 0x40, MULTIPLES_PER_THREAD = 8;

DEVICE Fp bytes_reversed(const Fp& a) {
    Fp r;
    UNROLL for (int j = 0; j < Fp::N; j++) r.limb[j] =
        __byte_perm(a.limb[Fp::N - 1 - j], 0, 0x0123);
    return r;
}

DEVICE Fp2 bytes_reversed(const Fp2& a) { return {bytes_reversed(a.other())}; }

// The encoding of infinity's x.
template <class F>
DEVICE F infinity_bytes() {
    // Not a nested initialiser: nvcc 13.0 leaves the other limbs of such a one undefined.
    Fp part = Fp::zero();
    part.limb[0] = threadIdx.x % F::LANES == 0 ? INFINITY_FLAG : 0;
    return {part};
}

template <class F>
DEVICE Affine<F> encoded(const Affine<F>& point) {
    if (point.is_infinity()) return {infinity_bytes<F>(), F::zero()};
    return {bytes_reversed(point.x.to_integer()), bytes_reversed(point.y.to_integer())};
}

// Decodes in place, and lowers `first_bad` to the index of any point that is not on the curve.
template <class F>
DEVICE void decode(Stored<Affine<F>>* points, u32 n, u32* first_bad) {
    const u32 i = worker_index<F>();
    if (i >= n) return;
    const Affine<F> bytes = points[i].get();
    if (bytes.x == infinity_bytes<F>() && bytes.y.is_zero()) {
        points[i].set({});
        return;
    }
    const F x = bytes_reversed(bytes.x), y = bytes_reversed(bytes.y);
    const bool in_field = x.reduced() == x && y.reduced() == y;
    const Affine<F> point = {x.from_integer(), y.from_integer()};
    if (!in_field || !on_curve(point)) atomicMin(first_bad, i);
    points[i].set(point);
}

// out[i] = the encoding of scalars[i] G, where table[w 2^width + d] = d 2^(w width) G.
// A thread's points share one inversion.
template <class F>
DEVICE void multiples(Stored<Affine<F>>* out, const Fr* scalars, u32 n,
                      const Stored<Affine<F>>* table, u32 width) {
    const u32 start = worker_index<F>() * MULTIPLES_PER_THREAD;
    if (start >= n) return;
    const u32 count = min(MULTIPLES_PER_THREAD, n - start);
    Xyzz<F> sums[MULTIPLES_PER_THREAD];
    ROLLED for (u32 k = 0; k < count; k++) {
        const Fr s = scalars[start + k].to_integer();
        Xyzz<F> sum = Xyzz<F>::infinity();
        ROLLED for (u32 w = 0, bit = 0; bit < 255; w++, bit += width) {
            const u64 pair = s.limb[bit / 32] | u64(bit < 224 ? s.limb[bit / 32 + 1] : 0) << 32;
            sum.add(table[(w << width) + u32(pair >> bit % 32) % (1 << width)].get());
        }
        sums[k] = sum;
    }
    normalize(sums, count, [&](u32 k, const Affine<F>& sum) { out[start + k].set(encoded(sum)); });
}

#define KEY_KERNELS(group, F)                                                                \
    KERNEL(POINT_THREADS) decode_##group(Stored<Affine<F>>* points, u32 n, u32* first_bad) { \
        decode(points, n, first_bad);                                                        \
    }                                                                                        \
    KERNEL(POINT_THREADS)                                                                    \
    multiples_##group(Stored<Affine<F>>* out, const Fr* scalars, u32 n,                      \
                      const Stored<Affine<F>>* table, u32 width) {                           \
        multiples(out, scalars, n, table, width);                                            \
    }

KEY_KERNELS(g1, Fp)
KEY_KERNELS(g2, Fp2)

KERNEL(POINT_THREADS) encode_g1(Affine<Fp>* out, const Affine<Fp>* points, u32 n) {
    if (thread_index() < n) out[thread_index()] = encoded(points[thread_index()]);
}
