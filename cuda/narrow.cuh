// The rows of a circuit that hashes bits, as a byte each, and the ends of a derivative that read
// them. Neither a nor b is then ever a vector of field elements.
//
// Both ends also take the root of the transform, whose twiddle is one. So the passes between them
// work on halves, and a node under the first pass has 1/128 of the vector, which can stay in L2.
#pragma once

#include "ntt.cuh"
#include "r1cs.cuh"

constexpr u32 INSTANCES_PER_THREAD = 6;

// A thread for each of `rows`, in INSTANCES_PER_THREAD instances for each blockIdx.y. The rows have
// only bits, and `integers` has their coefficients.
KERNEL(256)
evaluate_narrow_rows(SparseProduct product, const u32* rows, u32 row_count,
                     const int8_t* integers) {
    if (thread_index() >= row_count) return;
    const u32 row = rows[thread_index()];
    // A thread with instances to spare repeats the last.
    Instance instances[INSTANCES_PER_THREAD];
    UNROLL for (u32 k = 0; k < INSTANCES_PER_THREAD; k++) {
        const u32 index = blockIdx.y * INSTANCES_PER_THREAD + k;
        instances[k] = product.instances[min(index, product.instance_count - 1)];
    }
    int sums[INSTANCES_PER_THREAD] = {};
    for (u32 i = product.starts[row], end = product.starts[row + 1]; i < end; i++) {
        const Term term = product.terms[i];
        const int coefficient = integers[term.coefficient];
        UNROLL for (u32 k = 0; k < INSTANCES_PER_THREAD; k++) {
            const u32 variable = product.variable(instances[k], term);
            sums[k] +=
                coefficient * (product.rest.is_one(variable) - product.base.is_one(variable));
        }
    }
    UNROLL for (u32 k = 0; k < INSTANCES_PER_THREAD; k++) {
        product.out.bytes[instances[k].first_row + row] = sums[k];
    }
}

// Row i has the value bytes[i] or, if that is WIDE_ROW, values[wide.rank(i)].
struct NarrowVector {
    const int8_t* bytes;
    Mask wide;
    const Fr* values;
    const Fr* integers;  // the address of zero, in a table from -254 to 254

    DEVICE Fr get(u32 row, int byte) const {
        return *(byte == WIDE_ROW ? values + wide.rank(row) : integers + byte);
    }

    // Nearly every row is between -2 and 2.
    DEVICE Fr times(const Fr& x, u32 row, int byte) const {
        const u32 size = byte < 0 ? -byte : byte;
        if (size > 2)
            return general_product(x, byte == WIDE_ROW ? values + wide.rank(row) : integers + byte);
        const Fr multiple =
            Fr::select(size > 0, x, Fr::zero()) + Fr::select(size > 1, x, Fr::zero());
        return Fr::select(byte < 0, -multiple, multiple);
    }

  private:
    __device__ __noinline__ static Fr general_product(Fr x, const Fr* factor) {
        return x * *factor;
    }
};

// This lane's quarter of one row plus or minus another.
__device__ __noinline__ inline uint2 wide_quarter(NarrowVector vector, u32 low, u32 high,
                                                  bool subtract) {
    const Fr u = vector.get(low, vector.bytes[low]), v = vector.get(high, vector.bytes[high]);
    const Fr sum = u + Fr::select(subtract, -v, v);
    uint2 quarter = {};
    UNROLL for (u32 q = 0; q < 4; q++) {
        if (q == threadIdx.x % 4) quarter = {sum.limb[2 * q], sum.limb[2 * q + 1]};
    }
    return quarter;
}

// The first pass of the descent into half `pass.root_node`, and with two rows of blocks into the
// next half too.
KERNEL(256, 2) descend_from_narrow(NttPass first_half, NarrowVector from) {
    const NttPass pass = first_half.sibling(blockIdx.y);
    const u32 half = 1 << pass.log_n;
    const int sign = pass.root_node == 0 ? 1 : -1;
    const auto row_of = [&](u32 i) {
        return pass.tile_element(true, i / 2, threadIdx.x % 32 / 4 + i % 2 * 8);
    };
    // All the bytes are asked for before the first is needed.
    int low[16], high[16];
    UNROLL for (u32 i = 0; i < 16; i++) {
        low[i] = from.bytes[row_of(i)], high[i] = from.bytes[half + row_of(i)];
    }
    Spread x[8];
    u32 wide = 0;
    UNROLL for (u32 i = 0; i < 16; i++) {
        const bool is_wide = low[i] == WIDE_ROW || high[i] == WIDE_ROW;
        wide |= is_wide << i;
        const Fr* const sum = from.integers + (is_wide ? 0 : low[i] + sign * high[i]);
        x[i / 2].set_quarter(i % 2, reinterpret_cast<const uint2*>(sum)[threadIdx.x % 4]);
    }
    for (; wide != 0; wide &= wide - 1) {
        const u32 found = __ffsll(wide) - 1, row = row_of(found);
        const uint2 quarter = wide_quarter(from, row, half + row, sign < 0);
        UNROLL for (u32 i = 0; i < 16; i++) {
            if (i == found) x[i / 2].set_quarter(i % 2, quarter);
        }
    }
    __syncwarp();
    Fr results[4];
    __shared__ TileMemory shared;
    pass.six_levels<false>(x, results, shared, pass.root_node);
    UNROLL for (u32 j = 0; j < 4; j++) pass.to[pass.result_element(false, j)] = results[j];
}

// The last pass of the climb from HALVES halves, from `root_node` on. It multiplies the whole
// vector's results by `factors`, and adds them to `addends` if there are any. Those are in the
// results' place. A half that is left out counts as zeros.
template <u32 HALVES>
DEVICE void climb_to_narrow(const NttPass& first_half, const NarrowVector& factors) {
    __shared__ TileMemory shared;
    const u32 half = 1 << first_half.log_n;
    const bool adds = first_half.addends;
    const auto row_of = [&](u32 i) {
        return i % 2 * half + first_half.result_element(true, i / 2);
    };
    u64 bytes = 0;
    UNROLL for (u32 i = 0; i < 8; i++) bytes |= u64(uint8_t(factors.bytes[row_of(i)])) << 8 * i;
    const auto byte = [&](u32 i) { return int8_t(bytes >> 8 * i); };

    Fr results[HALVES][4];
    UNROLL for (u32 k = 0; k < HALVES; k++) {
        const NttPass pass = first_half.sibling(k);
        Spread x[8];
        pass.read_tile<true>(x);
        if (k > 0) __syncthreads();
        pass.six_levels<true>(x, results[k], shared, HALVES == 2 ? k : pass.root_node);
    }
    // The addends are asked for four at a time, before the first is needed.
    UNROLL for (u32 first = 0; first < 8; first += 4) {
        Fr addends[4] = {};
        UNROLL for (u32 i = first; i < first + 4; i++) {
            if (adds && byte(i) != 0) addends[i % 4] = first_half.addends[row_of(i)];
        }
        UNROLL for (u32 i = first; i < first + 4; i++) {
            if (adds && byte(i) == 0) continue;
            Fr y = results[0][i / 2];
            if (HALVES == 2)
                y = i % 2 ? y - results[HALVES - 1][i / 2] : y + results[HALVES - 1][i / 2];
            else if (i % 2 && first_half.root_node == 1) y = -y;
            y = factors.times(y, row_of(i), byte(i));
            if (adds) y = y + addends[i % 4];
            first_half.to[row_of(i)] = y;
        }
    }
}

KERNEL(256, 2) climb_half_to_narrow(NttPass pass, NarrowVector factors) {
    climb_to_narrow<1>(pass, factors);
}
KERNEL(256, 2) climb_whole_to_narrow(NttPass pass, NarrowVector factors) {
    climb_to_narrow<2>(pass, factors);
}
