// Inversion in Fp by Bernstein and Yang's division steps, at about the cost of 30 multiplications.
//
// From (f, g) = (p, x), each step halves g, after adding or subtracting f if g is odd. With delta
// starting at 1/2, 878 steps take any 381-bit g to 0 and f to +-1. Thirty steps at a time are
// decided on the low words alone, and their matrix is then applied to (f, g), and modulo p to
// (d, e), where d x = f R^2 and e x = g R^2 throughout.
#pragma once

#include "field.cuh"

namespace divsteps {

constexpr int BITS = 30, LIMB_COUNT = 13, ROUNDS = 30;
constexpr int32_t MASK = (1 << BITS) - 1;

// Limbs of 30 bits; the last is signed.
struct Signed {
    int32_t limb[LIMB_COUNT];

    template <class Word>
    static DEVICE Signed from(Word word) {
        Signed r;
        UNROLL for (int j = 0; j < LIMB_COUNT; j++) {
            const int i = j * BITS / 32;
            const u64 pair = word(i) | u64(i + 1 < Fp::N ? word(i + 1) : 0) << 32;
            r.limb[j] = pair >> j * BITS % 32 & MASK;
        }
        return r;
    }

    DEVICE bool is_negative() const { return limb[LIMB_COUNT - 1] < 0; }
};

DEVICE Signed modulus() {
    return Signed::from([](int i) { return BaseModulus::p(i); });
}

// (u a + v b + m p) / 2^30, which must be exact. Without MODULO, m is zero.
template <bool MODULO>
DEVICE Signed combine(int32_t u, const Signed& a, int32_t v, const Signed& b, int32_t m = 0) {
    Signed r;
    int64_t sum = 0;
    UNROLL for (int j = 0; j < LIMB_COUNT; j++) {
        sum = mad_signed(u, a.limb[j], mad_signed(v, b.limb[j], sum));
        if (MODULO) sum = mad_signed(m, modulus().limb[j], sum);
        if (j > 0) r.limb[j - 1] = sum & MASK;
        sum >>= BITS;
    }
    r.limb[LIMB_COUNT - 1] = sum;
    return r;
}

// (u a + v b) / 2^30 modulo p. Adding p to a negative operand first keeps (-2p, p) closed.
DEVICE Signed combine_modulo(int32_t u, const Signed& a, int32_t v, const Signed& b) {
    const int32_t m = (a.is_negative() ? u : 0) + (b.is_negative() ? v : 0);
    const u32 low = u32(u) * a.limb[0] + u32(v) * b.limb[0];
    return combine<true>(u, a, v, b, m - int32_t((m - low * BaseModulus::NEG_INVERSE) & MASK));
}

}  // namespace divsteps

// Zero maps to zero.
__device__ __noinline__ inline Fp inverse(Fp x) {
    using namespace divsteps;
    Signed f = modulus(), g = Signed::from([&](int i) { return x.limb[i]; });
    Signed d = {}, e = Signed::from([](int i) { return BaseModulus::radix(i); });
    int32_t twice_delta = 1;
    ROLLED for (int round = 0; round < ROUNDS; round++) {
        // After k steps, 2^k (low_f, low_g) is ((u, v), (q, r)) times the (f, g) of this round.
        u32 low_f = f.limb[0], low_g = g.limb[0], u = 1, v = 0, q = 0, r = 1;
        _Pragma("unroll 6") for (int step = 0; step < BITS; step++) {
            const bool odd = low_g & 1, swap = odd && twice_delta > 0;
            const u32 old_g = low_g, old_q = q, old_r = r;
            const u32 sign = swap ? -1 : odd;
            low_g += sign * low_f;
            q += sign * u;
            r += sign * v;
            low_f = swap ? old_g : low_f;
            u = 2 * (swap ? old_q : u);
            v = 2 * (swap ? old_r : v);
            low_g >>= 1;
            twice_delta = 2 + (swap ? -twice_delta : twice_delta);
        }
        const Signed next_f = combine<false>(u, f, v, g), next_d = combine_modulo(u, d, v, e);
        g = combine<false>(q, f, r, g);
        e = combine_modulo(q, d, r, e);
        f = next_f;
        d = next_d;
    }

    // f d + 2p is in (0, 4p).
    const Signed positive = combine<true>(f.is_negative() ? -(1 << BITS) : 1 << BITS, d, 1 << BITS,
                                          modulus(), 1 << BITS);
    Fp out;
    UNROLL for (int i = 0; i < Fp::N; i++) {
        const int j = 32 * i / BITS;
        out.limb[i] = (u64(positive.limb[j]) | u64(positive.limb[j + 1]) << BITS) >> 32 * i % BITS;
    }
    return out.reduced().reduced().reduced();
}
