// Fp[u] / (u^2 + 1). An even lane holds an element's real part, and the next lane its imaginary
// part, so that a point of G2 takes no more of a thread's registers than a point of G1. The two
// lanes must take the same branches, so every test gives both the same answer.
#pragma once

#include "inverse.cuh"
#include "warp.cuh"

struct Fp2 {
    static constexpr u32 LANES = 2;
    Fp own;

    static DEVICE Fp2 zero() { return {}; }
    static DEVICE Fp2 one() { return {by_lane(Fp::one(), Fp::zero())}; }

    static DEVICE Fp2 select(bool choice, const Fp2& a, const Fp2& b) {
        return {Fp::select(choice, a.own, b.own)};
    }

    DEVICE uint4 plane(int i) const { return own.plane(i); }
    DEVICE void set_plane(int i, const uint4& words) { own.set_plane(i, words); }

    // The part that the other lane holds.
    DEVICE Fp other() const {
        Fp part = own;
        swap_with_neighbour(part.limb);
        return part;
    }

    DEVICE bool is_zero() const { return in_both(own.is_zero()); }
    DEVICE bool may_be_zero() const { return in_both(own.may_be_zero()); }
    DEVICE bool may_cancel(const Fp2& b) const { return in_both(own.may_cancel(b.own)); }
    DEVICE bool operator==(const Fp2& b) const { return in_both(own == b.own); }
    DEVICE Fp2 reduced() const { return {own.reduced()}; }
    DEVICE Fp2 less(const Fp2& b) const { return {own.less(b.own)}; }
    // Products need reduced factors, so these two are not loose here.
    DEVICE Fp2 loose_sum(const Fp2& b) const { return *this + b; }
    DEVICE Fp2 loose_difference(const Fp2& b) const { return *this - b; }
    DEVICE Fp2 to_integer() const { return {own.to_integer()}; }
    DEVICE Fp2 from_integer() const { return {own.from_integer()}; }
    DEVICE Fp2 operator+(const Fp2& b) const { return {own + b.own}; }
    DEVICE Fp2 operator-(const Fp2& b) const { return {own - b.own}; }
    DEVICE Fp2 operator-() const { return {-own}; }
    DEVICE Fp2 conjugate() const { return {by_lane(own, -own)}; }
    DEVICE Fp2 operator*(const Fp2& b) const { return product(*this, b); }

    // this b.re + (this u) b.im, for a loop with few products.
    DEVICE Fp2 inlined_product(const Fp2& b) const {
        const Fp turned = conjugate().other(), part = b.other();
        return {Fp::dot(own, by_lane(b.own, part), turned, by_lane(part, b.own))};
    }

    // re^2 + im^2, in both lanes.
    DEVICE Fp norm() const {
        const Fp2 squares = {own.squared()};
        return squares.own + squares.other();
    }

    DEVICE Fp2 squared() const {
        return squared_by([](const Fp& a, const Fp& b) { return times(a, b); });
    }

    DEVICE Fp2 inlined_square() const {
        return squared_by([](const Fp& a, const Fp& b) { return a * b; });
    }

    template <int BELOW = 0>
    DEVICE Fp2 folded() const {
        return {own.folded<BELOW>()};
    }

    static DEVICE Fp2 dot(const Fp2& a, const Fp2& b, const Fp2& c, const Fp2& d) {
        return a * b + c * d;
    }

  private:
    static DEVICE Fp by_lane(const Fp& real, const Fp& imaginary) {
        return Fp::select(threadIdx.x % 2, imaginary, real);
    }

    static DEVICE bool in_both(bool holds) {
        u32 there[] = {holds};
        swap_with_neighbour(there);
        return holds && there[0];
    }

    // (re + im) (re - im) + (2 re im) u
    template <class Product>
    DEVICE Fp2 squared_by(Product product) const {
        const Fp part = other();
        return {product(part + by_lane(own, part), own - by_lane(part, Fp::zero()))};
    }

    // A real call, as `times` is.
    __device__ __noinline__ static Fp2 product(Fp2 a, Fp2 b) { return a.inlined_product(b); }
};

// 1 / (a + b u) = (a - b u) / (a^2 + b^2)
DEVICE Fp2 inverse(const Fp2& x) { return {times(x.conjugate().own, inverse(x.norm()))}; }

DEVICE Fp2 times(const Fp2& a, const Fp2& b) { return a * b; }
DEVICE Fp2 square(const Fp2& a) { return a.squared(); }
