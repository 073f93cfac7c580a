// Multiplies a warp's scalars by one factor w, on the tensor cores.
//
// The product is linear in a scalar's bytes: it is the sum of each byte times a constant, which is
// w times that byte's weight, modulo r. For sixteen scalars, that is one product of byte matrices,
// which leaves a quarter of each sum with each thread of a group. Such quarters can be added,
// subtracted and multiplied again as they are, so a run of butterflies needs no carry between
// threads and no reduction.
//
// Reducing products of unrelated factors in this way is no faster than Montgomery's method: on an
// H200 a matrix instruction among wide multiply-adds takes as long as three of them.
#pragma once

#include "field.cuh"
#include "warp.cuh"

// A lane's share of a factor's constants, as `multiply_bytes` takes them.
struct FactorShare {
    u32 words[3][4];
};

// Run k of a scalar's bytes is word k of each quarter. The columns are ordered so that thread q of
// a group ends up with the q-th quarter of each sum.
struct FactorMatrix {
    // A lane's word 4i + j is at [i][lane][j].
    alignas(16) u32 planes[3][32][4];

    // A lane's word for a run and a tile. An instruction takes two runs from adjacent registers.
    static DEVICE constexpr int word(int run, int tile) {
        return run < 2 ? 2 * tile + run : 8 + tile;
    }

    DEVICE FactorShare share() const {
        uint4 own[3];
        UNROLL for (int i = 0; i < 3; i++) {
            own[i] = reinterpret_cast<const uint4*>(planes[i])[threadIdx.x % 32];
        }
        FactorShare share;
        UNROLL for (int i = 0; i < 12; i++) {
            const int at = word(i / 4, i % 4);
            const u32 words[] = {own[at / 4].x, own[at / 4].y, own[at / 4].z, own[at / 4].w};
            share.words[i / 4][i % 4] = words[at % 4];
        }
        return share;
    }

    // Writes the constants of quarter q's twelve bytes.
    DEVICE void set_quarter(u32 q, const Fr& factor) {
        Fr weighted = factor.to_integer();
        ROLLED for (u32 i = 0; i < 4 * q; i++) weighted = weighted.times_word(1 << 16);
        ROLLED for (u32 i = 0; i < 12; i++, weighted = weighted.times_word(1 << 8)) {
            // The top byte is the sign, 0 or 255, so its weight is multiplied by this: -1 / 255.
            const Fr sign = {{0x27272728, 0x01010100, 0x4442deda, 0xf6f2b2b9, 0xfc265672,
                              0x99050d2b, 0x6db43365, 0x62a719ef}};
            if (i == 11) weighted = weighted * sign.from_integer();
            UNROLL for (u32 byte = 0; byte < 32; byte++) {
                const u32 lane = byte / 8 * 8 + byte % 2 * 4 + q, at = word(i / 4, byte % 8 / 2);
                reinterpret_cast<uint8_t*>(&planes[at / 4][lane][at % 4])[i % 4] =
                    weighted.limb[byte / 4] >> byte % 4 * 8;
            }
        }
    }
};

// Sixteen scalars in a warp. Thread q of group g has quarter q of scalars g and g + 8: a signed
// number of three words, with the weight 2^(64 q). A product's quarters are below 2^78, and any
// must stay within 2^84 of zero.
struct Spread {
    u32 words[3][2];

    // Of `scalars[0]` to `scalars[15]`.
    static DEVICE Spread read(const Fr* scalars) {
        const uint2* const quarters = reinterpret_cast<const uint2*>(scalars) + threadIdx.x % 32;
        const uint2 first = quarters[0], second = quarters[32];
        return {{{first.x, second.x}, {first.y, second.y}, {0, 0}}};
    }

    // Sets this lane's quarter of its first or its second scalar.
    DEVICE void set_quarter(int which, uint2 quarter) {
        words[0][which] = quarter.x, words[1][which] = quarter.y, words[2][which] = 0;
    }

    DEVICE Spread operator+(const Spread& b) const {
        Spread r;
        UNROLL for (int i = 0; i < 2; i++) {
            r.words[0][i] = add_cc(words[0][i], b.words[0][i]);
            r.words[1][i] = addc_cc(words[1][i], b.words[1][i]);
            r.words[2][i] = addc(words[2][i], b.words[2][i]);
        }
        return r;
    }

    DEVICE Spread operator-(const Spread& b) const {
        Spread r;
        UNROLL for (int i = 0; i < 2; i++) {
            r.words[0][i] = sub_cc(words[0][i], b.words[0][i]);
            r.words[1][i] = subc_cc(words[1][i], b.words[1][i]);
            r.words[2][i] = subc(words[2][i], b.words[2][i]);
        }
        return r;
    }

    // The whole warp calls it, with the same factor. With two RUNS, every third word is zero.
    template <int RUNS = 3>
    DEVICE Spread times(const FactorShare& factor) const {
        u32 columns[4][4];
        multiply_bytes<RUNS>(columns, words, factor.words);
        Spread r;
        UNROLL for (int i = 0; i < 2; i++) {
            // A column is below 2^22, so two of them fit a word. Pair j has the weight 2^(16 j).
            u32 pairs[4];
            UNROLL for (int j = 0; j < 4; j++) pairs[j] =
                columns[j][2 * i] + (columns[j][2 * i + 1] << 8);
            r.words[0][i] = add_cc(pairs[0], pairs[1] << 16);
            r.words[1][i] = addc_cc(pairs[2], __funnelshift_l(pairs[1], pairs[3], 16));
            r.words[2][i] = addc(pairs[3] >> 16, 0);
        }
        return r;
    }
};

// A warp's shared memory, through which the quarters of each scalar come to one lane.
struct Exchange {
    uint4 quarters[4][34];  // padded so that a group's four stores use different banks

    // The whole warp calls it. Its first 16 lanes get the scalars of `first`, and the others those
    // of `second`.
    DEVICE Fr scalar(const Spread& first, const Spread& second) {
        constexpr int N = Fr::N;
        using M = ScalarModulus;
        // With BIAS more in its third word, no quarter is negative. `offset` cancels those modulo
        // r.
        constexpr u32 BIAS = 1 << 20;
        const Fr offset = {{0x0023550a, 0xffdcaaf6, 0x084842f5, 0xa94666e4, 0xa5b6a7f0, 0xbe166ca3,
                            0x0b8edebc, 0x5035d699}};
        const u32 lane = threadIdx.x % 32;
        __syncwarp();
        UNROLL for (int i = 0; i < 4; i++) {
            const auto& words = (i < 2 ? first : second).words;
            quarters[lane % 4][8 * i + lane / 4] = {words[0][i % 2], words[1][i % 2],
                                                    words[2][i % 2] + BIAS, 0};
        }
        __syncwarp();
        // The scalar is even + 2^32 odd + offset, which is below 2^278.
        u32 even[N], odd[N] = {};
        UNROLL for (int q = 0; q < 4; q++) {
            const uint4 quarter = quarters[q][lane];
            even[2 * q] = quarter.x, even[2 * q + 1] = quarter.y, odd[2 * q + 1] = quarter.z;
        }

        // Its top bits give a quotient that is one too small about once in 2^9 times.
        constexpr u32 RECIPROCAL = (1ull << 62) / (M::p(N - 1) + 1);
        const u64 top = (even[N - 1] | u64(odd[N - 1]) << 32) + offset.limb[N - 1];
        const u32 quotient = __umulhi(top >> 22, RECIPROCAL) >> 8;
        // Modulo 2^256, -r is the complement of r plus one. Its second limb is zero.
        mad_wide_cc(even[0], even[1], -M::p(0), quotient);
        UNROLL for (int j = 2; j < N; j += 2)
            madc_wide_cc(even[j], even[j + 1], ~M::p(j), quotient);
        mad_wide_cc(odd[2], odd[3], ~M::p(3), quotient);
        UNROLL for (int j = 4; j < N; j += 2)
            madc_wide_cc(odd[j], odd[j + 1], ~M::p(j + 1), quotient);
        even[2] = add_cc(even[2], odd[1]);
        UNROLL for (int j = 3; j < N; j++) even[j] = addc_cc(even[j], odd[j - 1]);
        Fr r;
        r.limb[0] = add_cc(even[0], offset.limb[0]);
        UNROLL for (int j = 1; j < N; j++) r.limb[j] = addc_cc(even[j], offset.limb[j]);
        if (r.limb[N - 1] >= M::p(N - 1)) r = r.reduced();
        return r;
    }
};
