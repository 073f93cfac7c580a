// What every kernel file shares.
#pragma once

#include "field.cuh"

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

constexpr u32 NONE = 0xffffffff;

DEVICE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A bit set, with the number of set bits before each word.
struct Mask {
    const u64* words;
    const u32* ranks;

    DEVICE bool test(u32 i) const { return words[i / 64] >> i % 64 & 1; }

    // The number of set bits below i.
    DEVICE u32 rank(u32 i) const {
        return ranks[i / 64] + __popcll(words[i / 64] & ((1ull << i % 64) - 1));
    }
};

// Variable i is values[wide.rank(i)] if it is in `wide`, and otherwise bit i of `ones`.
struct Witness {
    const u64* ones;
    Mask wide;
    const Fr* values;

    DEVICE bool is_one(u32 i) const { return ones[i / 64] >> i % 64 & 1; }
};
