// What the kernels assume of CUDA, for a host compiler. A block's threads are fibers that take
// turns, each running until its next barrier; blocks run one after another.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __shared__ static

struct dim3 {
    uint32_t x, y;
};

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

static dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
// It waits for nobody, so it serves as a barrier only for lanes that are in step.
void end_turn();

using std::max;
using std::min;

inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffsll(uint64_t x) { return __builtin_ffsll(x); }
inline int __clz(uint32_t x) { return x == 0 ? 32 : __builtin_clz(x); }

inline uint32_t __umulhi(uint64_t a, uint64_t b) { return a * b >> 32; }

inline uint32_t __brev(uint32_t x) {
    uint32_t reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = low | uint64_t(high) << 32;
    uint32_t out = 0;
    for (int i = 0; i < 4; i++)
        out |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return out;
}

inline uint32_t __funnelshift_l(uint64_t low, uint64_t high, uint32_t by) {
    return (high << 32 | low) << by >> 32;
}

inline uint32_t __funnelshift_r(uint64_t low, uint64_t high, uint32_t by) {
    return (high << 32 | low) >> by;
}

inline int __syncthreads_or(int holds) {
    static bool any;
    __syncthreads();
    any = false;
    __syncthreads();
    any |= holds != 0;
    __syncthreads();
    return any;
}

// The `value` of each of this warp's lanes. It stays valid until the next call but one.
template <void (*BARRIER)() = __syncwarp, class T>
T* from_lanes(const T& value) {
    static T values[2][1024];
    static bool sides[1024];
    T* const side = values[sides[threadIdx.x] ^= 1];
    side[threadIdx.x] = value;
    BARRIER();
    return side + threadIdx.x / 32 * 32;
}

inline uint32_t atomicAdd(uint32_t* at, uint32_t value) { return (*at += value) - value; }
inline void atomicMin(uint32_t* at, uint32_t value) { *at = min(*at, value); }

// In place of cuda/carry.cuh. No carry chain spans a barrier, so one flag serves every fiber.
#define PROOFD_CARRY_CUH

static uint64_t carry_flag;

__forceinline__ uint32_t flagged(uint64_t wide) {
    carry_flag = wide >> 32 & 1;
    return wide;
}

__forceinline__ uint32_t add_cc(uint64_t a, uint64_t b) { return flagged(a + b); }
__forceinline__ uint32_t addc_cc(uint64_t a, uint64_t b) { return flagged(a + b + carry_flag); }
__forceinline__ uint32_t addc(uint64_t a, uint64_t b) { return a + b + carry_flag; }
__forceinline__ uint32_t sub_cc(uint64_t a, uint64_t b) { return flagged(a - b); }
__forceinline__ uint32_t subc_cc(uint64_t a, uint64_t b) { return flagged(a - b - carry_flag); }
__forceinline__ uint32_t subc(uint64_t a, uint64_t b) { return a - b - carry_flag; }

__forceinline__ void madc_wide_cc(uint32_t& lo, uint32_t& hi, uint64_t a, uint64_t b) {
    // The product leaves room for the carry.
    uint64_t sum;
    carry_flag = __builtin_add_overflow(a * b + carry_flag, lo | uint64_t(hi) << 32, &sum);
    lo = sum;
    hi = sum >> 32;
}

__forceinline__ void mad_wide_cc(uint32_t& lo, uint32_t& hi, uint64_t a, uint64_t b) {
    carry_flag = 0;
    madc_wide_cc(lo, hi, a, b);
}

inline int64_t mad_signed(int32_t a, int32_t b, int64_t c) { return int64_t(a) * b + c; }

// In place of cuda/copy.cuh.
#define PROOFD_COPY_CUH

template <bool>
void start_copy(uint4* to, const uint4* from) {
    *to = *from;
}
inline void await_copies() {}

// In place of cuda/warp.cuh.
#define PROOFD_WARP_CUH

template <int N>
void swap_with_neighbour(uint32_t (&words)[N]) {
    std::array<uint32_t, N> own;
    std::copy_n(words, N, own.begin());
    std::copy_n(from_lanes<end_turn>(own)[threadIdx.x % 32 ^ 1].begin(), N, words);
}

inline uint32_t from_lane(uint32_t word, uint32_t lane) { return from_lanes(word)[lane % 32]; }

// The warp's first lane, which is the first to go on, multiplies for all.
template <int RUNS>
__noinline__ void multiply_bytes(uint32_t (&d)[4][4], const uint32_t (&a)[3][2],
                                 const uint32_t (&b)[3][4]) {
    struct Operands {
        uint32_t (*d)[4];
        const uint32_t (*a)[2], (*b)[4];
    };
    const Operands* const lanes = from_lanes(Operands{d, a, b});
    if (threadIdx.x % 32 != 0) return;
    uint32_t rows[16][4 * RUNS], columns[32][4 * RUNS];
    for (int lane = 0; lane < 32; lane++) {
        for (int k = 0; k < RUNS; k++) {
            const int g = lane / 4, word = 4 * k + lane % 4;
            for (int i = 0; i < 2; i++) rows[8 * i + g][word] = lanes[lane].a[k][i];
            for (int j = 0; j < 4; j++) columns[8 * j + g][word] = lanes[lane].b[k][j];
        }
    }
    // Processors multiply and add 16-bit numbers in one instruction.
    int16_t left[16][16 * RUNS], right[32][16 * RUNS];
    std::copy_n(reinterpret_cast<uint8_t*>(rows), sizeof rows, &left[0][0]);
    std::copy_n(reinterpret_cast<uint8_t*>(columns), sizeof columns, &right[0][0]);
    for (int row = 0; row < 16; row++) {
        for (int column = 0; column < 32; column++) {
            lanes[row % 8 * 4 + column % 8 / 2].d[column / 8][row / 8 * 2 + column % 2] =
                std::inner_product(left[row], left[row] + 16 * RUNS, right[column], 0);
        }
    }
}
