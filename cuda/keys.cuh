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

DEVICE Fp2 bytes_reversed(const Fp2& a) { return {bytes_reversed(a.im), bytes_reversed(a.re)}; }

// The encoding of infinity's x.
template <class F>
DEVICE F infinity_bytes() {
    F bytes = F::zero();
    reinterpret_cast<Fp&>(bytes).limb[0] = INFINITY_FLAG;
    return bytes;
}

// Decodes in place, and lowers `first_bad` to the index of any point that is not on the curve.
template <class F>
DEVICE void decode(Affine<F>* points, u32 n, u32* first_bad) {
    const u32 i = thread_index();
    if (i >= n) return;
    const Affine<F> bytes = points[i];
    if (bytes.x == infinity_bytes<F>() && bytes.y.is_zero()) {
        points[i] = {};
        return;
    }
    const F x = bytes_reversed(bytes.x), y = bytes_reversed(bytes.y);
    const bool in_field = x.reduced() == x && y.reduced() == y;
    const Affine<F> point = {x.from_integer(), y.from_integer()};
    if (!in_field || !on_curve(point)) atomicMin(first_bad, i);
    points[i] = point;
}

// out[i] = the encoding of scalars[i] G, where table[w 2^width + d] = d 2^(w width) G.
// A thread's points share one inversion.
template <class F>
DEVICE void multiples(Affine<F>* out, const Fr* scalars, u32 n, const Affine<F>* table, u32 width) {
    const u32 start = thread_index() * MULTIPLES_PER_THREAD;
    if (start >= n) return;
    const u32 count = min(MULTIPLES_PER_THREAD, n - start);
    Xyzz<F> sums[MULTIPLES_PER_THREAD];
    F before[MULTIPLES_PER_THREAD], product = F::one();
    ROLLED for (u32 k = 0; k < count; k++) {
        const Fr s = scalars[start + k].to_integer();
        Xyzz<F> sum = Xyzz<F>::infinity();
        ROLLED for (u32 w = 0, bit = 0; bit < 255; w++, bit += width) {
            const u64 pair = s.limb[bit / 32] | u64(bit < 224 ? s.limb[bit / 32 + 1] : 0) << 32;
            sum.add(table[(w << width) + u32(pair >> bit % 32) % (1 << width)]);
        }
        sums[k] = sum;
        before[k] = product;
        if (!sum.is_infinity()) product = product * sum.zzz;
    }
    F over_product = inverse(product);
    ROLLED for (u32 k = count; k-- > 0;) {
        const Xyzz<F> sum = sums[k];
        if (sum.is_infinity()) {
            out[start + k] = {infinity_bytes<F>(), F::zero()};
            continue;
        }
        // 1 / zz = (zz / zzz)^2
        const F over_zzz = over_product * before[k], over_zz = (sum.zz * over_zzz).squared();
        over_product = over_product * sum.zzz;
        out[start + k] = {bytes_reversed((sum.x * over_zz).to_integer()),
                          bytes_reversed((sum.y * over_zzz).to_integer())};
    }
}

#define KEY_KERNELS(group, F)                                                           \
    KERNEL(128) decode_##group(Affine<F>* points, u32 n, u32* first_bad) {              \
        decode(points, n, first_bad);                                                   \
    }                                                                                   \
    KERNEL(128)                                                                         \
    multiples_##group(Affine<F>* out, const Fr* scalars, u32 n, const Affine<F>* table, \
                      u32 width) {                                                      \
        multiples(out, scalars, n, table, width);                                       \
    }

KEY_KERNELS(g1, Fp)
KEY_KERNELS(g2, Fp2)
