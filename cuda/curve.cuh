// Points of y^2 = x^3 + b over F = Fp (G1) or Fp2 (G2). Every operation is complete: it takes
// infinity, equal points and opposite points.
#pragma once

#include "fp2.cuh"

// As blst's affine points: all zeros is infinity. Neither curve has a point with y = 0.
template <class F>
struct Affine {
    F x, y;

    DEVICE bool is_infinity() const { return y.is_zero(); }
};

// As blst's projective points: (x / z^2, y / z^3), with z = 0 at infinity.
template <class F>
struct Jacobian {
    F x, y, z;
};

// The point (x / zz, y / zzz), where zz^3 = zzz^2. All zeros is infinity, so a memset empties a
// bucket. The formulas are the chord and tangent rules with denominators cleared.
template <class F>
struct Xyzz {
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

    // With z = zz, z^2 = zz^2 and z^3 = zzz^2.
    DEVICE Jacobian<F> to_jacobian() const { return {times(x, zz), times(y, zzz), zz}; }

  private:
    // Adds the point (x + run, y + rise) over the same denominators.
    DEVICE void chord(const F& run, const F& rise) {
        if (run.is_zero()) {
            *this = rise.is_zero() ? doubled(*this) : infinity();
            return;
        }
        const F run2 = square(run);
        zz = times(zz, run2);
        const F scaled_x = times(x, run2), run3 = times(run, run2);
        zzz = times(zzz, run3);
        x = square(rise) - run3 - scaled_x - scaled_x;
        y = F::dot(rise, scaled_x - x, -y, run3);
    }

    // Rare, so kept out of the callers' loops.
    __device__ __noinline__ static Xyzz doubled(Xyzz a) {
        const F run = a.y + a.y, run2 = square(run), run3 = times(run, run2);
        const F scaled_x = times(a.x, run2), x2 = square(a.x), rise = x2 + x2 + x2;
        const F x = square(rise) - scaled_x - scaled_x;
        return {x, F::dot(rise, scaled_x - x, -a.y, run3), times(a.zz, run2), times(a.zzz, run3)};
    }
};

// b is 4 on G1 and 4 + 4u on G2.
DEVICE bool on_curve(const Affine<Fp>& p) {
    const Fp two = Fp::one() + Fp::one();
    return p.y.squared() == p.x.squared() * p.x + two + two;
}

DEVICE bool on_curve(const Affine<Fp2>& p) {
    const Fp two = Fp::one() + Fp::one(), four = two + two;
    return p.y.squared() == p.x.squared() * p.x + Fp2{four, four};
}
