// One point of G1 times one scalar, in about 1,400 multiplications.
//
// With z the curve's parameter, r = z^4 - z^2 + 1, so w = z^2 is a sixth root of unity modulo r,
// and w (x, y) = (beta x, -y). A scalar is a + b w with a and b of half its length, which is
// written in base 8 with digits from Z[w]. Up to a power of w, eleven digits cover the 63 residues.
// Every digit costs three doublings and an addition, so a warp stays together whatever its scalars.
#pragma once

#include "curve.cuh"

namespace ladder {

using u128 = unsigned __int128;
using Point = Jacobian<Fp>;

constexpr u64 Z = 0xd201000000010000;  // its size: the sign makes no difference here
constexpr int MULTIPLES = 11, MAX_DIGITS = 44;

struct Beta {
    LIMBS(once, 0x798a64e8, 0x30f1361b, 0x7ece5a2a, 0xf3b8ddab, 0xc61577f7, 0x16a8ca3a, 0x74fd029b,
          0xc26a2ff8, 0x60701c6e, 0x3636b766, 0x241b6160, 0x051ba4ab)
    LIMBS(twice, 0x8671f071, 0xcd03c9e4, 0x1fcda5d2, 0x5dab2246, 0xd3851b95, 0x587042af, 0x01bacb9e,
          0x8eb60ebe, 0x83d050d2, 0x03f97d6e, 0x54638741, 0x18f02065)
};

// The point times w^turns.
DEVICE Affine<Fp> turned(Affine<Fp> point, u32 turns) {
    if (turns % 3 != 0) {
        Fp factor;
        UNROLL for (int j = 0; j < Fp::N; j++) {
            factor.limb[j] = turns % 3 == 1 ? Beta::once(j) : Beta::twice(j);
        }
        point.x = times(point.x, factor);
    }
    return {point.x, turns % 2 ? -point.y : point.y};
}

// The eleven are a + b w for a from 1 to 4, and b below this.
#define B_LIMIT(a) (0x1334 >> 4 * ((a)-1) & 15)

// a + b w, which is w^turns times one of the eleven.
struct alignas(4) Digit {
    int8_t a = 0, b = 0, multiple = -1, turns = 0;
};

struct Digits {
    Digit by_residue[64];

    constexpr Digits() {
        for (int8_t a = 1, multiple = 0; a <= 4; a++) {
            for (int8_t b = 0; b < B_LIMIT(a); b++) {
                for (Digit d = {a, b, multiple++, 0}; d.turns < 6;) {
                    by_residue[(d.a & 7) * 8 + (d.b & 7)] = d;
                    d = {int8_t(-d.b), int8_t(d.a + d.b), d.multiple, int8_t(d.turns + 1)};
                }
            }
        }
    }
};

__device__ const Digits DIGITS;

// Infinity stays so. 4 multiplications and 3 squarings; two of the products share a reduction.
__device__ __noinline__ inline Point doubled(Point p, u32 doublings) {
    ROLLED for (u32 i = 0; i < doublings; i++) {
        const Fp x2 = square(p.x), rise = x2 + x2 + x2, y2 = square(p.y), twice_y2 = y2 + y2;
        const Fp half = times(p.x, twice_y2), scaled_x = half + half;
        p.z = times(p.y + p.y, p.z);
        p.x = square(rise) - scaled_x - scaled_x;
        p.y = Fp::dot(rise, scaled_x - p.x, -(twice_y2 + twice_y2), twice_y2);
    }
    return p;
}

DEVICE Xyzz<Fp> to_xyzz(const Point& p) {
    const Fp z2 = square(p.z);
    return {p.x, p.y, z2, times(z2, p.z)};
}

// Out of line, since none of these additions is in a hot loop.
__device__ __noinline__ inline Xyzz<Fp> plus(Xyzz<Fp> a, const Xyzz<Fp>& b) {
    a.add(b);
    return a;
}

__device__ __noinline__ inline Xyzz<Fp> plus(Xyzz<Fp> a, const Affine<Fp>& b) {
    a.add(b);
    return a;
}

// 8 multiplications and 3 squarings.
DEVICE Point plus(const Point& p, const Affine<Fp>& b) {
    const Xyzz<Fp> a = to_xyzz(p);
    const Fp run = times(b.x, a.zz) - a.x;
    if (run.may_be_zero() || p.z.may_be_zero() || b.y.may_be_zero()) {
        return plus(a, b).to_jacobian();
    }
    const Fp rise = times(b.y, a.zzz) - a.y, run2 = square(run), run3 = times(run, run2);
    const Fp scaled_x = times(a.x, run2), x = square(rise) - run3 - scaled_x - scaled_x;
    return {x, Fp::dot(rise, scaled_x - x, -a.y, run3), times(p.z, run)};
}

// The residues of the digits of an integer below 2^254, from the lowest. Returns their number.
DEVICE int recode(uint8_t (&residues)[MAX_DIGITS], const Fr& s) {
    const auto half = [&](int j) {
        return u128(s.limb[j + 2] | u64(s.limb[j + 3]) << 32) << 64 | s.limb[j] |
               u64(s.limb[j + 1]) << 32;
    };
    // Long division by w: the quotient's bits enter `low` as the scalar's leave it.
    constexpr u128 W = u128(Z) * Z;
    u128 rest = half(4), low = half(0);
    ROLLED for (int bit = 0; bit < 128; bit++) {
        const bool overflows = rest >> 127;
        rest = rest << 1 | low >> 127;
        const bool fits = overflows || rest >= W;
        rest -= fits ? W : 0;
        low = low << 1 | fits;
    }
    __int128 a = rest > W / 2 ? rest - W : rest, b = low + (rest > W / 2);
    int count = 0;
    while (a != 0 || b != 0) {
        const Digit digit = DIGITS.by_residue[residues[count++] = (a & 7) * 8 + (b & 7)];
        a = (a - digit.a) >> 3;
        b = (b - digit.b) >> 3;
    }
    return count;
}

__device__ __noinline__ inline Xyzz<Fp> multiple(Affine<Fp> point, Fr scalar) {
    Fr s = scalar.to_integer();
    if (s.limb[7] >> 30) {
        s = -s;
        point.y = -point.y;
    }
    if (s.is_zero() || point.is_infinity()) return Xyzz<Fp>::infinity();
    if (s == Fr{{1}}) return {point.x, point.y, Fp::one(), Fp::one()};

    Xyzz<Fp> sums[MULTIPLES], row = Xyzz<Fp>::infinity();
    const Affine<Fp> step = turned(point, 1);
    ROLLED for (int a = 1, k = 0; a <= 4; a++) {
        sums[k++] = row = plus(row, point);
        ROLLED for (int b = 1; b < B_LIMIT(a); b++, k++) sums[k] = plus(sums[k - 1], step);
    }
    Affine<Fp> multiples[MULTIPLES];
    normalize(sums, MULTIPLES, [&](u32 k, const Affine<Fp>& sum) { multiples[k] = sum; });

    uint8_t residues[MAX_DIGITS];
    Point sum = {};
    ROLLED for (int i = recode(residues, s); i-- > 0;) {
        const Digit digit = DIGITS.by_residue[residues[i]];
        if (digit.multiple >= 0) sum = plus(sum, turned(multiples[digit.multiple], digit.turns));
        if (i > 0) sum = doubled(sum, 3);
    }
    return to_xyzz(sum);
}

// The point times z^3, which is the fourth root of unity T[1]. Since z has 64 bits and only six are
// set, that is a third of the work of `multiple`.
DEVICE Xyzz<Fp> quarter_turn(const Xyzz<Fp>& point) {
    Xyzz<Fp> sum = point;
    ROLLED for (u32 bit = 63, doublings = 1; bit-- > 0; doublings++) {
        const bool set = Z >> bit & 1;
        if (!set && bit > 0) continue;
        sum = to_xyzz(doubled(sum.to_jacobian(), doublings));
        if (set) sum = plus(sum, point);
        doublings = 0;
    }
    const Affine<Fp> top = turned({sum.x, sum.y}, 1);
    return {top.x, top.y, sum.zz, sum.zzz};
}

}  // namespace ladder
