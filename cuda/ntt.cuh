// In-place NTTs over Fr, as walks of the tree in twiddles.cuh.
//
// Near the root, a twiddle serves whole warps. It is then stored as a matrix, and the tensor cores
// multiply by it.
#pragma once

#include "common.cuh"
#include "tensor.cuh"
#include "twiddles.cuh"

constexpr u32 NTT_WARPS = 8, LOG_TILE = 9;

using TwiddleMatrix = FactorShare[32];
using Tile = Planes<Fr, 1 << LOG_TILE>;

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

// `stages` levels of the tree, from depth `first_stage`. A block takes 2^stages rows of adjacent
// columns, all under one node of that depth.
struct NttPass {
    const Fr* from;
    Fr* to;  // may be `from`
    // If there are any, a climb multiplies each result by its factor and then adds its addend.
    const Fr *factors, *addends;
    const Fr* twiddles;
    const TwiddleMatrix* matrices;
    u32 log_n, first_stage, stages, root_node;
    u32 log_parts;  // a derivative's vector is part `root_node` of this many

    DEVICE u32 log_stride() const { return log_n - first_stage - stages; }

    DEVICE u32 node(u32 log_columns) const {
        return (root_node << first_stage) + (blockIdx.x >> (log_stride() - log_columns));
    }

    DEVICE u32 at(u32 log_columns, u32 row, u32 column) const {
        const u32 first_column = blockIdx.x << log_columns, stride = 1 << log_stride();
        return ((first_column >> log_stride() << stages) + row) * stride + first_column % stride +
               column;
    }

    DEVICE u32 log_tile() const { return 32 - __clz(blockDim.x); }

    // Where a level's butterfly for this thread has its first element, and with `second` its other.
    DEVICE u32 slot(u32 level, bool second) const {
        const u32 log_half = log_tile() - 1 - level, t = threadIdx.x;
        return ((t >> log_half << 1 | second) << log_half) + t % (1 << log_half);
    }

    // The place in the vector of that element.
    DEVICE u32 place(u32 level, bool second) const {
        const u32 i = slot(level, second), log_columns = log_tile() - stages;
        return at(log_columns, i >> log_columns, i % (1 << log_columns));
    }

    template <bool CLIMB, int COUNT, class Place>
    DEVICE void store(Fr (&x)[COUNT], Place place_of) const {
        if (CLIMB && factors) {
            UNROLL for (int j = 0; j < COUNT; j++) x[j] = x[j] * Fr(factors[place_of(j)]);
        }
        if (CLIMB && addends) {
            UNROLL for (int j = 0; j < COUNT; j++) x[j] = x[j] + Fr(addends[place_of(j)]);
        }
        UNROLL for (int j = 0; j < COUNT; j++) to[place_of(j)] = x[j];
    }

    // Any number of stages, with a butterfly a level for each thread. `u` and `v` come as the first
    // level's elements, and leave as the last one's.
    template <bool INVERSE>
    DEVICE void levels(Fr& u, Fr& v, Tile& tile, Tile& subtree) const {
        const u32 t = threadIdx.x, top = node(log_tile() - stages), last = stages - 1;
        // The subtree's twiddles, in heap order.
        for (u32 i = t + 1; i < 1u << stages; i += blockDim.x) {
            const u32 depth = 31 - __clz(i), k = (top << depth) + i - (1 << depth);
            subtree.set(i, twiddle(twiddles, INVERSE ? mirror(k) : k));
        }
        __syncthreads();

        for (u32 level = INVERSE ? last : 0;;) {
            const u32 branch = t >> (log_tile() - 1 - level);
            const Fr factor = subtree.get((1 << level) + branch);
            butterfly<INVERSE>(u, v, top | branch, [&](const Fr& x) { return x * factor; });
            if (level == (INVERSE ? 0 : last)) break;
            tile.set(slot(level, false), u);
            tile.set(slot(level, true), v);
            __syncthreads();
            level = INVERSE ? level - 1 : level + 1;
            u = tile.get(slot(level, false));
            v = tile.get(slot(level, true));
        }
    }

    // A derivative's descent reads values as if they were coefficients, so place p of the whole
    // vector holds n times the coefficient of degree -reverse(p) modulo n.
    DEVICE u32 degree(u32 place) const {
        return -__brev((root_node << log_n) + place) >> (32 - log_n - log_parts);
    }

    // Descends, climbs, or does both as the middle of a derivative, which multiplies each
    // coefficient by its degree.
    template <bool DESCEND, bool CLIMB>
    DEVICE void by_products() const {
        __shared__ Tile tile, subtree;
        const u32 first = DESCEND ? 0 : stages - 1, last = CLIMB ? 0 : stages - 1;
        Fr u = from[place(first, false)], v = from[place(first, true)];
        if (DESCEND) levels<false>(u, v, tile, subtree);
        if (DESCEND && CLIMB) {
            u = u.times_word(degree(place(stages - 1, false)));
            v = v.times_word(degree(place(stages - 1, true)));
            __syncthreads();
        }
        if (CLIMB) levels<true>(u, v, tile, subtree);
        Fr results[] = {u, v};
        store<CLIMB>(results, [&](u32 j) { return place(last, j); });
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
        const auto element = [&](bool upper, u32 j) {
            return at(5, upper ? warp + 8 * j : 8 * warp + j, lane);
        };
        Fr x[8];
        UNROLL for (int j = 0; j < 8; j++) x[j] = from[element(!INVERSE, j)];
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
        store<INVERSE>(x, [&](u32 j) { return element(INVERSE, j); });
    }
};

KERNEL(256, 4) ntt_forward(NttPass pass) { pass.by_products<true, false>(); }
KERNEL(256, 4) ntt_inverse(NttPass pass) { pass.by_products<false, true>(); }
KERNEL(256, 4) ntt_derivative(NttPass pass) { pass.by_products<true, true>(); }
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
