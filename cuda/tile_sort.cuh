// Groups a dense MSM's points by bucket, for less than half the traffic of the radix sort in
// sort.cuh. It relies on scalars that are zero or evenly spread, and reports any that are not.
//
// A list holds the entries of one window for a range of points, grouped by a prefix of their
// buckets. The entries with one prefix are a run, and a table has the end of each run.
//
// 1. `sort_tiles` cuts a tile of scalars into digits, and makes a list of each window's.
// 2. `merge_tiles` joins 2^k of those lists, whose prefixes have k bits. A block takes the runs
//    with one prefix, which together are about as long as a tile, and sorts them by more bits.
// 3. `merge_lists` does the same to all of a window's lists, with the rest of the bits.
//
// A block's entries go after those with lower prefixes, and the tables say how many those are. So
// nothing is counted beforehand, and every block writes one stretch of memory. Runs are short, but
// neighbouring blocks read neighbouring runs, and share the cache's lines.
//
// An entry of a list has 32 bits. From the lowest, they are its point's place in the list's range,
// the bits of the bucket that the next merge sorts by, any for the merge after it, and NEGATE. A
// merge replaces the bits that it has sorted by with the number of the list that the entry was in.
#pragma once

#include "sort.cuh"

// The entries that a block of a merge has room for. It gets a tile's worth on average, and a tenth
// more in the top window, whose digits do not fill their range. That leaves 9 standard deviations.
constexpr u32 MERGED_PER_THREAD = 20, MOST_MERGED = SORT_THREADS * MERGED_PER_THREAD;

// How many bits of each scalar `sort_tiles` keeps: its windows', and the bit below them.
constexpr u32 KEPT_BITS = 80;

// The lists of some windows. A window has room for `n` entries, and `count` lists.
struct Lists {
    u32* entries;
    u32* ends;
    u32 n, count;
    u32 range_bits;  // a list is for 2^range_bits points
    u32 prefix_bits;

    DEVICE u32 first_entry(u32 window, u32 list) const { return window * n + (list << range_bits); }

    DEVICE u32* ends_of(u32 window, u32 list) const {
        return ends + ((window * count + list) << prefix_bits);
    }

    DEVICE u32 length(u32 window, u32 list) const {
        return ends_of(window, list)[(1 << prefix_bits) - 1];
    }
};

// Turns a count for each thread into where its entries start. The whole block calls it.
DEVICE Scan start_cursors(u32 (&cursors)[SORT_THREADS], u32& own_end) {
    __syncthreads();
    const u32 count = cursors[threadIdx.x];
    const Scan scan = scan_block(count);
    cursors[threadIdx.x] = scan.before;
    own_end = scan.before + count;
    __syncthreads();
    return scan;
}

// KEPT_BITS of each of a thread's scalars, in two's complement. Registers hold the first 64,
// and shared memory the rest.
struct KeptBits {
    u32 low[ENTRIES_PER_THREAD], high[ENTRIES_PER_THREAD];
    uint16_t* tops;

    // From the bit below `first_bit` up. As in `window_digits`, s is cut up in Montgomery form, and
    // counts as s - r from 2^254 on.
    DEVICE void set(u32 j, Fr s, u32 first_bit) {
        const u32 is_high = -(s.limb[7] >> 30 & 1);
        Fr modulus;
        UNROLL for (int i = 0; i < Fr::N; i++) modulus.limb[i] = ScalarModulus::p(i) & is_high;
        s = s.less(modulus);
        // Bit k of s is bit k + 32 of these, so that window 0 has a zero below it.
        u32 limbs[20] = {};
        UNROLL for (int i = 0; i < Fr::N; i++) limbs[i + 1] = s.limb[i];
        const u32 from = first_bit + 31;
        UNROLL for (int level = 3; level >= 0; level--) {
            UNROLL for (int i = 0; i < 11; i++) {
                const u32 stays = limbs[i], moves = limbs[i + (1 << level)];
                limbs[i] = from / 32 >> level & 1 ? moves : stays;
            }
        }
        low[j] = __funnelshift_r(limbs[0], limbs[1], from % 32);
        high[j] = __funnelshift_r(limbs[1], limbs[2], from % 32);
        tops[j * SORT_THREADS] = __funnelshift_r(limbs[2], limbs[3], from % 32);
    }

    // Moves on from window `done`.
    DEVICE void drop(u32 j, u32 done, u32 width) {
        const u32 top = u32(tops[j * SORT_THREADS]) >> min(done * width, 16u);
        low[j] = __funnelshift_r(low[j], high[j], width);
        high[j] = __funnelshift_r(high[j], top, width);
    }
};

// A block for each tile. The second merge will sort by the `last_bits` of a bucket's number.
KERNEL(SORT_THREADS, 4) sort_tiles(Lists out, const Fr* scalars, Windows windows, u32 last_bits) {
    __shared__ u32 tile[SORT_TILE], cursors[SORT_THREADS];
    const u32 t = threadIdx.x, low_bits = windows.width - 1 - out.prefix_bits;
    __shared__ uint16_t tops[SORT_TILE];
    KeptBits own;
    own.tops = tops + t;
    UNROLL for (u32 j = 0; j < ENTRIES_PER_THREAD; j++) {
        const u32 i = blockIdx.x * SORT_TILE + j * SORT_THREADS + t;
        const Fr s = scalars[min(i, out.n - 1)];
        own.set(j, Fr::select(i < out.n, s, Fr::zero()), windows.first_bit);
    }
    ROLLED for (u32 window = 0; window < windows.count; window++) {
        cursors[t] = 0;
        __syncthreads();
        UNROLL for (const u32 bits : own.low) {
            const u32 size = SignedDigit(bits, windows.width).size;
            if (size != 0) atomicAdd(&cursors[(size - 1) >> low_bits], 1);
        }
        u32 end;
        const u32 total = start_cursors(cursors, end).total;
        if (t >> out.prefix_bits == 0) out.ends_of(window, blockIdx.x)[t] = end;
        // The compiler cannot tell that this is the same width, so it recodes the digits. Holding
        // them would spill registers.
        const u32 width = windows.width + (total > SORT_TILE);
        UNROLL for (u32 j = 0; j < ENTRIES_PER_THREAD; j++) {
            const SignedDigit digit(own.low[j], width);
            own.drop(j, window, windows.width);
            if (digit.size == 0) continue;
            const u32 bucket = digit.size - 1, low = bucket % (1 << low_bits);
            const u32 keys = low % (1 << last_bits) << out.prefix_bits | low >> last_bits;
            tile[atomicAdd(&cursors[bucket >> low_bits], 1)] =
                ((keys * ENTRIES_PER_THREAD + j) * SORT_THREADS + t) |
                (digit.negative ? NEGATE : 0);
        }
        __syncthreads();
        u32* const list = out.entries + out.first_entry(window, blockIdx.x);
        for (u32 i = t; i < total; i += SORT_THREADS) list[i] = tile[i];
    }
}

// A block's part of a merge, in shared memory.
struct Merge {
    u32 entries[MOST_MERGED];
    // The run that each entry comes from, and in the end, WITH_TAGS, the bits that it was sorted
    // by.
    uint8_t tags[MOST_MERGED];
    u32 sources[SORT_THREADS], cursors[SORT_THREADS];
    // How many entries of the merged lists have lower prefixes.
    u32 earlier;

    // Sorts by `bits` more bits the runs with `prefix` in 2^log_lists lists from `first_list` on.
    // Returns the number of entries, and sorts nothing if that is above MOST_MERGED. The entries
    // whose bits are the thread's index end at `own_end`. Each thread adds `skipped` to `earlier`.
    template <bool WITH_TAGS>
    DEVICE u32 sort(const Lists& from, u32 first_list, u32 log_lists, u32 prefix, u32 bits,
                    u32 skipped, u32& own_end) {
        const u32 t = threadIdx.x, sharers = SORT_THREADS >> log_lists;
        const u32 run = t >> (LOG_SORT_THREADS - log_lists), list = first_list + run;
        const u32 share = t & (sharers - 1);
        u32 start = 0, length = 0;
        if (list < from.count) {
            const u32* const end = from.ends_of(blockIdx.y, list) + prefix;
            start = prefix == 0 ? 0 : end[-1];
            length = *end - start;
        }
        cursors[t] = earlier = 0;
        const bool is_last = share == sharers - 1;
        const auto [before, total] = scan_block(is_last ? length : 0);
        if (total > MOST_MERGED) return total;
        atomicAdd(&earlier, skipped + (is_last ? start : 0));
        sources[run] = from.first_entry(blockIdx.y, list) + start - before;
        for (u32 i = share; i < length; i += sharers) tags[before + i] = run;
        __syncthreads();

        u32 own[MERGED_PER_THREAD], runs[MERGED_PER_THREAD / 4] = {};
        const auto each_own = [&, total = total](auto visit) {
            UNROLL for (u32 j = 0; j < MERGED_PER_THREAD; j++) {
                if (j % 4 == 0 && j * SORT_THREADS >= total) break;
                if (j * SORT_THREADS + t < total) visit(j, j * SORT_THREADS + t);
            }
        };
        const auto key_of = [&](u32 entry) { return (entry >> from.range_bits) % (1 << bits); };
        each_own([&](u32 j, u32 i) {
            runs[j / 4] |= tags[i] << j % 4 * 8;
            own[j] = from.entries[sources[tags[i]] + i];
        });
        each_own([&](u32 j, u32) { atomicAdd(&cursors[key_of(own[j])], 1); });
        start_cursors(cursors, own_end);
        each_own([&](u32 j, u32) {
            const u32 key = key_of(own[j]), place = atomicAdd(&cursors[key], 1);
            entries[place] = own[j] ^ (key ^ uint8_t(runs[j / 4] >> j % 4 * 8)) << from.range_bits;
            if (WITH_TAGS) tags[place] = key;
        });
        __syncthreads();
        return total;
    }
};

// What a tile sort leaves besides its entries.
struct Outcome {
    u32* entry_count;
    // Set if a block has had too many entries. The count is then zero, as in every later pass.
    u32* crowded;
};

// A block for each prefix of `tiles` in each list of `out`, and blockIdx.y is the window.
KERNEL(SORT_THREADS, 4) merge_tiles(Lists out, Lists tiles, Outcome outcome) {
    __shared__ Merge merge;
    const u32 t = threadIdx.x, log_lists = tiles.prefix_bits, bits = out.prefix_bits - log_lists;
    const u32 list = blockIdx.x >> log_lists, prefix = blockIdx.x % (1 << log_lists);
    if (thread_index() == 0) *outcome.entry_count = NONE;
    u32 end;
    const u32 total = merge.sort<false>(tiles, list << log_lists, log_lists, prefix, bits, 0, end);
    u32* const ends = out.ends_of(blockIdx.y, list) + (prefix << bits);
    if (total > MOST_MERGED) {
        *outcome.crowded = true;
        return;
    }
    if (t >> bits == 0) ends[t] = merge.earlier + end;
    u32* const to = out.entries + out.first_entry(blockIdx.y, list) + merge.earlier;
    for (u32 i = t; i < total; i += SORT_THREADS) to[i] = merge.entries[i];
}

// A block for each prefix of `lists`, and blockIdx.y is the window. A bucket's number has `bits`
// more bits.
KERNEL(SORT_THREADS, 4) merge_lists(Entry* out, Lists lists, u32 bits, Outcome outcome) {
    __shared__ Merge merge;
    const u32 t = threadIdx.x;
    u32 skipped = 0, end;
    for (u32 window = 0; window < blockIdx.y && t < lists.count; window++) {
        skipped += lists.length(window, t);
    }
    // After a crowded merge, the tables are not whole. Other blocks may set the flag meanwhile, so
    // this one's threads must agree on it.
    const u32 log_lists = 32 - __clz(lists.count - 1);
    const u32 total = __syncthreads_or(*outcome.crowded)
                          ? NONE
                          : merge.sort<true>(lists, 0, log_lists, blockIdx.x, bits, skipped, end);
    if (total > MOST_MERGED) {
        *outcome.crowded = true;
        if (t == 0) atomicMin(outcome.entry_count, 0);
        return;
    }
    const u32 prefix = blockIdx.y * gridDim.x + blockIdx.x;
    if (t == 0 && prefix + 1 == gridDim.y * gridDim.x) {
        atomicMin(outcome.entry_count, merge.earlier + total);
    }
    for (u32 i = t; i < total; i += SORT_THREADS) {
        out[merge.earlier + i] = {merge.entries[i], prefix << bits | merge.tags[i]};
    }
}
