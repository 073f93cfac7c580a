// An element of Fp, prepared to multiply several others.
//
// Half of a Montgomery product is its reduction, and most of that can be done to one factor alone.
// With b = b0 + 2^128 b1 + 2^256 b2,
//
//   a b / 2^384 = (b2 a + b1 (a / 2^128) + b0 (a / 2^256)) / 2^128  (mod p).
//
// The two quotients of a take 96 wide multiply-adds, and each product then takes 192, not 288.
#pragma once

#include "fp2.cuh"

// In Fp2 it would not fit the registers, so this only keeps the element. The loose products are
// for inner loops, and inlined.
template <class F>
struct Factor {
    F a;

    DEVICE explicit Factor(const F& a) : a(a) {}
    DEVICE F loose_product(const F& b) const { return a.inlined_product(b); }
    DEVICE F loose_square() const { return a.inlined_square(); }
    DEVICE F product(const F& b) const { return a * b; }
};

template <>
struct Factor<Fp> {
    static constexpr int PARTS = 3, ROWS = Fp::N / PARTS;
    using Sum = MontgomerySum<BaseModulus>;
    Fp quotients[PARTS];

    // `a` is below 6p, so that the running sums fit.
    DEVICE explicit Factor(const Fp& a) {
        quotients[0] = a;
        UNROLL for (int k = 1; k < PARTS; k++) {
            Sum sum;
            UNROLL for (int j = 0; j < Fp::N; j++) sum.even[j] = quotients[k - 1].limb[j];
            sum.cancel_low_limb();
            UNROLL for (int i = 1; i < ROWS; i++) sum.shift_and_cancel();
            sum.finish(quotients[k].limb);
        }
    }

    // Below 3p + a b / 2^384 for any limbs b, and 2^384 is 9.8 p. So a running product of elements
    // below 2p stays below 3.8 p.
    DEVICE Fp loose_product(const Fp& b) const {
        Sum sum;
        UNROLL for (int i = 0; i < ROWS; i++) {
            sum.add<true>(quotients[PARTS - 1].limb, b.limb[i]);
            UNROLL for (int k = 1; k < PARTS; k++) {
                sum.add<false>(quotients[PARTS - 1 - k].limb, b.limb[k * ROWS + i]);
            }
            sum.cancel_low_limb();
        }
        Fp r;
        sum.finish(r.limb);
        return r;
    }

    DEVICE Fp loose_square() const { return loose_product(quotients[0]); }

    DEVICE Fp product(const Fp& b) const { return loose_product(b).folded(); }
};
