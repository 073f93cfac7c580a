// One point of G1 times one scalar, in about 1,300 multiplications.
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
    LIMBS(limb, 0x798a64e8, 0x30f1361b, 0x7ece5a2a, 0xf3b8ddab, 0xc61577f7, 0x16a8ca3a, 0x74fd029b,
          0xc26a2ff8, 0x60701c6e, 0x3636b766, 0x241b6160, 0x051ba4ab)
};

DEVICE Fp times_beta(const Fp& x) {
    Fp beta;
    UNROLL for (int j = 0; j < Fp::N; j++) beta.limb[j] = Beta::limb(j);
    return times(x, beta);
}

// A point's six multiples by the powers of w.
struct Orbit {
    Fp x[3], y;

    // 1 + beta + beta^2 is zero.
    static DEVICE Orbit of(const Affine<Fp>& point) {
        const Fp beta_x = times_beta(point.x);
        return {{point.x, beta_x, -(point.x + beta_x)}, point.y};
    }

    // The point times w^turns.
    DEVICE Affine<Fp> turned(u32 turns) const {
        return {x[turns % 3], Fp::select(turns % 2, -y, y)};
    }
};

// Each of the eleven is the one before it plus a step. The first of them and the step start as 1,
// and before addition k the step is multiplied by this power of w.
#define STEP_TURNS(k) int(0x0215414001ull >> 4 * (k)&15)

// a + b w, which is w^turns times one of the eleven.
struct alignas(4) Digit {
    int8_t a = 0, b = 0, multiple = -1, turns = 0;

    // Multiplies by w, whose square is w - 1.
    constexpr void turn() { *this = {int8_t(-b), int8_t(a + b), multiple, int8_t(turns + 1)}; }
};

struct Digits {
    Digit by_residue[64];

    constexpr Digits() {
        for (Digit d = {1, 0, 0, 0}, step = d; d.multiple < MULTIPLES; d.multiple++) {
            for (Digit turned = d; turned.turns < 6; turned.turn()) {
                by_residue[(turned.a & 7) * 8 + (turned.b & 7)] = turned;
            }
            for (int i = 0; i < STEP_TURNS(d.multiple); i++) step.turn();
            d.a += step.a;
            d.b += step.b;
        }
    }

    constexpr bool cover_the_residues() const {
        for (int residue = 1; residue < 64; residue++) {
            if (by_residue[residue].multiple < 0) return false;
        }
        return true;
    }
};

static_assert(Digits().cover_the_residues());
__device__ const Digits DIGITS;

// Infinity stays so. 3 multiplications and 4 squarings; two of them share a reduction. Scaling the
// usual result by a half leaves few additions, and so does negating it each time.
__device__ __noinline__ inline Point doubled(Point p, u32 doublings) {
    ROLLED for (u32 i = 0; i < doublings; i++) {
        const Fp x2 = square(p.x), rise = x2.loose_sum(x2.half()), y2 = square(p.y);
        const Fp scaled_x = times(p.x, y2);
        p.z = times(p.y, p.z);
        p.x = square(rise).less(scaled_x).less(scaled_x).folded<2>();
        p.y = Fp::product_plus_square(rise, p.x - scaled_x, y2);
    }
    if (doublings % 2) p.y = -p.y;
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

// The eleven multiples of a point of G1 other than infinity, in Jacobian form with one z, which it
// returns. No formula has the curve's constant, so a sum of them may take them for affine, if its
// own z is then multiplied by that one. That saves an inversion.
DEVICE Fp tabulate(Orbit (&multiples)[MULTIPLES], const Affine<Fp>& point) {
    // Each addition multiplies z by its run, and brings its step to the new z on the way.
    Affine<Fp> sums[MULTIPLES], step = sums[0] = point;
    Fp runs[MULTIPLES - 1];
    ROLLED for (int k = 0; k + 1 < MULTIPLES; k++) {
        step = Orbit::of(step).turned(STEP_TURNS(k));
        const Fp run = runs[k] = sums[k].x - step.x, rise = sums[k].y - step.y;
        const Fp run2 = square(run), run3 = times(run, run2);
        step = {times(step.x, run2), times(step.y, run3)};
        const Fp x = square(rise) - run3 - step.x - step.x;
        sums[k + 1] = {x, times(rise, step.x - x) - step.y};
    }
    Fp later_runs = Fp::one();
    multiples[MULTIPLES - 1] = Orbit::of(sums[MULTIPLES - 1]);
    ROLLED for (int k = MULTIPLES - 1; k-- > 0;) {
        later_runs = times(later_runs, runs[k]);
        const Fp z2 = square(later_runs), z3 = times(z2, later_runs);
        multiples[k] = Orbit::of({times(sums[k].x, z2), times(sums[k].y, z3)});
    }
    return later_runs;
}

__device__ __noinline__ inline Xyzz<Fp> multiple(Affine<Fp> point, Fr scalar) {
    Fr s = scalar.to_integer();
    if (s.limb[7] >> 30) {
        s = -s;
        point.y = -point.y;
    }
    if (s.is_zero() || point.is_infinity()) return Xyzz<Fp>::infinity();
    if (s == Fr{{1}}) return {point.x, point.y, Fp::one(), Fp::one()};

    Orbit multiples[MULTIPLES];
    const Fp z = tabulate(multiples, point);
    uint8_t residues[MAX_DIGITS];
    Point sum = {};
    ROLLED for (int i = recode(residues, s); i-- > 0;) {
        const Digit digit = DIGITS.by_residue[residues[i]];
        if (digit.multiple >= 0) sum = plus(sum, multiples[digit.multiple].turned(digit.turns));
        if (i > 0) sum = doubled(sum, 3);
    }
    sum.z = times(sum.z, z);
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
    return {times_beta(sum.x), -sum.y, sum.zz, sum.zzz};
}

}  // namespace ladder
