// Sums sorted entries into buckets, and buckets into one point for each bit of a bucket's number.
//
// Threads take equal stretches of the entries, so any spread of scalars costs the same. The thread
// in whose stretch a bucket starts writes that bucket. A thread that starts inside a bucket leaves
// that part as a carry, and `merge_carries` treats the carries as a shorter list of the same kind.
// In G2, a pair of lanes stands for each of these threads.
#pragma once

#include "bucket_sum.cuh"
#include "gathered.cuh"
#include "sort.cuh"

constexpr u32 CARRIES_PER_THREAD = 4;

// How many blocks of `accumulate` a multiprocessor runs at once. Two have the registers to load the
// next point during an addition, on any card. Three that gather through shared memory spill, and on
// an H200 take 4 to 12% longer. A prefetch instruction in the load's place doubles the traffic.
constexpr u32 ACCUMULATE_BLOCKS = 2;

template <class F>
using Bucket = Stored<Xyzz<F>>;

template <class F>
struct Carries {
    Bucket<F>* points;
    u32* buckets;  // NONE where a thread carried nothing
    u32 count;
};

// The buckets start empty. There is a thread for each of `carries`.
template <class F>
DEVICE void accumulate(Bucket<F>* buckets, Carries<F> carries, const Entry* entries,
                       const u32* entry_count, Points<F> points) {
    const u32 t = worker_index<F>();
    if (t >= carries.count) return;
    const u32 stretch = shared_among(*entry_count, carries.count);
    const u32 start = t * stretch, end = min(start + stretch, *entry_count);
    const auto entry_at = [&](u32 i) { return i < end ? entries[i] : Entry{NONE, NONE}; };
    Entry entry = entry_at(start), next = entry_at(start + 1);
    bool continues = start < end && start > 0 && entries[start - 1].bucket == entry.bucket;
    carries.buckets[t] = continues ? entry.bucket : NONE;
    if (start >= end) return;

    Affine<F> ahead = points[entry.point & ~NEGATE].get();
    BucketSum<F> sum;
    for (u32 i = start; i < end; i++) {
        const Affine<F> point = {ahead.x, F::select(entry.point & NEGATE, -ahead.y, ahead.y)};
        ahead = points[next.point == NONE ? 0 : next.point & ~NEGATE].get();
        // The next turn's load would otherwise wait for its entry.
        const Entry after_next = entry_at(i + 2);
        sum.add(point);
        if (next.bucket != entry.bucket) {
            (continues ? carries.points[t] : buckets[entry.bucket]).set(sum.point());
            continues = false;
            sum = {};
        }
        entry = next;
        next = after_next;
    }
}

// There is a thread for each of `next`. A lone thread carries nothing further.
template <class F>
DEVICE void merge_carries(Bucket<F>* buckets, Carries<F> next, Carries<F> carries) {
    const u32 t = worker_index<F>();
    if (t >= next.count) return;
    const u32 start = t * CARRIES_PER_THREAD, end = min(start + CARRIES_PER_THREAD, carries.count);
    const u32 first = carries.buckets[start];
    const u32 continued = start > 0 && carries.buckets[start - 1] == first ? first : NONE;
    next.buckets[t] = continued;
    if (continued != NONE) next.points[t].set(Xyzz<F>::infinity());
    for (u32 i = start; i < end; i++) {
        const u32 bucket = carries.buckets[i];
        if (bucket == NONE) continue;
        Bucket<F>* out = bucket == continued ? next.points + t : buckets + bucket;
        Xyzz<F> sum = out->get();
        sum.add(carries.points[i].get());
        out->set(sum);
    }
}

// One of the `bits` steps, with `log_half` falling to 0, that reduce each row's 2^bits buckets.
// A step adds the upper half of the buckets onto the lower and leaves the upper half, whose sum
// belongs to bit `log_half`, to be halved in its turn. In the end bucket 2^k holds the sum of the
// buckets with bit k in their number and bucket 0 the sum of all: 2 additions a bucket, `bits`
// deep.
template <class F>
DEVICE void fold(Bucket<F>* buckets, u32 rows, u32 bits, u32 log_half) {
    const u32 t = worker_index<F>(), regions = bits - log_half;
    const u32 row = (t >> log_half) / regions, region = (t >> log_half) % regions;
    if (row >= rows) return;
    Bucket<F>* low = buckets + (row << bits) + (region == 0 ? 0 : 1 << (log_half + region)) +
                     t % (1 << log_half);
    Xyzz<F> sum = low->get();
    sum.add(low[1 << log_half].get());
    low->set(sum);
}

// For each row: the sums for bits 0 to bits - 1, then the sum of all. Rows were folded with
// `folded_bits`, which is fewer after `halve_digits`.
template <class F>
DEVICE void gather(Stored<Jacobian<F>>* out, const Bucket<F>* buckets, u32 rows, u32 bits,
                   u32 folded_bits) {
    const u32 t = worker_index<F>(), row = t / (bits + 1), bit = t % (bits + 1);
    if (row >= rows) return;
    u32 bucket = row * shared_among(bits, folded_bits) << folded_bits;
    if (bit < bits) bucket += (bit / folded_bits << folded_bits) + (1 << bit % folded_bits);
    out[t].set(buckets[bucket].get().to_jacobian());
}

#define BUCKET_KERNELS(group, F)                                                           \
    KERNEL(POINT_THREADS, ACCUMULATE_BLOCKS)                                               \
    accumulate_##group(Bucket<F>* buckets, Carries<F> carries, const Entry* entries,       \
                       const u32* entry_count, Points<F> points) {                         \
        accumulate(buckets, carries, entries, entry_count, points);                        \
    }                                                                                      \
    KERNEL(POINT_THREADS)                                                                  \
    merge_carries_##group(Bucket<F>* buckets, Carries<F> next, Carries<F> carries) {       \
        merge_carries(buckets, next, carries);                                             \
    }                                                                                      \
    KERNEL(POINT_THREADS, POINT_BLOCKS)                                                    \
    fold_##group(Bucket<F>* buckets, u32 rows, u32 bits, u32 log_half) {                   \
        fold(buckets, rows, bits, log_half);                                               \
    }                                                                                      \
    KERNEL(POINT_THREADS)                                                                  \
    gather_##group(Stored<Jacobian<F>>* out, const Bucket<F>* buckets, u32 rows, u32 bits, \
                   u32 folded_bits) {                                                      \
        gather(out, buckets, rows, bits, folded_bits);                                     \
    }

BUCKET_KERNELS(g1, Fp)
BUCKET_KERNELS(g2, Fp2)
