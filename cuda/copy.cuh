// Copies from global to shared memory that go on while the thread computes. A load into registers
// cannot do that well: the compiler moves it to where it is needed.
#ifndef PROOFD_COPY_CUH
#define PROOFD_COPY_CUH

#include <cstdint>

// With `WHOLE_LINES`, the warp's copies fill cache lines, which then need not stay in L1.
template <bool WHOLE_LINES>
__device__ __forceinline__ void start_copy(uint4* to, const uint4* from) {
#if __CUDA_ARCH__ >= 800
    const uint32_t address = __cvta_generic_to_shared(to);
    if (WHOLE_LINES) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from)
                     : "memory");
    }
#else
    *to = *from;
#endif
}

// Waits for this thread's copies.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#endif
