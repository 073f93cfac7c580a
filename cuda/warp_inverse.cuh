// The inverses of a warp's 32 elements, for about the cost of 16 multiplications in each lane.
//
// The lanes multiply their elements together, and invert that one product by the division steps of
// inverse.cuh. Since they all take the same steps, they may skip over zeros and cancel several bits
// at once, and each applies a round's matrix to only one limb.
#pragma once

#include "fp2.cuh"

namespace divsteps {

struct Matrix {
    int32_t u, v, q, r;
};

// A round's steps on the low words of f and g. `credit` is -delta - 1/2.
DEVICE Matrix round_of(u32 f, u32 g, int32_t& credit) {
    u32 u = 1, v = 0, q = 0, r = 1;
    ROLLED for (int left = BITS;;) {
        const int zeros = __clz(__brev(g | 1u << left));
        g >>= zeros;
        u <<= zeros;
        v <<= zeros;
        credit -= zeros;
        left -= zeros;
        if (left == 0) return {int32_t(u), int32_t(v), int32_t(q), int32_t(r)};
        if (credit < 0) {
            const u32 old_f = f, old_u = u, old_v = v;
            f = g, u = q, v = r;
            g = -old_f, q = -old_u, r = -old_v;
            credit = -credit - 1;
        }
        // The next credit + 1 steps swap nothing, and f (f^2 - 2) is -1 / f modulo 64.
        const u32 multiple = g * f * (f * f - 2) & ((1u << min(min(credit + 1, left), 6)) - 1);
        g += multiple * f;
        q += multiple * u;
        r += multiple * v;
    }
}

// A number's limbs are in 16 neighbouring lanes, and may be a little outside their range. This is a
// lane's limb of the number / 2^30, given its column of that number.
DEVICE int32_t shifted_limb(int64_t column) {
    const u32 lane = threadIdx.x % 32, j = lane % 16;
    const int32_t above = from_lane(u32(column) & MASK, lane + 1);
    const int64_t limb = (column >> BITS) + (j < LIMB_COUNT ? above : 0);
    const int32_t carry = from_lane(limb >> BITS, lane - 1);
    if (j > LIMB_COUNT) return 0;
    return int32_t(j < LIMB_COUNT ? limb & MASK : limb) + (j > 0 ? carry : 0);
}

// Every lane gives the same x.
DEVICE Fp common_inverse(const Fp& x) {
    const u32 j = threadIdx.x % 16;
    const bool has_cofactors = threadIdx.x & 16;
    const auto own = [&](const Signed& number) {
        int32_t limb = 0;
        UNROLL for (int i = 0; i < LIMB_COUNT; i++) limb = i == int(j) ? number.limb[i] : limb;
        return limb;
    };
    // The first 16 lanes hold f and g, and the others d and e, which grow by at most p a round.
    const int32_t p = own(modulus());
    int32_t a = has_cofactors ? 0 : p, credit = -1;
    int32_t b =
        own(Signed::from([&](int i) { return has_cofactors ? BaseModulus::radix(i) : x.limb[i]; }));
    ROLLED for (int round = 0; round < ROUNDS; round++) {
        const auto [u, v, q, r] = round_of(from_lane(a, 0), from_lane(b, 0), credit);
        const auto combined = [&](int32_t s, int32_t t) {
            const int64_t column = mad_signed(s, a, mad_signed(t, b, 0));
            // This is zero for f and g, whose low limbs the steps have cancelled.
            const u32 m = from_lane(column, threadIdx.x & 16) * BaseModulus::NEG_INVERSE & MASK;
            return shifted_limb(mad_signed(m, p, column));
        };
        const int32_t next = combined(u, v);
        b = combined(q, r);
        a = next;
    }

    // f is 1 or -1, and f d + 32 p is in (0, 64 p).
    const int32_t sign = from_lane(a, 0) & 2 ? -1 : 1;
    u32 words[Fp::N + 1];
    int64_t sum = 0;
    u64 bits = 0;
    UNROLL for (int i = 0, held = 0, filled = 0; i <= LIMB_COUNT; i++) {
        sum = mad_signed(sign, from_lane(a, 16 + i), sum);
        if (i < LIMB_COUNT) sum += int64_t(modulus().limb[i]) * 32;
        bits |= u64(sum & MASK) << held;
        sum >>= BITS;
        if ((held += BITS) >= 32) {
            words[filled++] = bits;
            bits >>= 32;
            held -= 32;
        }
    }
    // Takes off as many p as the top words show, which is all but at most one.
    const u64 top = u64(words[Fp::N]) << 32 | words[Fp::N - 1];
    const u32 quotient = top / (BaseModulus::p(Fp::N - 1) + 1);
    Fp out, multiple;
    u64 carry = 0;
    UNROLL for (int i = 0; i < Fp::N; i++) {
        out.limb[i] = words[i];
        multiple.limb[i] = carry = u64(BaseModulus::p(i)) * quotient + (carry >> 32);
    }
    return out.less(multiple).reduced();
}

}  // namespace divsteps

// The whole warp calls it, with no zero.
__device__ __noinline__ inline Fp inverse_in_warp(Fp x) {
    // After each level, `others` is the product of a group of lanes without this one.
    Fp all = x, others;
    ROLLED for (u32 distance = 1; distance < 32; distance *= 2) {
        Fp theirs;
        UNROLL for (int i = 0; i < Fp::N; i++) theirs.limb[i] =
            from_lane(all.limb[i], threadIdx.x ^ distance);
        others = distance == 1 ? theirs : times(others, theirs);
        all = times(all, theirs);
    }
    return times(others, divsteps::common_inverse(all));
}

DEVICE Fp2 inverse_in_warp(const Fp2& x) {
    return {times(x.conjugate().own, inverse_in_warp(x.norm()))};
}
