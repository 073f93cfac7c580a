// The twiddle factors, and the tree that every NTT walks.
//
// Let T[0] = 1, T[2^m] be the primitive 2^(m+2)th root of unity, and T[j + k] = T[j] T[k] when j
// and k share no bit. Node k of a binary tree is a remainder modulo X^(2h) - T[k]^2; its children
// 2k and 2k + 1 are the remainders modulo X^h -+ T[k], so one butterfly (u, v) -> u +- T[k] v
// splits it. Descending from node 0 (X^n - 1) or node 1 (X^n + 1) turns coefficients in natural
// order into values in bit-reversed order, on the domain or on its coset, with no scaling pass.
// Climbing with 1 / T[k] undoes that, times n.
#pragma once

#include "field.cuh"

constexpr u32 LOG_LOW_TWIDDLES = 18;

// T[k], from a table of T[k] for k < 2^18 and then of T[k 2^18].
DEVICE Fr twiddle(const Fr* table, u32 k) {
    constexpr u32 LOW = 1 << LOG_LOW_TWIDDLES;
    const Fr low = table[k % LOW], high = table[LOW + k / LOW];
    return k < LOW ? low : low * high;
}

// 1 / T[k] = -T[mirror(k)] for k > 0: the node at the same depth, counted from the other side.
DEVICE u32 mirror(u32 k) { return k == 0 ? 0 : k ^ (0x7fffffffu >> __clz(k)); }
