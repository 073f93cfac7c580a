// A radix sort, which groups an MSM's points by bucket however their digits are spread. It takes at
// most eight bits of the bucket's number a level, from the top.
//
// A level takes entries that are grouped by a "parent" prefix of their bucket and groups them by a
// longer one. It counts each prefix, turns the counts into cursors, and moves the entries. A block
// orders its tile in shared memory first, so that it writes whole runs: scattered 8-byte stores
// take several times longer.
#pragma once

#include "digits.cuh"
#include "scan.cuh"

constexpr u32 ENTRIES_PER_THREAD = 16, SORT_TILE = SORT_THREADS * ENTRIES_PER_THREAD;

// A tile counts this many prefixes in shared memory. It holds later ones only where entries are
// sparse, and those go straight to global memory.
constexpr u32 SLOTS = 512;

struct alignas(8) Entry {
    u32 point;  // with NEGATE
    u32 bucket;
};

struct Level {
    // The first level reads `n` digits for each window, which is blockIdx.y. Digit i is for point
    // `points[i]`, or for point i if that is null.
    const u32* digits;
    const u32* points;
    // The others read `*count` entries.
    const Entry* entries;
    const u32* count;
    // For each prefix: its count, then its start, and in the end its end.
    u32* cursors;
    Entry* out;
    u32 n, shift, bits;

    DEVICE u32 prefix(const Entry& entry) const { return entry.bucket >> shift; }

    // Reads this thread's share of the tile, with NONE for no entry, and returns the lowest prefix
    // that the tile may hold.
    DEVICE u32 read(Entry (&own)[ENTRIES_PER_THREAD]) const {
        const u32 start = blockIdx.x * SORT_TILE, end = digits ? n : *count;
        UNROLL for (u32 j = 0; j < ENTRIES_PER_THREAD; j++) {
            const u32 i = start + j * SORT_THREADS + threadIdx.x;
            own[j] = {0, NONE};
            if (i >= end) continue;
            if (digits) {
                const u32 digit = digits[blockIdx.y * n + i];
                own[j] = {(points ? points[i] : i) | (digit & NEGATE),
                          digit == NONE ? NONE : digit & ~NEGATE};
            } else {
                own[j] = entries[i];
            }
        }
        return digits || start >= end ? 0 : prefix(entries[start]) >> bits << bits;
    }
};

// The cursors start at zero.
KERNEL(SORT_THREADS) count_prefixes(Level level) {
    __shared__ u32 counts[SLOTS];
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += SORT_THREADS) counts[slot] = 0;
    Entry own[ENTRIES_PER_THREAD];
    const u32 first = level.read(own);
    __syncthreads();
    UNROLL for (const Entry& entry : own) {
        if (entry.bucket == NONE) continue;
        const u32 slot = level.prefix(entry) - first;
        if (slot < SLOTS) atomicAdd(&counts[slot], 1);
        else atomicAdd(&level.cursors[first + slot], 1);
    }
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += SORT_THREADS) {
        if (counts[slot] != 0) atomicAdd(&level.cursors[first + slot], counts[slot]);
    }
}

// A block for each parent turns its children's counts into their starts.
KERNEL(SORT_THREADS) place_prefixes(Level level, const u32* parent_ends) {
    const bool live = threadIdx.x >> level.bits == 0;
    u32* const cursor = level.cursors + (blockIdx.x << level.bits) + threadIdx.x;
    const u32 before = scan_block(live ? *cursor : 0).before;
    if (live) *cursor = before + (blockIdx.x == 0 ? 0 : parent_ends[blockIdx.x - 1]);
}

KERNEL(SORT_THREADS, 4) move_entries(Level level) {
    constexpr u32 EACH = SLOTS / SORT_THREADS;
    __shared__ Entry tile[SORT_TILE];
    __shared__ u32 starts[SLOTS], to_global[SLOTS];
    const u32 t = threadIdx.x;
    UNROLL for (u32 j = 0; j < EACH; j++) starts[t * EACH + j] = 0;
    Entry own[ENTRIES_PER_THREAD];
    const u32 first = level.read(own);
    __syncthreads();

    u32 rank[ENTRIES_PER_THREAD];
    UNROLL for (u32 j = 0; j < ENTRIES_PER_THREAD; j++) {
        rank[j] = NONE;
        if (own[j].bucket == NONE) continue;
        const u32 slot = level.prefix(own[j]) - first;
        if (slot < SLOTS) rank[j] = atomicAdd(&starts[slot], 1);
        else level.out[atomicAdd(&level.cursors[first + slot], 1)] = own[j];
    }
    __syncthreads();

    u32 count[EACH], global[EACH], sum = 0;
    UNROLL for (u32 j = 0; j < EACH; j++) {
        sum += count[j] = starts[t * EACH + j];
        global[j] = count[j] == 0 ? 0 : atomicAdd(&level.cursors[first + t * EACH + j], count[j]);
    }
    auto [start, total] = scan_block(sum);
    UNROLL for (u32 j = 0; j < EACH; j++) {
        starts[t * EACH + j] = start;
        to_global[t * EACH + j] = global[j] - start;
        start += count[j];
    }
    __syncthreads();

    UNROLL for (u32 j = 0; j < ENTRIES_PER_THREAD; j++) {
        if (rank[j] != NONE) tile[starts[level.prefix(own[j]) - first] + rank[j]] = own[j];
    }
    __syncthreads();
    for (u32 i = t; i < total; i += SORT_THREADS) {
        level.out[to_global[level.prefix(tile[i]) - first] + i] = tile[i];
    }
}
