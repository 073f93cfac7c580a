// In-place NTTs over Fr, and the element-wise steps between them.
//
// Let T[0] = 1, T[2^m] be the primitive 2^(m+2)th root of unity, and T[j + k] = T[j] T[k] when j
// and k share no bit. Node k of a binary tree is a remainder modulo X^(2h) - T[k]^2; its children
// 2k and 2k + 1 are the remainders modulo X^h -+ T[k], so one butterfly (u, v) -> u +- T[k] v
// splits it. Descending from node 0 (X^n - 1) or node 1 (X^n + 1) turns coefficients in natural
// order into values in bit-reversed order, on the domain or on its coset, with no scaling pass.
// Climbing with 1 / T[k] undoes that, times n. Cost: n (log2 n / 2 + 1) multiplications at most.
#pragma once

#include "common.cuh"

constexpr u32 LOG_TILE = 9, LOG_LOW_TWIDDLES = 18;

// A tile's elements, as two 16-byte planes so that neighbouring threads use different banks.
struct Tile {
    uint4 low[1 << LOG_TILE], high[1 << LOG_TILE];

    DEVICE Fr get(u32 i) const {
        const uint4 a = low[i], b = high[i];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }

    DEVICE void set(u32 i, const Fr& v) {
        low[i] = {v.limb[0], v.limb[1], v.limb[2], v.limb[3]};
        high[i] = {v.limb[4], v.limb[5], v.limb[6], v.limb[7]};
    }
};

// `stages` levels of the tree, from depth `first_stage`. A block holds 2^stages rows of adjacent
// columns; a thread does one butterfly a level.
struct NttPass {
    Fr* data;
    const Fr* twiddles;  // T[k] for k < 2^18, then T[k 2^18]; inverted for an inverse pass
    u32 log_n, first_stage, stages, root_node;

    DEVICE Fr twiddle(u32 k) const {
        const Fr low = twiddles[k % (1 << LOG_LOW_TWIDDLES)];
        const u32 high = k >> LOG_LOW_TWIDDLES;
        return high == 0 ? low : low * twiddles[(1 << LOG_LOW_TWIDDLES) + high];
    }

    template <bool INVERSE>
    DEVICE void run() const {
        __shared__ Tile tile, factors;
        const u32 t = threadIdx.x, log_tile = min(log_n, LOG_TILE), log_columns = log_tile - stages;
        const u32 log_stride = log_n - first_stage - stages, log_tiles = log_stride - log_columns;
        const u32 group = blockIdx.x >> log_tiles, node = (root_node << first_stage) + group;
        Fr* const base = data + (group << (log_n - first_stage)) +
                         (blockIdx.x % (1 << log_tiles) << log_columns);
        const auto address = [&](u32 i) {
            return base + (i >> log_columns << log_stride) + i % (1 << log_columns);
        };
        const auto butterfly_at = [&](u32 level) {
            const u32 log_half = log_tile - 1 - level;
            return (t >> log_half << (log_half + 1)) + t % (1 << log_half);
        };

        u32 level = INVERSE ? stages - 1 : 0, i = butterfly_at(level);
        u32 half = 1 << (log_tile - 1 - level);
        Fr u = *address(i), v = *address(i + half);

        // The subtree's twiddles, in heap order.
        for (u32 k = t + 1; k < 1u << stages; k += blockDim.x) {
            const u32 depth = 31 - __clz(k);
            factors.set(k, twiddle((node << depth) + k - (1 << depth)));
        }
        __syncthreads();

        for (u32 step = 1;; step++) {
            const u32 branch = t >> (log_tile - 1 - level);
            const bool trivial = (node | branch) == 0;
            if (!INVERSE && !trivial) v = v * factors.get((1 << level) + branch);
            const Fr sum = u + v;
            v = u - v;
            u = sum;
            if (INVERSE && !trivial) v = v * factors.get((1 << level) + branch);
            if (step == stages) break;

            tile.set(i, u);
            tile.set(i + half, v);
            __syncthreads();
            level = INVERSE ? level - 1 : level + 1;
            i = butterfly_at(level);
            half = 1 << (log_tile - 1 - level);
            u = tile.get(i);
            v = tile.get(i + half);
        }
        *address(i) = u;
        *address(i + half) = v;
    }
};

KERNEL(256, 4) ntt_forward(NttPass pass) { pass.run<false>(); }
KERNEL(256, 4) ntt_inverse(NttPass pass) { pass.run<true>(); }

// `out` may be one of the factors.
KERNEL(256) multiply(Fr* out, const Fr* a, const Fr* b, u32 n) {
    const u32 i = thread_index();
    if (i < n) out[i] = a[i] * b[i];
}

// x = x x_weight + y y_weight
KERNEL(256) combine(Fr* x, Fr x_weight, const Fr* y, Fr y_weight, u32 n) {
    const u32 i = thread_index();
    if (i < n) x[i] = x[i] * x_weight + y[i] * y_weight;
}
