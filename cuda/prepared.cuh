// Multiplies many scalars by one factor w, with 76 wide multiply-adds each in the place of 112.
//
// Most of Montgomery's reduction can be done to w alone, as in factor.cuh. With x's limbs x0 to x7,
//
//   x w / 2^256 = (x0 (w / 2^192) + x1 (w / 2^160) + ... + x6 w + 2^32 x7 w) / 2^64  (mod r).
#pragma once

#include "common.cuh"

// The quotients of COUNT factors, in shared memory.
template <u32 COUNT>
struct Prepared {
    static constexpr int N = Fr::N, QUOTIENTS = N - 2;
    using Sum = MontgomerySum<ScalarModulus>;
    // List k has those that limb k multiplies. Each is below (1 + 2^-31) r.
    Planes<Fr, COUNT> quotients[QUOTIENTS];

    DEVICE void set(u32 i, Fr factor) {
        ROLLED for (int k = QUOTIENTS - 1; k >= 0; k--) {
            Sum sum;
            UNROLL for (int j = 0; j < N; j++) sum.odd[j] = factor.limb[j];
            sum.shift_and_cancel();
            sum.finish(factor.limb);
            quotients[k].set(i, factor);
        }
    }

    // `factor` is the one that was set as number i.
    DEVICE Fr product(u32 i, const Fr& factor, const Fr& x) const {
        // r - EXCESS (1 + 2^32), for the two calls of `cancel_low_limb`.
        Sum sum = {{0, 0, 0xfffe5c00, 0x53bda401, 0x09a1d805, 0x3339d808, 0x299d7d48, 0x73eda753}};
        u32 even_carries = 0, odd_carries = 0;
        UNROLL for (int k = 0; k <= QUOTIENTS; k++) {
            Fr row = factor;
            if (k < QUOTIENTS) row = quotients[k].get(i);
            add_alternate_limbs(sum.even, even_carries, row.limb, x.limb[k]);
            add_alternate_limbs(sum.odd, odd_carries, row.limb + 1, x.limb[k]);
        }
        // Seven rows outgrow a `Sum`, so its top two limbs stand aside until it has been shifted.
        const u32 low = add_cc(sum.odd[N - 1], even_carries), high = addc(odd_carries, 0);
        sum.odd[N - 1] = 0;
        sum.cancel_low_limb();
        sum.add<true>(factor.limb, x.limb[N - 1]);
        sum.odd[N - 2] = add_cc(sum.odd[N - 2], low);
        sum.odd[N - 1] = addc(sum.odd[N - 1], high);
        sum.cancel_low_limb();
        // x7 is below 2^31, so this is below 2 r.
        Fr result;
        sum.finish(result.limb);
        return result.reduced();
    }

  private:
    // (carries, sum) += y (limbs[0] + 2^64 limbs[2] + ...)
    static DEVICE void add_alternate_limbs(u32 (&sum)[N], u32& carries, const u32* limbs, u32 y) {
        mad_wide_cc(sum[0], sum[1], limbs[0], y);
        UNROLL for (int j = 2; j < N; j += 2) madc_wide_cc(sum[j], sum[j + 1], limbs[j], y);
        carries = addc(carries, 0);
    }
};
