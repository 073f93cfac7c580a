// Inputs on which to time the additions. The formulas never use a curve's equation, so any
// coordinates cost the same as a real point's.
#pragma once

#include "sort.cuh"

constexpr u32 TRIAL_BUCKET_ENTRIES = 64;

// Mixes a counter's bits, with multipliers from the fractions of the golden ratio and of root 2.
DEVICE u32 scrambled(u32 x) {
    x = (x + 1) * 0x9e3779b9;
    x = (x ^ x >> 15) * 0x6a09e667;
    return x ^ x >> 13;
}

KERNEL(256) trial_coordinates(Fp* out, u32 n) {
    const u32 i = thread_index();
    if (i >= n) return;
    Fp coordinate;
    UNROLL for (int j = 0; j < Fp::N; j++) coordinate.limb[j] = scrambled(i * Fp::N + j);
    coordinate.limb[Fp::N - 1] %= BaseModulus::p(Fp::N - 1);
    out[i] = coordinate;
}

// Sorted entries, whose points are scattered as a real pass's are.
KERNEL(256) trial_entries(Entry* out, u32* count, u32 n, u32 points) {
    const u32 i = thread_index();
    if (i == 0) *count = n;
    if (i >= n) return;
    const u32 bits = scrambled(i);
    out[i] = {(bits & ~NEGATE) % points | (bits & NEGATE), i / TRIAL_BUCKET_ENTRIES};
}
