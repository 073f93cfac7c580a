// In-place NTTs over Fr.
//
// Let T[0] = 1, T[2^m] be the primitive 2^(m+2)th root of unity, and T[j + k] = T[j] T[k] when j
// and k share no bit. Node k of a binary tree is a remainder modulo X^(2h) - T[k]^2; its children
// 2k and 2k + 1 are the remainders modulo X^h -+ T[k], so one butterfly (u, v) -> u +- T[k] v
// splits it. Descending from node 0 (X^n - 1) or node 1 (X^n + 1) turns coefficients in natural
// order into values in bit-reversed order, on the domain or on its coset, with no scaling pass.
// Climbing with 1 / T[k] undoes that, times n.
//
// Near the root, a twiddle serves whole warps. It is then stored as a matrix, and the tensor cores
// multiply by it.
#pragma once

#include "common.cuh"
#include "tensor.cuh"

constexpr u32 NTT_WARPS = 8, LOG_TILE = 9, LOG_LOW_TWIDDLES = 18;

using TwiddleMatrix = FactorShare[32];

// T[k], from a table of T[k] for k < 2^18 and then of T[k 2^18].
DEVICE Fr twiddle(const Fr* table, u32 k) {
    constexpr u32 LOW = 1 << LOG_LOW_TWIDDLES;
    const Fr low = table[k % LOW], high = table[LOW + k / LOW];
    return k < LOW ? low : low * high;
}

// 1 / T[k] = -T[mirror(k)] for k > 0: the node at the same depth, counted from the other side.
DEVICE u32 mirror(u32 k) { return k == 0 ? 0 : k ^ (0x7fffffffu >> __clz(k)); }

// `times` multiplies by T[k] or, for the inverse, by T[mirror(k)].
template <bool INVERSE, class Times>
DEVICE void butterfly(Fr& u, Fr& v, u32 k, Times times) {
    if (INVERSE) {
        const Fr difference = v - u;
        u = u + v;
        v = times(k == 0 ? -difference : difference);
    } else {
        const Fr product = times(v);
        v = u - product;
        u = u + product;
    }
}

// Elements as two 16-byte planes, so that neighbouring threads use different banks.
template <u32 SIZE>
struct Planes {
    uint4 planes[2][SIZE];

    DEVICE Fr get(u32 i) const {
        Fr x;
        UNROLL for (int p = 0; p < 2; p++) x.set_plane(p, planes[p][i]);
        return x;
    }

    DEVICE void set(u32 i, const Fr& x) {
        UNROLL for (int p = 0; p < 2; p++) planes[p][i] = x.plane(p);
    }
};

// `stages` levels of the tree, from depth `first_stage`. A block takes 2^stages rows of adjacent
// columns, all under one node of that depth.
struct NttPass {
    Fr* data;
    const Fr* twiddles;
    const TwiddleMatrix* matrices;
    u32 log_n, first_stage, stages, root_node;

    DEVICE u32 log_stride() const { return log_n - first_stage - stages; }

    DEVICE u32 node(u32 log_columns) const {
        return (root_node << first_stage) + (blockIdx.x >> (log_stride() - log_columns));
    }

    DEVICE Fr& at(u32 log_columns, u32 row, u32 column) const {
        const u32 first_column = blockIdx.x << log_columns, stride = 1 << log_stride();
        return data[((first_column >> log_stride() << stages) + row) * stride +
                    first_column % stride + column];
    }

    // Any number of stages, with a butterfly a level for each thread.
    template <bool INVERSE>
    DEVICE void by_products() const {
        __shared__ Planes<1 << LOG_TILE> tile, factors;
        const u32 log_tile = min(log_n, LOG_TILE), log_columns = log_tile - stages;
        const u32 t = threadIdx.x, top = node(log_columns), last = stages - 1;
        const auto element = [&](u32 i) -> Fr& {
            return at(log_columns, i >> log_columns, i % (1 << log_columns));
        };

        u32 level = INVERSE ? last : 0, log_half, i;
        const auto place = [&] {
            log_half = log_tile - 1 - level;
            i = (t >> log_half << (log_half + 1)) + t % (1 << log_half);
        };
        place();
        Fr u = element(i), v = element(i + (1 << log_half));

        // The subtree's twiddles, in heap order.
        for (u32 slot = t + 1; slot < 1u << stages; slot += blockDim.x) {
            const u32 depth = 31 - __clz(slot), k = (top << depth) + slot - (1 << depth);
            factors.set(slot, twiddle(twiddles, INVERSE ? mirror(k) : k));
        }
        __syncthreads();

        for (;;) {
            const u32 branch = t >> log_half;
            const Fr factor = factors.get((1 << level) + branch);
            butterfly<INVERSE>(u, v, top | branch, [&](const Fr& x) { return x * factor; });
            if (level == (INVERSE ? 0 : last)) break;
            tile.set(i, u);
            tile.set(i + (1 << log_half), v);
            __syncthreads();
            level = INVERSE ? level - 1 : level + 1;
            place();
            u = tile.get(i);
            v = tile.get(i + (1 << log_half));
        }
        element(i) = u;
        element(i + (1 << log_half)) = v;
    }

    // Three levels under node `top`, on a column's eight elements.
    template <bool INVERSE>
    DEVICE void three_levels(Fr (&x)[8], u32 top, Exchange& exchange) const {
        UNROLL for (int step = 0; step < 3; step++) {
            const int level = INVERSE ? 2 - step : step, half = 4 >> level;
            UNROLL for (int branch = 0; branch < 1 << level; branch++) {
                const u32 k = (top << level) + branch;
                const FactorShare factor = matrices[INVERSE ? mirror(k) : k][threadIdx.x % 32];
                UNROLL for (int i = 2 * half * branch; i < 2 * half * branch + half; i++) {
                    butterfly<INVERSE>(
                        x[i], x[i + half], branch == 0 ? top : 1,
                        [&](const Fr& value) { return times_factor(value, factor, exchange); });
                }
            }
        }
    }

    // Six stages over 64 rows of 32 columns. For the upper three, warp w holds rows w + 8j; for the
    // lower three, rows 8w + j.
    template <bool INVERSE>
    DEVICE void by_matrices() const {
        __shared__ union {
            Exchange exchanges[NTT_WARPS];
            uint4 square[8][8][32];
        } shared;
        const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = node(5);
        const auto element = [&](bool upper, u32 j) -> Fr& {
            return at(5, upper ? warp + 8 * j : 8 * warp + j, lane);
        };
        Fr x[8];
        UNROLL for (int j = 0; j < 8; j++) x[j] = element(!INVERSE, j);
        ROLLED for (bool upper = !INVERSE;; upper = !upper) {
            three_levels<INVERSE>(x, upper ? top : 8 * top + warp, shared.exchanges[warp]);
            if (upper == INVERSE) break;
            UNROLL for (int p = 0; p < 2; p++) {
                __syncthreads();
                UNROLL for (int j = 0; j < 8; j++) shared.square[warp][j][lane] = x[j].plane(p);
                __syncthreads();
                UNROLL for (int j = 0; j < 8; j++) x[j].set_plane(p, shared.square[j][warp][lane]);
            }
            __syncthreads();
        }
        UNROLL for (int j = 0; j < 8; j++) element(INVERSE, j) = x[j];
    }
};

KERNEL(256, 4) ntt_forward(NttPass pass) { pass.by_products<false>(); }
KERNEL(256, 4) ntt_inverse(NttPass pass) { pass.by_products<true>(); }
KERNEL(256, 2) matrix_ntt_forward(NttPass pass) { pass.by_matrices<false>(); }
KERNEL(256, 2) matrix_ntt_inverse(NttPass pass) { pass.by_matrices<true>(); }

// A warp for each k.
KERNEL(32) twiddle_matrices(TwiddleMatrix* matrices, const Fr* twiddles) {
    __shared__ Fr constants[32];
    const u32 k = blockIdx.x, byte = threadIdx.x;
    Fr weight = {}, word = {{0, 1}};
    UNROLL for (u32 j = 0; j < Fr::N; j++) weight.limb[j] = j == byte / 4 ? 1 << 8 * (byte % 4) : 0;
    // `weight` is a plain integer, so the product is one too.
    constants[byte] = twiddle(twiddles, k) * word.from_integer() * weight;
    __syncthreads();
    matrices[k][byte] = FactorShare::of(constants, byte);
}
