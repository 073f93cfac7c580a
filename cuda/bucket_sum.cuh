// A bucket's sum while a thread adds affine points to it.
#pragma once

#include "curve.cuh"

// As `Xyzz`, with zz and zzz below 5p in G1. Six of an addition's products come in pairs with a
// common factor, which makes it 2,316 wide multiply-adds, and few of them need a reduction.
template <class F>
struct BucketSum {
    Xyzz<F> loose = Xyzz<F>::infinity();

    DEVICE Xyzz<F> point() const {
        return {loose.x, loose.y, loose.zz.folded(), loose.zzz.folded()};
    }

    DEVICE void add(const Affine<F>& b) {
        auto& [x, y, zz, zzz] = loose;
        if (b.y.may_be_zero() && b.is_infinity()) return;
        if (zz.may_be_zero() && zz.is_zero()) {
            loose = {b.x, b.y, F::one(), F::one()};
            return;
        }
        const Factor<F> by_zz(zz);
        const F run = by_zz.loose_product(b.x).less(x).template folded<1>();
        if (run.may_be_zero() && run.is_zero()) {
            loose = tangent_sum(point(), b.y);
            return;
        }
        const F run2 = run.squared();
        zz = by_zz.loose_product(run2);
        const auto [loose_x, run3] = products(run2, x, run);
        const F scaled_x = loose_x.folded();
        const auto [scaled_y, next_zzz] = products(zzz, b.y, run3);
        zzz = next_zzz;
        const F rise = scaled_y.less(y).template folded<1>();
        x = rise.squared().less(run3).less(scaled_x).less(scaled_x).template folded<6>();
        y = F::dot(rise, scaled_x - x, -y, run3);
    }

  private:
    struct Products {
        F first, second;
    };

    static DEVICE Products products(F common, F first, F second) {
        const Factor<F> factor(common);
        return {factor.loose_product(first), factor.loose_product(second)};
    }

    // The sum of `a` and the point with the same x and this `y`.
    static DEVICE Xyzz<F> tangent_sum(const Xyzz<F>& a, const F& y) {
        return times(y, a.zzz) == a.y ? Xyzz<F>::doubled(a) : Xyzz<F>::infinity();
    }
};
