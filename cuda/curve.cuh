// Points of y^2 = x^3 + b over F = Fp (G1) or Fp2 (G2). Every operation is complete: it takes
// infinity, equal points and opposite points.
#pragma once

#include "factor.cuh"

// As blst's affine points: all zeros is infinity. Neither curve has a point with y = 0.
template <class F>
struct Affine {
    using Coordinate = F;
    F x, y;

    DEVICE bool is_infinity() const { return y.is_zero(); }
};

// As blst's projective points: (x / z^2, y / z^3), with z = 0 at infinity.
template <class F>
struct Jacobian {
    using Coordinate = F;
    F x, y, z;
};

// The point (x / zz, y / zzz), where zz^3 = zzz^2. All zeros is infinity, so a memset empties a
// bucket. The formulas are the chord and tangent rules with denominators cleared.
template <class F>
struct Xyzz {
    using Coordinate = F;
    F x, y, zz, zzz;

    static DEVICE Xyzz infinity() { return {}; }
    DEVICE bool is_infinity() const { return zz.is_zero(); }

    // 8 multiplications and 2 squarings; two of the products share a reduction.
    DEVICE void add(const Affine<F>& b) {
        if (b.is_infinity()) return;
        if (is_infinity()) {
            *this = {b.x, b.y, F::one(), F::one()};
            return;
        }
        chord(times(b.x, zz) - x, times(b.y, zzz) - y);
    }

    // 12 multiplications and 2 squarings.
    DEVICE void add(const Xyzz& b) {
        if (b.is_infinity()) return;
        if (is_infinity()) {
            *this = b;
            return;
        }
        const F other_x = times(b.x, zz), other_y = times(b.y, zzz);
        *this = {times(x, b.zz), times(y, b.zzz), times(zz, b.zz), times(zzz, b.zzz)};
        chord(other_x - x, other_y - y);
    }

    DEVICE Xyzz operator-() const { return {x, -y, zz, zzz}; }

    // With z = zz, z^2 = zz^2 and z^3 = zzz^2.
    DEVICE Jacobian<F> to_jacobian() const { return {times(x, zz), times(y, zzz), zz}; }

    // 1 / zz = (zz / zzz)^2. Infinity stays so, whatever stands for the inverse.
    DEVICE Affine<F> to_affine(const F& over_zzz) const {
        return {times(x, square(times(zz, over_zzz))), times(y, over_zzz)};
    }

    // Rare, so kept out of the callers' loops.
    __device__ __noinline__ static Xyzz doubled(Xyzz a) {
        const F run = a.y + a.y, run2 = square(run), run3 = times(run, run2);
        const F scaled_x = times(a.x, run2), x2 = square(a.x), rise = x2 + x2 + x2;
        const F x = square(rise) - scaled_x - scaled_x;
        return {x, F::dot(rise, scaled_x - x, -a.y, run3), times(a.zz, run2), times(a.zzz, run3)};
    }

  private:
    // Adds the point (x + run, y + rise) over the same denominators.
    DEVICE void chord(const F& run, const F& rise) {
        if (run.is_zero()) {
            *this = rise.is_zero() ? doubled(*this) : infinity();
            return;
        }
        const Factor<F> run2(square(run));
        zz = run2.product(zz);
        const F scaled_x = run2.product(x), run3 = run2.product(run);
        zzz = times(zzz, run3);
        x = square(rise) - run3 - scaled_x - scaled_x;
        y = F::dot(rise, scaled_x - x, -y, run3);
    }
};

// Calls `store(k, point k of `points` in affine form)` for each k below `count`, for one inversion.
template <class F, u32 MOST, class Store>
DEVICE void normalize(const Xyzz<F> (&points)[MOST], u32 count, Store store) {
    F before[MOST], product = F::one();
    ROLLED for (u32 k = 0; k < count; k++) {
        before[k] = product;
        if (!points[k].is_infinity()) product = times(product, points[k].zzz);
    }
    F over_product = inverse(product);
    ROLLED for (u32 k = count; k-- > 0;) {
        const Xyzz<F> point = points[k];
        Affine<F> affine = {};
        if (!point.is_infinity()) {
            const F over_zzz = times(over_product, before[k]);
            over_product = times(over_product, point.zzz);
            affine = point.to_affine(over_zzz);
        }
        store(k, affine);
    }
}

// b is 4 on G1 and 4 + 4u on G2: four in every lane.
template <class F>
DEVICE bool on_curve(const Affine<F>& p) {
    const F two = {Fp::one() + Fp::one()};
    return p.y.squared() == p.x.squared() * p.x + two + two;
}
