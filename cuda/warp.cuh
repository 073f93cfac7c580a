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

// Lane r names a row of 16 bytes in shared memory. out[m] becomes word q of row 8m + g.
__device__ __forceinline__ void load_rows(uint32_t (&out)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(uint32_t(__cvta_generic_to_shared(row)))
                 : "memory");
}

// D = A B, for a 16 x 32 matrix A and a 32 x 8 matrix B of unsigned bytes. `a` is word q of A's
// rows g and g + 8, then word q + 4 of each. `b` is words q and q + 4 of B's column g. `d` is
// columns 2q and 2q + 1 of D's row g, then of its row g + 8.
__device__ __forceinline__ void multiply_bytes(uint32_t (&d)[4], const uint32_t (&a)[4],
                                               const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, "
        "{%4, %5, %6, %7}, {%8, %9}, {0, 0, 0, 0};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    d[0] = d[1] = d[2] = d[3] = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        asm volatile(
            "mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(b[i / 2]));
    }
#endif
}

#endif
