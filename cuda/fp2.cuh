// Fp[u] / (u^2 + 1), laid out as blst's `blst_fp2`.
#pragma once

#include "inverse.cuh"

struct Fp2 {
    Fp re, im;

    static DEVICE Fp2 zero() { return {}; }
    static DEVICE Fp2 one() { return {Fp::one(), Fp::zero()}; }
    DEVICE bool is_zero() const { return re.is_zero() && im.is_zero(); }
    DEVICE bool operator==(const Fp2& b) const { return re == b.re && im == b.im; }
    DEVICE Fp2 reduced() const { return {re.reduced(), im.reduced()}; }
    DEVICE Fp2 to_integer() const { return {re.to_integer(), im.to_integer()}; }
    DEVICE Fp2 from_integer() const { return {re.from_integer(), im.from_integer()}; }
    DEVICE Fp2 operator+(const Fp2& b) const { return {re + b.re, im + b.im}; }
    DEVICE Fp2 operator-(const Fp2& b) const { return {re - b.re, im - b.im}; }
    DEVICE Fp2 operator-() const { return {-re, -im}; }
    DEVICE Fp2 operator*(const Fp2& b) const { return product(*this, b); }
    DEVICE Fp2 squared() const { return square(*this); }

    static DEVICE Fp2 dot(const Fp2& a, const Fp2& b, const Fp2& c, const Fp2& d) {
        return a * b + c * d;
    }

  private:
    // Real calls: inlined, one G2 addition would outgrow the instruction cache.
    __device__ __noinline__ static Fp2 product(Fp2 a, Fp2 b) {
        return {Fp::dot(a.re, b.re, -a.im, b.im), Fp::dot(a.re, b.im, a.im, b.re)};
    }

    __device__ __noinline__ static Fp2 square(Fp2 a) {
        return {(a.re + a.im) * (a.re - a.im), (a.re + a.re) * a.im};
    }
};

// 1 / (a + b u) = (a - b u) / (a^2 + b^2)
DEVICE Fp2 inverse(const Fp2& x) {
    return Fp2{x.re, -x.im} * Fp2{inverse(Fp::dot(x.re, x.re, x.im, x.im)), Fp::zero()};
}

DEVICE Fp2 times(const Fp2& a, const Fp2& b) { return a * b; }
DEVICE Fp2 square(const Fp2& a) { return a.squared(); }
