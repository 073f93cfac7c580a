// Spreads out a witness's stored values, and computes the variables of Poseidon's S-boxes that
// follow from them: after an input x come x^2, x^4 and x^5 + key.
#pragma once

#include "common.cuh"

constexpr u32 SBOX_OUTPUTS = 3;

struct SBox {
    u64 input;  // the place of x among its block's wide values
    u32 key[Fr::N];
};

// The addresses are those that all the blocks' values would start at.
struct Expansion {
    Fr* values;
    const Fr* stored;
    const SBox* sboxes;  // of each block, in order
    u32 sbox_count, stored_each, first, end;
};

// A thread for each stored value in [first, end). None of those may lie where one is written.
KERNEL(256) expand_sboxes(Expansion blocks) {
    const u32 index = blocks.first + thread_index();
    if (index >= blocks.end) return;
    const u32 block = index / blocks.stored_each, within = index % blocks.stored_each;
    const auto stored_input = [&](u32 k) { return u32(blocks.sboxes[k].input) - SBOX_OUTPUTS * k; };
    u32 before = 0;
    for (u32 end = blocks.sbox_count; before < end;) {
        const u32 middle = (before + end) / 2;
        if (stored_input(middle) < within) before = middle + 1;
        else end = middle;
    }

    Fr* const out = blocks.values + index + SBOX_OUTPUTS * (block * blocks.sbox_count + before);
    const Fr x = blocks.stored[index];
    out[0] = x;
    if (before == blocks.sbox_count || stored_input(before) != within) return;
    Fr key;
    UNROLL for (int j = 0; j < Fr::N; j++) key.limb[j] = blocks.sboxes[before].key[j];
    const Fr square = x * x, fourth = square * square;
    out[1] = square;
    out[2] = fourth;
    out[3] = fourth * x + key;
}
