// In-place NTTs over Fr, as walks of the tree in twiddles.cuh.
//
// Near the root, a twiddle serves whole warps. It is then stored as a matrix, and the tensor cores
// multiply by it. Such a pass is bound by latency, since its registers leave each scheduler four
// warps: on an H200 no unit is over 60% busy. It gains nothing from prefetching its tile or its
// matrices, from storing each element in one access, from several tiles to a block, or from having
// its tile in L2.
#pragma once

#include "common.cuh"
#include "prepared.cuh"
#include "tensor.cuh"
#include "twiddles.cuh"

constexpr u32 NTT_WARPS = 8, LOG_TILE = 9;

// A twiddle of a tile's first levels serves sixteen butterflies or more, which repays preparing it.
constexpr u32 PREPARED_LEVELS = 5;

using Tile = Planes<Fr, 1 << LOG_TILE>;

// The twiddles under a tile's node, in heap order. Those of a whole tile's last level serve one
// thread each and are left out, so that a block keeps within 32 KiB of shared memory.
struct Subtree {
    static constexpr u32 KEPT = 1 << (LOG_TILE - 1);
    Planes<Fr, KEPT> twiddles;
    Prepared<1 << PREPARED_LEVELS> prepared;
};

// The shared memory of a pass by matrices.
union TileMemory {
    union {
        Exchange exchange;
        Fr rows[8][16];
    } warps[NTT_WARPS];
    uint2 squares[2][8][8][32];  // they take turns, so that one barrier serves a word
};

// `times` multiplies by T[k] or, for the inverse, by -1 / T[k].
template <bool INVERSE, class T, class Times>
DEVICE void butterfly(T& u, T& v, Times times) {
    if (INVERSE) {
        const T difference = v - u;
        u = u + v;
        v = times(difference);
    } else {
        const T product = times(v);
        v = u - product;
        u = u + product;
    }
}

// Most rows of a circuit that hashes bits have the value 0, 1, -1 or 2, and its padding has 0.
DEVICE Fr times_row_value(const Fr& x, const Fr& value) {
    const Fr minus_one = {{0x00000003, 0xfffffffd, 0xfffb13fc, 0xfb38ec08, 0x1ce5880f, 0x99ad8818,
                           0x7cd877d8, 0x5bc8f5f9}};
    const Fr two = {{0xfffffffc, 0x00000003, 0x00069004, 0xb1096ff4, 0xd9789fea, 0x33189fdf,
                     0x598a0adf, 0x304962b3}};
    if (value.is_zero()) return value;
    if (value == Fr::one()) return x;
    if (value == minus_one) return -x;
    if (value == two) return x + x;
    return x * value;
}

// `stages` levels of the tree, from depth `first_stage`. A block takes 2^stages rows of adjacent
// columns, all under one node of that depth.
struct NttPass {
    const Fr* from;
    Fr* to;  // may be `from`
    // If there are any, a climb multiplies each result by its factor and then adds its addend.
    const Fr *factors, *addends;
    const Fr* twiddles;
    const FactorMatrix* matrices;  // of -1, and then of each T[k]
    const Fr* table;               // of every T[k] that the pass needs, or null
    u32 log_n, first_stage, stages, root_node;
    u32 log_parts;  // a derivative's vector is part `root_node` of this many

    // The same pass on the part that is `k` places further on, in the tree and in the vectors.
    DEVICE NttPass sibling(u32 k) const {
        NttPass pass = *this;
        pass.from += k << log_n, pass.to += k << log_n, pass.root_node += k;
        return pass;
    }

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
        const u32 half = blockDim.x >> level, t = threadIdx.x;
        return t + (t & -half) + second * half;
    }

    // The place in the vector of that element.
    DEVICE u32 place(u32 level, bool second) const {
        const u32 i = slot(level, second), log_columns = log_tile() - stages;
        return at(log_columns, i >> log_columns, i % (1 << log_columns));
    }

    template <bool CLIMB, int COUNT, class Place>
    DEVICE void store(Fr (&x)[COUNT], Place place_of) const {
        if (CLIMB && factors) {
            Fr values[COUNT];
            UNROLL for (int j = 0; j < COUNT; j++) values[j] = factors[place_of(j)];
            UNROLL for (int j = 0; j < COUNT; j++) x[j] = times_row_value(x[j], values[j]);
        }
        if (CLIMB && addends) {
            UNROLL for (int j = 0; j < COUNT; j++) x[j] = x[j] + Fr(addends[place_of(j)]);
        }
        UNROLL for (int j = 0; j < COUNT; j++) to[place_of(j)] = x[j];
    }

    // Any number of stages, with a butterfly a level for each thread. `u` and `v` come as the first
    // level's elements, and leave as the last one's.
    template <bool INVERSE>
    DEVICE void levels(Fr& u, Fr& v, Tile& tile, Subtree& subtree) const {
        const u32 t = threadIdx.x, top = node(log_tile() - stages);
        const auto read_twiddle = [&](u32 i) {
            const u32 depth = 31 - __clz(i), k = (top << depth) + i - (1 << depth);
            const u32 index = INVERSE ? mirror(k) : k;
            Fr factor;
            if (table) factor = table[index];
            else factor = twiddle(twiddles, index);
            if (INVERSE && k == 0) factor = -factor;
            return factor;
        };
        for (u32 i = t; i < min(1u << stages, Subtree::KEPT); i += blockDim.x) {
            if (i == 0) continue;
            const Fr factor = read_twiddle(i);
            subtree.twiddles.set(i, factor);
            if (i >> PREPARED_LEVELS == 0) subtree.prepared.set(i, factor);
        }
        __syncthreads();

        // Each way to multiply has a loop of its own, since a test among the products costs time.
        const int first = INVERSE ? stages - 1 : 0;
        u32 low = slot(first, false), high = slot(first, true);
        const auto step = [&](int level, auto times_twiddle) {
            if (level != first) {
                tile.set(low, u);
                tile.set(high, v);
                __syncthreads();
                u = tile.get(low = slot(level, false));
                v = tile.get(high = slot(level, true));
            }
            const u32 i = (blockDim.x + t) >> (log_tile() - 1 - level);
            butterfly<INVERSE>(u, v, [&](const Fr& x) { return times_twiddle(x, i); });
        };
        const auto steps = [&](int start, int end, auto times_twiddle) {
            end = min(u32(end), stages);
            if (INVERSE) {
                ROLLED for (int level = end; --level >= start;) step(level, times_twiddle);
            } else {
                ROLLED for (int level = start; level < end; level++) step(level, times_twiddle);
            }
        };
        const auto prepared = [&](const Fr& x, u32 i) {
            return subtree.prepared.product(i, subtree.twiddles.get(i), x);
        };
        const auto kept = [&](const Fr& x, u32 i) { return x * subtree.twiddles.get(i); };
        const auto single = [&](const Fr& x, u32 i) { return x * read_twiddle(i); };
        if (INVERSE && stages == LOG_TILE) step(LOG_TILE - 1, single);
        if (!INVERSE) steps(0, PREPARED_LEVELS, prepared);
        steps(PREPARED_LEVELS, LOG_TILE - 1, kept);
        if (INVERSE) steps(0, PREPARED_LEVELS, prepared);
        if (!INVERSE && stages == LOG_TILE) step(LOG_TILE - 1, single);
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
        __shared__ Tile tile;
        __shared__ Subtree subtree;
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

    // Three levels under node `top`, on eight rows. With FRESH, those are as `Spread::read` gave
    // them. With ROOT, `top` is node 0, under which seven of the twelve twiddles are 1.
    template <bool INVERSE, bool FRESH, bool ROOT = false>
    DEVICE void three_levels(Spread (&x)[8], u32 top) const {
        FactorShare factor;
        UNROLL for (int pair = 0; pair < 12; pair++) {
            const int level = INVERSE ? 2 - pair / 4 : pair / 4, half = 4 >> level;
            const int branch = pair % 4 / half, i = 2 * half * branch + pair % half;
            if (ROOT && branch == 0) {
                butterfly<false>(x[i], x[i + half], [](const Spread& value) { return value; });
                continue;
            }
            if (pair % half == 0) {
                const u32 k = (top << level) + branch;
                factor = matrices[INVERSE && k == 0 ? 0 : 1 + (INVERSE ? mirror(k) : k)].share();
            }
            butterfly<INVERSE>(x[i], x[i + half], [&](const Spread& value) {
                return FRESH && !INVERSE && level == 0 ? value.times<2>(factor)
                                                       : value.times(factor);
            });
        }
    }

    // A pass by matrices takes six stages over 64 rows of 16 columns. For the upper three, warp w
    // holds rows w + 8j; for the lower three, rows 8w + j.
    DEVICE u32 tile_element(bool is_upper, u32 j, u32 column) const {
        const u32 warp = threadIdx.x / 32;
        return at(4, is_upper ? warp + 8 * j : 8 * warp + j, column);
    }

    // The place of this thread's result j of `six_levels`.
    DEVICE u32 result_element(bool inverse, u32 j) const {
        return tile_element(inverse, 2 * j + threadIdx.x % 32 / 16, threadIdx.x % 16);
    }

    template <bool INVERSE>
    DEVICE void read_tile(Spread (&x)[8]) const {
        UNROLL for (int j = 0; j < 8; j++) x[j] = Spread::read(from + tile_element(!INVERSE, j, 0));
    }

    // The six levels under node `upper`. `x` has reduced scalars.
    template <bool INVERSE>
    DEVICE void six_levels(Spread (&x)[8], Fr (&results)[4], TileMemory& shared, u32 upper) const {
        const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, lower = 8 * upper + warp;
        if (!INVERSE && upper == 0) three_levels<INVERSE, true, true>(x, 0);
        else three_levels<INVERSE, true>(x, INVERSE ? lower : upper);
        UNROLL for (int k = 0; k < 3; k++) {
            auto& square = shared.squares[k % 2];
            UNROLL for (int j = 0; j < 8; j++) {
                square[warp][j][lane] = {x[j].words[k][0], x[j].words[k][1]};
            }
            __syncthreads();
            UNROLL for (int j = 0; j < 8; j++) {
                const uint2 words = square[j][warp][lane];
                x[j].words[k][0] = words.x, x[j].words[k][1] = words.y;
            }
        }
        __syncthreads();
        if (INVERSE && upper == 0) three_levels<INVERSE, false, true>(x, 0);
        else three_levels<INVERSE, false>(x, INVERSE ? upper : lower);
        UNROLL for (int j = 0; j < 4; j++) {
            results[j] = shared.warps[warp].exchange.scalar(x[2 * j], x[2 * j + 1]);
        }
    }

    template <bool INVERSE>
    DEVICE void by_matrices() const {
        __shared__ TileMemory shared;
        Spread x[8];
        read_tile<INVERSE>(x);
        Fr results[4];
        six_levels<INVERSE>(x, results, shared, node(4));
        store<INVERSE>(results, [&](u32 j) { return result_element(INVERSE, j); });
    }
};

KERNEL(256, 4) ntt_forward(NttPass pass) { pass.by_products<true, false>(); }
KERNEL(256, 4) ntt_inverse(NttPass pass) { pass.by_products<false, true>(); }
KERNEL(256, 4) ntt_derivative(NttPass pass) { pass.by_products<true, true>(); }
KERNEL(256, 2) matrix_ntt_forward(NttPass pass) { pass.by_matrices<false>(); }
KERNEL(256, 2) matrix_ntt_inverse(NttPass pass) { pass.by_matrices<true>(); }

// Four threads for each of `count` matrices.
KERNEL(256) twiddle_matrices(FactorMatrix* matrices, const Fr* twiddles, u32 count) {
    const u32 i = thread_index() / 4;
    if (i >= count) return;
    const Fr factor = Fr::select(i == 0, -Fr::one(), twiddle(twiddles, max(i, 1u) - 1));
    matrices[i].set_quarter(threadIdx.x % 4, factor);
}

KERNEL(256) twiddle_table(Fr* table, const Fr* twiddles, u32 count) {
    const u32 k = thread_index();
    if (k < count) table[k] = twiddle(twiddles, k);
}
