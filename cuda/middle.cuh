// The middle of a derivative, over nodes of 256 elements: eight levels down, a product by each
// degree, and eight levels up.
//
// This deep in the tree, a twiddle serves too few butterflies to be kept as a matrix. But a node's
// roots are those of node 0 times one factor θ. So once element i is multiplied by θ^i, every node
// has node 0's twiddles, and four nodes side by side fill the tensor cores for six levels. The last
// two levels are products by prepared constants.
//
// A twist may have any constant factor. With θ^(i - 255/2), the one that undoes it for element i is
// that of element 255 - i, so each is computed once.
#pragma once

#include "ntt.cuh"

constexpr u32 LOG_TWISTED = 8, TWISTED_NODES = 4;

// The twiddles of the last two levels under node 0, and then -1.
struct InnerTwiddles {
    static constexpr u32 MINUS_ONE = 1 << (LOG_TWISTED - 1);
    Planes<Fr, MINUS_ONE + 1> factors;
    Prepared<MINUS_ONE + 1> prepared;
};

__device__ InnerTwiddles INNER_TWIDDLES;

// One block.
KERNEL(256) prepare_inner_twiddles(const Fr* twiddles) {
    const u32 k = threadIdx.x;
    if (k > InnerTwiddles::MINUS_ONE) return;
    const Fr factor = Fr::select(k == InnerTwiddles::MINUS_ONE, -Fr::one(), twiddles[k]);
    INNER_TWIDDLES.factors.set(k, factor);
    INNER_TWIDDLES.prepared.set(k, factor);
}

__device__ __noinline__ inline Fr times_inner_twiddle(Fr x, u32 index) {
    return INNER_TWIDDLES.prepared.product(index, INNER_TWIDDLES.factors.get(index), x);
}

template <bool INVERSE>
DEVICE void inner_butterfly(Fr& u, Fr& v, u32 node) {
    const u32 index = !INVERSE ? node : node == 0 ? InnerTwiddles::MINUS_ONE : mirror(node);
    butterfly<INVERSE>(u, v, [&](const Fr& x) { return times_inner_twiddle(x, index); });
}

// T[k]^power. The angle of T[k] is half a turn times k's bits, reversed behind the point.
DEVICE Fr twiddle_power(const Fr* twiddles, u32 k, int power) {
    const u64 angle = u64(__brev(k)) * u64(int64_t(power));
    const Fr x = twiddle(twiddles, __brev(u32(angle)));
    return Fr::select(angle >> 32 & 1, -x, x);
}

// A block takes four adjacent nodes. In its tile of 64 rows, element i of node t is in row i / 4
// and column 4 (i % 4) + t.
KERNEL(256, 2) twisted_derivative(NttPass pass) {
    constexpr u32 LAST = (1 << LOG_TWISTED) - 1;
    __shared__ TileMemory shared;
    // Element i's twist is the product of entries i % 16 and 16 + i / 16 for its node.
    __shared__ Planes<Fr, 32 * TWISTED_NODES> powers;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, t = lane % TWISTED_NODES;
    const u32 start = (blockIdx.x * TWISTED_NODES + t) << LOG_TWISTED;
    const auto in_tile = [&](u32 i) -> Fr& {
        return shared.warps[i / 32].rows[i / 4 % 8][i % 4 * 4 + t];
    };
    // The element of this thread's result j of the climb.
    const auto element = [&](u32 j) { return 4 * (warp + 8 * (2 * j + lane / 16)) + lane / 4 % 4; };

    Fr values[4];
    UNROLL for (u32 j = 0; j < 4; j++) values[j] = pass.from[start + LAST - element(j)];
    if (threadIdx.x < 32 * TWISTED_NODES) {
        // The twiddle of the node's first element is the square root of θ.
        const int entry = threadIdx.x / TWISTED_NODES;
        const int power = entry < 16 ? 2 * entry - int(LAST) : 32 * (entry - 16);
        const u32 first = (pass.root_node << pass.log_n) + start;
        powers.set(threadIdx.x, twiddle_power(pass.twiddles, first, power));
    }
    UNROLL for (u32 j = 0; j < 4; j++) in_tile(LAST - element(j)) = values[j];
    __syncthreads();
    Fr twists[4];
    ROLLED for (u32 j = 0; j < 4; j++) {
        const u32 i = LAST - element(j);
        const Fr twist =
            powers.get(i % 16 * TWISTED_NODES + t) * powers.get((16 + i / 16) * TWISTED_NODES + t);
        twists[j] = twist;
        in_tile(i) = Fr(in_tile(i)) * twist;
    }
    __syncthreads();

    Spread x[8];
    UNROLL for (u32 j = 0; j < 8; j++) x[j] = Spread::read(shared.warps[j].rows[warp]);
    __syncthreads();
    pass.six_levels<false>(x, values, shared, 0);

    // The warp has eight rows. Each lane takes the four elements that one node has in one of them.
    auto& rows = shared.warps[warp].rows;
    __syncwarp();
    UNROLL for (u32 j = 0; j < 4; j++) rows[2 * j + lane / 16][lane % 16] = values[j];
    __syncwarp();
    const u32 row = 8 * warp + lane / 4;
    const auto own = [&](u32 j) -> Fr& { return in_tile(4 * row + j); };
    ROLLED for (u32 step = 0; step < 6; step++) {
        // Both butterflies of the upper level, then each of the lower level with its way back, and
        // the upper level again.
        const u32 j = step % 2, first = step / 2 == 1 ? 2 * j : j;
        const u32 second = step / 2 == 1 ? first + 1 : first + 2;
        const u32 node = step / 2 == 1 ? 2 * row + j : row;
        Fr u = own(first), v = own(second);
        if (step < 4) inner_butterfly<false>(u, v, node);
        if (step / 2 == 1) {
            u = u.times_word(pass.degree(start + 4 * row + first));
            v = v.times_word(pass.degree(start + 4 * row + second));
        }
        if (step >= 2) inner_butterfly<true>(u, v, node);
        own(first) = u, own(second) = v;
    }
    __syncwarp();

    UNROLL for (u32 j = 0; j < 8; j++) x[j] = Spread::read(rows[j]);
    __syncthreads();
    pass.six_levels<true>(x, values, shared, 0);
    __syncwarp();
    UNROLL for (u32 j = 0; j < 4; j++) rows[2 * j + lane / 16][lane % 16] = values[j];
    ROLLED for (u32 j = 0; j < 4; j++) {
        pass.to[start + element(j)] = Fr(rows[2 * j + lane / 16][lane % 16]) * Fr(twists[j]);
    }
}
