// Groups an MSM's points by bucket, in two counting passes: into bins by the bucket's high bits,
// then each bin by the rest. Both count in shared memory and write to few enough places at once
// for the L2 cache to merge the stores; a one-pass scatter would rewrite a DRAM sector per entry.
#pragma once

#include "digits.cuh"

constexpr u32 SORT_THREADS = 512, MAX_BINS = 2048, DIGITS_PER_THREAD = 32;

struct alignas(8) Entry {
    u32 point;  // with NEGATE
    u32 bucket;
};

// Replaces MAX_BINS counts with the sum of those before each. The whole block calls it.
DEVICE void exclusive_scan(u32* counts) {
    constexpr u32 EACH = MAX_BINS / SORT_THREADS;
    __shared__ u32 sums[2][SORT_THREADS];
    const u32 t = threadIdx.x;
    u32 own = 0;
    UNROLL for (u32 j = 0; j < EACH; j++) own += counts[t * EACH + j];
    u32 total = own;
    for (u32 reach = 1, side = 0; reach < SORT_THREADS; reach *= 2, side ^= 1) {
        sums[side][t] = total;
        __syncthreads();
        if (t >= reach) total += sums[side][t - reach];
    }
    total -= own;
    UNROLL for (u32 j = 0; j < EACH; j++) {
        const u32 count = counts[t * EACH + j];
        counts[t * EACH + j] = total;
        total += count;
    }
    __syncthreads();
}

#define FOR_EACH_BIN(bin) for (u32 bin = threadIdx.x; bin < MAX_BINS; bin += SORT_THREADS)

// `n` digits for each window; blockIdx.y is the window and blockIdx.x a tile of it.
struct Digits {
    const u32* digits;
    u32 n, fine_bits;

    DEVICE u32 position(u32 j) const {
        return (blockIdx.x * DIGITS_PER_THREAD + j) * SORT_THREADS + threadIdx.x;
    }

    DEVICE u32 bin(u32 digit) const { return (digit & ~NEGATE) >> fine_bits; }

    // Reads this thread's digits and counts the block's by bin.
    DEVICE void count(u32 (&own)[DIGITS_PER_THREAD], u32* counts) const {
        FOR_EACH_BIN(b) counts[b] = 0;
        UNROLL for (u32 j = 0; j < DIGITS_PER_THREAD; j++) {
            own[j] = position(j) < n ? digits[blockIdx.y * n + position(j)] : NONE;
        }
        __syncthreads();
        UNROLL for (u32 j = 0; j < DIGITS_PER_THREAD; j++) {
            if (own[j] != NONE) atomicAdd(&counts[bin(own[j])], 1);
        }
        __syncthreads();
    }
};

// `sizes` starts at zero.
KERNEL(SORT_THREADS) count_bins(u32* sizes, Digits digits) {
    __shared__ u32 counts[MAX_BINS];
    u32 own[DIGITS_PER_THREAD];
    digits.count(own, counts);
    FOR_EACH_BIN(b) if (counts[b] != 0) atomicAdd(&sizes[b], counts[b]);
}

// One block turns each bin's size into its start.
KERNEL(SORT_THREADS) place_bins(u32* cursors) { exclusive_scan(cursors); }

// Moves each cursor from its bin's start to its end, so the last is the number of entries.
// Digit i is for point `points[i]`, or point i if that is null.
KERNEL(SORT_THREADS, 2) fill_bins(Entry* binned, u32* cursors, Digits digits, const u32* points) {
    __shared__ u32 next[MAX_BINS];
    u32 own[DIGITS_PER_THREAD];
    digits.count(own, next);
    FOR_EACH_BIN(b) if (next[b] != 0) next[b] = atomicAdd(&cursors[b], next[b]);
    __syncthreads();
    UNROLL for (u32 j = 0; j < DIGITS_PER_THREAD; j++) {
        if (own[j] == NONE) continue;
        const u32 point = points ? points[digits.position(j)] : digits.position(j);
        binned[atomicAdd(&next[digits.bin(own[j])], 1)] = {point | (own[j] & NEGATE), own[j] & ~NEGATE};
    }
}

// A block for each bin. `fine_bits` is at most log2 MAX_BINS.
KERNEL(SORT_THREADS) sort_bins(Entry* __restrict__ sorted, const Entry* __restrict__ binned, const u32* ends, u32 fine_bits) {
    __shared__ u32 next[MAX_BINS];
    const u32 start = blockIdx.x == 0 ? 0 : ends[blockIdx.x - 1], end = ends[blockIdx.x];
    const u32 fine = (1 << fine_bits) - 1;
    FOR_EACH_BIN(b) next[b] = 0;
    __syncthreads();
    _Pragma("unroll 8") for (u32 i = start + threadIdx.x; i < end; i += SORT_THREADS) {
        atomicAdd(&next[binned[i].bucket & fine], 1);
    }
    __syncthreads();
    exclusive_scan(next);
    _Pragma("unroll 8") for (u32 i = start + threadIdx.x; i < end; i += SORT_THREADS) {
        const Entry entry = binned[i];
        sorted[start + atomicAdd(&next[entry.bucket & fine], 1)] = entry;
    }
}
