// The prime fields of BLS12-381. An element is x * 2^(32 N) mod p in N little-endian limbs, always
// below p: the same bytes as blst's `blst_fp` and `blst_fr`.
#pragma once

#include "carry.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u32 = uint32_t;
using u64 = uint64_t;

// Constants are functions so that an unrolled index becomes an immediate operand.
#define LIMBS(name, ...)                               \
    static __host__ DEVICE constexpr u32 name(int i) { \
        constexpr u32 limbs[] = {__VA_ARGS__};         \
        return limbs[i];                               \
    }

struct BaseModulus {
    static constexpr int N = 12;
    static constexpr u32 NEG_INVERSE = 0xfffcfffd;  // -1/p mod 2^32
    LIMBS(p, 0xffffaaab, 0xb9feffff, 0xb153ffff, 0x1eabfffe, 0xf6b0f624, 0x6730d2a0, 0xf38512bf,
          0x64774b84, 0x434bacd7, 0x4b1ba7b6, 0x397fe69a, 0x1a0111ea)
    LIMBS(one, 0x0002fffd, 0x76090000, 0xc40c0002, 0xebf4000b, 0x53c758ba, 0x5f489857, 0x70525745,
          0x77ce5853, 0xa256ec6d, 0x5c071a97, 0xfa80e493, 0x15f65ec3)
    LIMBS(radix, 0x1c341746, 0xf4df1f34, 0x09d104f1, 0x0a76e6a6, 0x4c95b6d5, 0x8de5476c, 0x939d83c0,
          0x67eb88a9, 0xb519952d, 0x9a793e85, 0x92cae3aa, 0x11988fe5)
};

struct ScalarModulus {
    static constexpr int N = 8;
    static constexpr u32 NEG_INVERSE = 0xffffffff;
    LIMBS(p, 0x00000001, 0xffffffff, 0xfffe5bfe, 0x53bda402, 0x09a1d805, 0x3339d808, 0x299d7d48,
          0x73eda753)
    LIMBS(one, 0xfffffffe, 0x00000001, 0x00034802, 0x5884b7fa, 0xecbc4ff5, 0x998c4fef, 0xacc5056f,
          0x1824b159)
    LIMBS(radix, 0xf3f29c6d, 0xc999e990, 0x87925c23, 0x2b6cedcb, 0x7254398f, 0x05d31496, 0x9f59ff11,
          0x0748d9d9)
    // -EXCESS (1 + 2^32 + ... + 2^224) mod p. See `MontgomerySum::cancel_low_limb`.
    LIMBS(offset, 0x355094eb, 0xcaaf6b17, 0x965c3b11, 0xb5914f49, 0xb591ef90, 0xe9fd0151,
          0xe93be809, 0x18a7eb70)
};

// The running sum of a word-by-word Montgomery product: T = even + 2^32 odd.
//
// A wide multiply-add needs an aligned register pair, so products of a factor's even limbs gather
// in `even` and those of its odd limbs in `odd`. Dividing by 2^32 swaps the two roles and moves no
// data. T stays below 2^32 (p + the sum of the multi-limb factors), which must fit N + 1 limbs.
template <class M>
struct MontgomerySum {
    static constexpr int N = M::N;
    u32 even[N] = {}, odd[N] = {};

    // T += x * y, leaving out x's limbs below `from`. With SHIFT, T is first divided by 2^32.
    template <bool SHIFT>
    DEVICE void add(const u32 (&x)[N], u32 y, int from = 0) {
        if (SHIFT) {
            const u32 middle = even[1];
            UNROLL for (int j = 0; j < N; j++) {
                const u32 low = odd[j];
                odd[j] = j + 2 < N ? even[j + 2] : 0;
                even[j] = low;
            }
            even[0] = add_cc(even[0], middle);  // the odd chain takes this carry
        }
        UNROLL for (int j = 0; j < N; j += 2) {
            if (j + 1 >= from) {
                if (SHIFT || j > from) madc_wide_cc(odd[j], odd[j + 1], x[j + 1], y);
                else mad_wide_cc(odd[j], odd[j + 1], x[j + 1], y);
            } else if (SHIFT) {
                odd[j] = addc_cc(odd[j], 0);
                odd[j + 1] = addc_cc(odd[j + 1], 0);
            }
        }
        const int first = (from + 1) & ~1;
        UNROLL for (int j = 0; j < N; j += 2) {
            if (j == first) mad_wide_cc(even[j], even[j + 1], x[j], y);
            else if (j > first) madc_wide_cc(even[j], even[j + 1], x[j], y);
        }
        if (first < N) odd[N - 1] = addc(odd[N - 1], 0);
    }

    // Whether p is 2^64 - 2^32 + 1 modulo 2^64, as it is in Fr.
    static constexpr bool HAS_EXCESS = N == ScalarModulus::N;

    // Adds a multiple m p that makes T divisible by 2^32. In Fr it adds EXCESS = 2^64 - 2^33 + 1
    // too, so T must start with an offset that cancels those modulo p.
    DEVICE void cancel_low_limb() {
        if constexpr (HAS_EXCESS) {
            // With t the low limb and m = ~t, t + m (2^64 - 2^32 + 1) + EXCESS = 2^32 t + 2^64 m:
            // p's two low limbs need no multiplier, and no carry leaves T's.
            const u32 t = even[0], m = ~t;
            odd[0] = add_cc(odd[0], t);
            odd[1] = addc_cc(odd[1], m);
            UNROLL for (int j = 2; j < N; j += 2) madc_wide_cc(odd[j], odd[j + 1], M::p(j + 1), m);
            mad_wide_cc(even[2], even[3], M::p(2), m);
            UNROLL for (int j = 4; j < N; j += 2) madc_wide_cc(even[j], even[j + 1], M::p(j), m);
            odd[N - 1] = addc(odd[N - 1], 0);
        } else {
            u32 p[N];
            UNROLL for (int j = 0; j < N; j++) p[j] = M::p(j);
            add<false>(p, even[0] * M::NEG_INVERSE);
        }
    }

    // Divides T by 2^32, and cancels its new low limb.
    DEVICE void shift_and_cancel() {
        u32 p[N];
        UNROLL for (int j = 0; j < N; j++) p[j] = M::p(j);
        add<true>(p, (odd[0] + even[1]) * M::NEG_INVERSE);
    }

    // out = T / 2^32
    DEVICE void finish(u32 (&out)[N]) const {
        out[0] = add_cc(odd[0], even[1]);
        UNROLL for (int j = 1; j < N - 1; j++) out[j] = addc_cc(odd[j], even[j + 1]);
        out[N - 1] = addc(odd[N - 1], 0);
    }
};

template <class M>
struct alignas(16) Field {
    static constexpr int N = M::N;
    static constexpr u32 LANES = 1;  // the threads that hold one element
    u32 limb[N];

    static DEVICE Field zero() { return {}; }

    static DEVICE Field one() {
        Field r;
        UNROLL for (int j = 0; j < N; j++) r.limb[j] = M::one(j);
        return r;
    }

    // `choice ? a : b` would select an address, and so move both out of registers.
    static DEVICE Field select(bool choice, const Field& a, const Field& b) {
        Field r = b;
        UNROLL for (int j = 0; j < N; j++) r.limb[j] = choice ? +a.limb[j] : +r.limb[j];
        return r;
    }

    // Sixteen bytes at a time, for layouts in which neighbouring threads' pieces are adjacent.
    DEVICE uint4 plane(int i) const {
        return {limb[4 * i], limb[4 * i + 1], limb[4 * i + 2], limb[4 * i + 3]};
    }

    DEVICE void set_plane(int i, const uint4& words) {
        limb[4 * i] = words.x;
        limb[4 * i + 1] = words.y;
        limb[4 * i + 2] = words.z;
        limb[4 * i + 3] = words.w;
    }

    DEVICE bool is_zero() const {
        u32 any = 0;
        UNROLL for (int j = 0; j < N; j++) any |= limb[j];
        return any == 0;
    }

    // Cheaper than `is_zero`, and wrong once in 2^32.
    DEVICE bool may_be_zero() const { return limb[0] == 0; }

    // True if the sum with b is zero modulo p, and otherwise once in 2^31.
    DEVICE bool may_cancel(const Field& b) const {
        const u32 low = limb[0] + b.limb[0];
        return low == M::p(0) || low == 0;
    }

    DEVICE bool operator==(const Field& b) const {
        u32 any = 0;
        UNROLL for (int j = 0; j < N; j++) any |= limb[j] ^ b.limb[j];
        return any == 0;
    }

    // Subtracts p from limbs that are not below it, so maps [0, 2p) to [0, p).
    DEVICE Field reduced() const {
        Field r;
        r.limb[0] = sub_cc(limb[0], M::p(0));
        UNROLL for (int j = 1; j < N; j++) r.limb[j] = subc_cc(limb[j], M::p(j));
        const bool below = subc(0, 0) != 0;
        UNROLL for (int j = 0; j < N; j++) r.limb[j] = below ? limb[j] : r.limb[j];
        return r;
    }

    // The difference of the limbs, in two's complement.
    DEVICE Field less(const Field& b) const {
        Field r;
        r.limb[0] = sub_cc(limb[0], b.limb[0]);
        UNROLL for (int j = 1; j < N; j++) r.limb[j] = subc_cc(limb[j], b.limb[j]);
        return r;
    }

    // In Fp, maps limbs in [-BELOW p, (8 - BELOW) p) to [0, p). BELOW is at most 7.
    template <int BELOW = 0>
    DEVICE Field folded() const;

    // The sum of the limbs.
    DEVICE Field loose_sum(const Field& b) const {
        Field r;
        r.limb[0] = add_cc(limb[0], b.limb[0]);
        UNROLL for (int j = 1; j < N; j++) r.limb[j] = addc_cc(limb[j], b.limb[j]);
        return r;
    }

    // In Fp, the difference of the limbs plus 5p.
    DEVICE Field loose_difference(const Field& b) const;

    DEVICE Field operator+(const Field& b) const { return loose_sum(b).reduced(); }

    DEVICE Field operator-(const Field& b) const {
        Field r;
        r.limb[0] = sub_cc(limb[0], b.limb[0]);
        UNROLL for (int j = 1; j < N; j++) r.limb[j] = subc_cc(limb[j], b.limb[j]);
        if (subc(0, 0) != 0) {
            r.limb[0] = add_cc(r.limb[0], M::p(0));
            UNROLL for (int j = 1; j < N; j++) r.limb[j] = addc_cc(r.limb[j], M::p(j));
        }
        return r;
    }

    DEVICE Field operator-() const {
        Field p;
        UNROLL for (int j = 0; j < N; j++) p.limb[j] = M::p(j);
        Field r = p.less(*this);
        if (may_be_zero() && is_zero()) r = zero();
        return r;
    }

    // 2 N^2 wide multiply-adds.
    DEVICE Field operator*(const Field& b) const { return loose_product(b).reduced(); }

    // The product, below 2p. In Fp the factors may be as large, here and in `squared`.
    DEVICE Field loose_product(const Field& b) const {
        return montgomery([&](auto& sum, int i) { sum.template add<true>(limb, b.limb[i]); });
    }

    // a b + c d under one reduction: 3 N^2 multiply-adds. Needs 3p < 2^(32 N).
    static DEVICE Field dot(const Field& a, const Field& b, const Field& c, const Field& d) {
        static_assert(M::p(N - 1) < 0xffffffff / 3);
        return montgomery([&](auto& sum, int i) {
                   sum.template add<true>(a.limb, b.limb[i]);
                   sum.template add<false>(c.limb, d.limb[i]);
               })
            .reduced();
    }

    // Row i is a_i (a_i + 2 * the limbs above i): (3 N^2 + N) / 2 multiply-adds.
    // Needs 5p < 2^(32 N).
    DEVICE Field squared() const {
        static_assert(M::p(N - 1) < 0xffffffff / 5);
        return montgomery([&](auto& sum, int i) { add_square_row<true>(sum, i); }).reduced();
    }

    // a b + c^2 under one reduction, where a may be up to 2p. Needs 5p < 2^(32 N).
    static DEVICE Field product_plus_square(const Field& a, const Field& b, const Field& c) {
        static_assert(M::p(N - 1) < 0xffffffff / 5);
        return montgomery([&](auto& sum, int i) {
                   sum.template add<true>(a.limb, b.limb[i]);
                   c.template add_square_row<false>(sum, i);
               })
            .reduced();
    }

    // The element divided by two. Adding p first makes odd limbs even.
    DEVICE Field half() const {
        Field r;
        UNROLL for (int j = 0; j < N; j++) r.limb[j] = M::p(j) & -(limb[0] & 1);
        r = loose_sum(r);
        UNROLL for (int j = 0; j < N; j++) {
            r.limb[j] = r.limb[j] >> 1 | (j + 1 < N ? r.limb[j + 1] << 31 : 0);
        }
        return r;
    }

    // The product with a plain integer below p's top limb: 2 N multiply-adds. Dividing the top
    // limbs gives a quotient that is at most one too small.
    DEVICE Field times_word(u32 word) const {
        Field r;
        u64 sum = 0, multiple = 0;
        UNROLL for (int j = 0; j < N; j++) r.limb[j] = sum = u64(limb[j]) * word + (sum >> 32);
        const u32 quotient = sum / (M::p(N - 1) + 1);
        UNROLL for (int j = 0; j < N; j++) {
            multiple = u64(M::p(j)) * quotient + (multiple >> 32);
            r.limb[j] =
                j == 0 ? sub_cc(r.limb[j], u32(multiple)) : subc_cc(r.limb[j], u32(multiple));
        }
        return r.reduced();
    }

    // The integer that this element stands for, in the same limbs.
    DEVICE Field to_integer() const {
        return montgomery(
                   [&](auto& sum, int i) { sum.template add<true>(limb, 1, i == 0 ? 0 : N); })
            .reduced();
    }

    // The inverse of `to_integer`.
    DEVICE Field from_integer() const {
        Field radix;
        UNROLL for (int j = 0; j < N; j++) radix.limb[j] = M::radix(j);
        return *this * radix;
    }

  private:
    template <bool SHIFT>
    DEVICE void add_square_row(MontgomerySum<M>& sum, int i) const {
        u32 row[N] = {};
        UNROLL for (int j = 0; j < N; j++) {
            if (j > i) row[j] = limb[j] << 1 | (j > i + 1 ? limb[j - 1] >> 31 : 0);
        }
        row[i] = limb[i];
        sum.template add<SHIFT>(row, limb[i], i);
    }

    template <class Row>
    static DEVICE Field montgomery(Row add_row) {
        MontgomerySum<M> sum;
        if constexpr (MontgomerySum<M>::HAS_EXCESS) {
            // The first row's division by 2^32 brings it to the low limb.
            UNROLL for (int j = 0; j < N; j++) sum.odd[j] = M::offset(j);
        }
        UNROLL for (int i = 0; i < N; i++) {
            add_row(sum, i);
            sum.cancel_low_limb();
        }
        Field r;
        sum.finish(r.limb);
        return r;
    }
};

using Fp = Field<BaseModulus>;
using Fr = Field<ScalarModulus>;

// Row ZERO + k is k p, in two's complement.
struct Multiples {
    static constexpr int ZERO = 8;
    Fp rows[2 * ZERO] = {};

    constexpr Multiples() {
        for (int k = 0; k < 2 * ZERO; k++) {
            int64_t sum = 0;
            for (int j = 0; j < Fp::N; j++) {
                rows[k].limb[j] = sum = int64_t(BaseModulus::p(j)) * (k - ZERO) + (sum >> 32);
            }
        }
    }
};

__device__ const Multiples MULTIPLES_OF_P;

// The top limb gives a quotient that is one too small about once in 2^26 times.
template <>
template <int BELOW>
DEVICE Fp Fp::folded() const {
    constexpr u32 TOP = BaseModulus::p(N - 1);
    const u32 row = (limb[N - 1] + (BELOW + 1) * TOP) / (TOP + 1);
    Fp r = less(Fp(MULTIPLES_OF_P.rows[Multiples::ZERO - (BELOW + 1) + row]));
    if (r.limb[N - 1] >= TOP) r = r.reduced();
    return r;
}

template <>
DEVICE Fp Fp::loose_difference(const Fp& b) const {
    Fp five_p;
    u64 sum = 0;
    UNROLL for (int j = 0; j < N; j++) five_p.limb[j] = sum =
        u64(BaseModulus::p(j)) * 5 + (sum >> 32);
    return loose_sum(five_p).less(b);
}

// Fp's products as real calls. Inlined, a point addition outgrows the instruction cache.
__device__ __noinline__ inline Fp times(Fp a, Fp b) { return a * b; }
__device__ __noinline__ inline Fp square(Fp a) { return a.squared(); }
