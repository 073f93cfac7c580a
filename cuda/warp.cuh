// Instructions that span a warp's lanes.
#ifndef PROOFD_WARP_CUH
#define PROOFD_WARP_CUH

#include <cstdint>

// Swaps `words` between lanes 2k and 2k + 1, which must both call.
template <int N>
__device__ __forceinline__ void swap_with_neighbour(uint32_t (&words)[N]) {
    const uint32_t pair = 3u << (threadIdx.x & 30);
#pragma unroll
    for (int i = 0; i < N; i++) words[i] = __shfl_xor_sync(pair, words[i], 1);
}

// The `word` of another lane, whose number is taken modulo 32. All 32 lanes must call it.
__device__ __forceinline__ uint32_t from_lane(uint32_t word, uint32_t lane) {
    return __shfl_sync(0xffffffff, word, lane);
}

// All 32 lanes must call the matrix instructions. Lane 4g + q is thread q of group g.
//
// D = A B in unsigned bytes, where A has 16 rows of RUNS runs of 16 bytes, and B has four tiles of
// 8 columns. `a[k]` is word q of run k in A's rows g and g + 8, and `b[k][j]` is that in column g
// of tile j. `d[j]` is columns 2q and 2q + 1 of tile j in D's row g, then in its row g + 8.
template <int RUNS>
__device__ __forceinline__ void multiply_bytes(uint32_t (&d)[4][4], const uint32_t (&a)[3][2],
                                               const uint32_t (&b)[3][4]) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
#if __CUDA_ARCH__ >= 800
        asm volatile(
            "mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, "
            "{%4, %5, %6, %7}, {%8, %9}, {0, 0, 0, 0};"
            : "=r"(d[j][0]), "=r"(d[j][1]), "=r"(d[j][2]), "=r"(d[j][3])
            : "r"(a[0][0]), "r"(a[0][1]), "r"(a[1][0]), "r"(a[1][1]), "r"(b[0][j]), "r"(b[1][j]));
        if (RUNS == 3) {
            asm volatile(
                "mma.sync.aligned.m16n8k16.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, "
                "{%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+r"(d[j][0]), "+r"(d[j][1]), "+r"(d[j][2]), "+r"(d[j][3])
                : "r"(a[2][0]), "r"(a[2][1]), "r"(b[2][j]));
        }
#else
        d[j][0] = d[j][1] = d[j][2] = d[j][3] = 0;
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i++) {
            asm volatile(
                "mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+r"(d[j][i % 2 * 2]), "+r"(d[j][i % 2 * 2 + 1])
                : "r"(a[i / 2][i % 2]), "r"(b[i / 2][j]));
        }
#endif
    }
}

#endif
