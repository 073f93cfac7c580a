// The first step of an MSM: which bucket each point goes to. A digit is NONE, or a bucket's number
// with NEGATE set if the point is to be subtracted.
#pragma once

#include "common.cuh"

constexpr u32 NEGATE = 1u << 31, MAX_BATCH = 16;

// `count` windows of `width` bits each, from bit `first_bit` up. Each `per_pass` of them number
// their buckets together.
struct Windows {
    u32 first_bit, width, count, per_pass;
};

// The scalars of one of `sets` MSMs that share their passes, and so their `stride` digits a window.
struct ScalarSet {
    const Fr* scalars;
    const u32* points;
    u32 count, stride, index, sets;
};

// A window's digit by Booth's recoding. The lowest of `bits` is the one below the window.
struct SignedDigit {
    bool negative;
    u32 size;

    DEVICE SignedDigit(u32 bits, u32 width)
        : negative(bits >> width & 1), size(((negative ? ~bits : bits) % (1 << width) + 1) / 2) {}
};

// Signed windows. A scalar s of 2^254 or more becomes r - s with its sign flipped, so it is below
// 2^254. A window's digit is its bits, plus the bit below it, less 2^width if its top bit is set
// (Booth's recoding): it lies in [-2^(width-1), 2^(width-1)] and needs no carry from other windows,
// and windows that cover 255 bits sum to s. Digit d of a pass's window w goes to bucket
// (w sets + index) 2^(width-1) + |d| - 1. Scalars whose entry in `points` is NONE are left out.
//
// Without `points`, the scalars are dense, and their Montgomery form is cut up as it is: the sum
// comes out 2^256 times too large. A witness's are converted, because its small ones have few
// digits.
KERNEL(256)
window_digits(u32* digits, ScalarSet set, Windows windows) {
    const u32 i = thread_index();
    if (i >= set.count) return;
    Fr s = {};
    if (!set.points) s = set.scalars[i];
    else if (set.points[i] != NONE) s = set.scalars[i].to_integer();
    const bool flipped = s.limb[7] >> 30;
    if (flipped) s = -s;
    for (u32 w = 0; w < windows.count; w++) {
        // Bit k of s is bit k + 32 of (s, 0), so that window 0 has a zero below it.
        const u32 from = windows.first_bit + w * windows.width + 31;
        u64 pair = 0;
        UNROLL for (u32 j = 0; j < 8; j++) {
            if (j + 1 == from / 32) pair |= s.limb[j];
            if (j == from / 32) pair |= u64(s.limb[j]) << 32;
        }
        const auto [negative, size] = SignedDigit(pair >> from % 32, windows.width);
        const u32 row = w % windows.per_pass * set.sets + set.index;
        const u32 bucket = (row << (windows.width - 1)) + size - 1;
        digits[w * set.stride + i] = size == 0 ? NONE : bucket | (negative != flipped ? NEGATE : 0);
    }
}

// Makes two rows of each row of 2^bits buckets: one for the `low_bits` of a bucket's number, and
// one for the rest. The `n` digits become those of the first, and are followed by those of the
// second.
KERNEL(256) halve_digits(u32* digits, u32 n, u32 bits, u32 low_bits) {
    const u32 i = thread_index();
    if (i >= n) return;
    const u32 digit = digits[i], row = (digit & ~NEGATE) >> bits, number = digit % (1 << bits);
    const u32 first = (digit & NEGATE) | (2 * row << low_bits), high = number >> low_bits;
    digits[i] = digit == NONE ? NONE : first + number % (1 << low_bits);
    digits[n + i] = digit == NONE || high == 0 ? NONE : first + (1 << low_bits) + high;
}

// The variables in [first, end) that have a point: one each, in order, for those in `used`.
struct Selection {
    Mask used;
    u32 first, end;

    DEVICE u32 point(u32 variable) const { return used.rank(variable) - used.rank(first); }
};

struct Batch {
    const u64* ones[MAX_BATCH];
    u32 count;
};

// A point's bucket is its variable's bit in each witness of a batch, so one addition serves them
// all.
KERNEL(256) pattern_digits(u32* digits, Selection selection, Batch batch) {
    const u32 variable = selection.first + thread_index();
    if (variable >= selection.end || !selection.used.test(variable)) return;
    u32 pattern = 0;
    UNROLL for (u32 k = 0; k < MAX_BATCH; k++) {
        if (k < batch.count) pattern |= u32(batch.ones[k][variable / 64] >> variable % 64 & 1) << k;
    }
    digits[selection.point(variable)] = pattern == 0 ? NONE : pattern;
}

// The point of each wide variable in the selection's range, or NONE. A thread takes 64 variables;
// the range starts on a word and ends on one, or at the last variable.
KERNEL(256) wide_points(u32* points, Selection selection, Mask wide) {
    const u32 word = selection.first / 64 + thread_index();
    if (word >= (selection.end + 63) / 64) return;
    u32* out = points + wide.ranks[word] - wide.ranks[selection.first / 64];
    for (u64 rest = wide.words[word]; rest != 0; rest &= rest - 1) {
        const u32 variable = word * 64 + __ffsll(rest) - 1;
        *out++ = selection.used.test(variable) ? selection.point(variable) : NONE;
    }
}
