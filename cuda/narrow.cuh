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

    DEVICE Fr times(const Fr& x, u32 row, int byte) const {
        if (byte == WIDE_ROW) return x * values[wide.rank(row)];
        const Fr size = x.times_word(byte < 0 ? -byte : byte);
        return Fr::select(byte < 0, -size, size);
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
    pass.six_levels<false>(x, results);
    UNROLL for (u32 j = 0; j < 4; j++) pass.to[pass.result_element(false, j)] = results[j];
}

// The last pass of the climb from `halves` halves, from `root_node` on. It multiplies the whole
// vector's results by `factors`, and adds them to `addends` if there are any. A half that is left
// out counts as zeros.
KERNEL(256, 2) climb_to_narrow(NttPass first_half, u32 halves, NarrowVector factors) {
    const u32 half = 1 << first_half.log_n;
    Fr results[2][4];
    ROLLED for (u32 k = 0; k < halves; k++) {
        const NttPass pass = first_half.sibling(k);
        Spread x[8];
        pass.read_tile<true>(x);
        Fr own[4];
        pass.six_levels<true>(x, own);
        UNROLL for (u32 j = 0; j < 4; j++) results[k][j] = own[j];
        __syncthreads();
    }
    const auto row_of = [&](u32 j, u32 run) {
        return run * half + first_half.result_element(true, j);
    };
    ROLLED for (u32 run = 0; run < 2; run++) {
        int bytes[4];
        Fr addends[4] = {};
        UNROLL for (u32 j = 0; j < 4; j++) bytes[j] = factors.bytes[row_of(j, run)];
        UNROLL for (u32 j = 0; j < 4; j++) {
            if (first_half.addends && bytes[j] != 0)
                addends[j] = first_half.addends[row_of(j, run)];
        }
        UNROLL for (u32 j = 0; j < 4; j++) {
            // The addends are in the results' place, so a row whose factor is zero is left alone.
            if (first_half.addends && bytes[j] == 0) continue;
            Fr y = results[0][j];
            if (halves == 2) y = run == 0 ? y + results[1][j] : y - results[1][j];
            else if (run == 1 && first_half.root_node == 1) y = -y;
            y = factors.times(y, row_of(j, run), bytes[j]);
            if (first_half.addends) y = y + addends[j];
            first_half.to[row_of(j, run)] = y;
        }
    }
}
