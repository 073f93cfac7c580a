// Multiplies a warp's 32 scalars by one factor w, on the tensor cores.
//
// The product is linear in the bytes x_k of a scalar: x w = (sum of x_k C_k) / 2^32 (mod r), where
// C_k = w 2^(8k + 32) mod r. For a warp, that sum is one product of byte matrices. It is below
// 2^13 r, so a single Montgomery step finishes: 6 wide multiply-adds do the work of 112.
#pragma once

#include "field.cuh"
#include "warp.cuh"

// A lane's share of the bytes of the C_k, as `multiply_bytes` takes them. The columns are ordered
// so that thread q of a group ends up with the q-th quarter of each sum.
struct alignas(16) FactorShare {
    u32 words[4][2];

    static DEVICE FactorShare of(const Fr (&constants)[32], u32 lane) {
        FactorShare share = {};
        UNROLL for (int j = 0; j < 4; j++) {
            const u32 byte = lane / 8 * 8 + 2 * j + lane / 4 % 2;
            UNROLL for (int i = 0; i < 8; i++) {
                const u32 limb = constants[16 * (i / 4) + 4 * (lane % 4) + i % 4].limb[byte / 4];
                share.words[j][i / 4] |= (limb >> 8 * (byte % 4) & 0xff) << 8 * (i % 4);
            }
        }
        return share;
    }
};

// A warp's shared memory, through which lanes' scalars become a matrix's rows and come back.
struct Exchange {
    uint4 rows[2][32];
    uint4 quarters[4][34];  // padded so that a group's four stores use different banks
};

// The whole warp calls it, with the same factor.
DEVICE Fr times_factor(const Fr& x, const FactorShare& factor, Exchange& shared) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 2; i++) shared.rows[i][lane] = x.plane(i);
    __syncwarp();
    UNROLL for (int half = 0; half < 2; half++) {
        u32 bytes[4], pairs[2][4];
        load_rows(bytes, &shared.rows[lane / 16][16 * half + lane % 16]);
        UNROLL for (int j = 0; j < 4; j++) {
            u32 columns[4];
            multiply_bytes(columns, bytes, factor.words[j]);
            // A column is below 2^21, so two of them fit a word. Pair j has weight 2^(16 j).
            pairs[0][j] = columns[0] + (columns[1] << 8);
            pairs[1][j] = columns[2] + (columns[3] << 8);
        }
        UNROLL for (int row = 0; row < 2; row++) {
            const u32(&pair)[4] = pairs[row];
            uint4 quarter = {add_cc(pair[0], pair[1] << 16), 0, 0, 0};
            quarter.y = addc_cc(pair[2], __funnelshift_l(pair[1], pair[3], 16));
            quarter.z = addc(pair[3] >> 16, 0);
            shared.quarters[lane % 4][16 * half + 8 * row + lane / 4] = quarter;
        }
    }
    __syncwarp();

    // A quarter is two limbs and a third that belongs with the next quarter's first, and is below
    // 2^6. `odd` also takes the offset p - EXCESS, which is p with 0 and 1 for its two low limbs.
    MontgomerySum<ScalarModulus> sum;
    UNROLL for (int q = 0; q < 4; q++) {
        const uint4 quarter = shared.quarters[q][lane];
        sum.even[2 * q] = quarter.x;
        sum.even[2 * q + 1] = quarter.y;
        sum.odd[2 * q] = q == 0 ? 1 : ScalarModulus::p(2 * q + 1);
        sum.odd[2 * q + 1] = quarter.z + (q == 3 ? 0 : ScalarModulus::p(2 * q + 2));
    }
    sum.cancel_low_limb();
    Fr product;
    sum.finish(product.limb);
    return product.reduced();
}
