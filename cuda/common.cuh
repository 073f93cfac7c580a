// What every kernel file shares.
#pragma once

#include "field.cuh"

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

constexpr u32 NONE = 0xffffffff;

// The launch bounds of the kernels that work on points: a block's threads, and how many blocks a
// multiprocessor runs at once.
constexpr u32 POINT_THREADS = 128, POINT_BLOCKS = 3;

DEVICE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

DEVICE u32 shared_among(u32 count, u32 parts) { return (count + parts - 1) / parts; }

// The index of a thread, or of the pair that works as one on elements of F.
template <class F>
DEVICE u32 worker_index() {
    return thread_index() / F::LANES;
}

// A struct of coordinates as it lies in memory. Each lane reads and writes its own part of them.
template <class T>
struct Stored {
    using F = typename T::Coordinate;
    static constexpr u32 COUNT = sizeof(T) / sizeof(F);
    Fp parts[COUNT][F::LANES];

    DEVICE F coordinate(u32 i) const { return {parts[i][threadIdx.x % F::LANES]}; }

    DEVICE T get() const {
        T value;
        UNROLL for (u32 i = 0; i < COUNT; i++) reinterpret_cast<F*>(&value)[i] = coordinate(i);
        return value;
    }

    DEVICE void set(const T& value) {
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            parts[i][threadIdx.x % F::LANES] = reinterpret_cast<const Fp*>(&value)[i];
        }
    }
};

// A list of field elements in 16-byte planes, STRIDE apart, so that neighbouring threads use
// neighbouring addresses: different banks of shared memory, or one line of global memory.
template <class F, u32 STRIDE>
struct Planes {
    static constexpr int COUNT = sizeof(F) / sizeof(uint4);
    uint4 planes[COUNT][STRIDE];

    DEVICE F get(u32 i) const {
        F x;
        UNROLL for (int p = 0; p < COUNT; p++) x.set_plane(p, planes[p][i]);
        return x;
    }

    DEVICE void set(u32 i, const F& x) {
        UNROLL for (int p = 0; p < COUNT; p++) planes[p][i] = x.plane(p);
    }
};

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
