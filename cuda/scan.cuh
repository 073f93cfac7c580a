// Prefix sums over the threads of a block that sorts.
#pragma once

#include "common.cuh"
#include "warp.cuh"

constexpr u32 LOG_SORT_THREADS = 8, SORT_THREADS = 1 << LOG_SORT_THREADS;

struct Scan {
    u32 before;  // the sum over the block's earlier threads
    u32 total;
};

// The whole block calls it, with a barrier between any two calls.
DEVICE Scan scan_block(u32 own) {
    __shared__ u32 warp_sums[SORT_THREADS / 32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 sum = own;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = from_lane(sum, lane - distance);
        if (lane >= distance) sum += earlier;
    }
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    Scan scan = {sum - own, 0};
    UNROLL for (u32 j = 0; j < SORT_THREADS / 32; j++) {
        scan.before += j < warp ? warp_sums[j] : 0;
        scan.total += warp_sums[j];
    }
    return scan;
}
