// PTX's carry-flag arithmetic. A `_cc` suffix sets the flag; `addc`, `subc` and `madc` read it.
// ptxas fuses a `mad.lo`/`madc.hi` pair over the same factors into one 32x32+64-bit multiply-add.
#ifndef PROOFD_CARRY_CUH
#define PROOFD_CARRY_CUH

#include <cstdint>

#define CARRY_OP2(name, instruction)                                         \
    __device__ __forceinline__ uint32_t name(uint32_t a, uint32_t b) {       \
        uint32_t r;                                                          \
        asm volatile(instruction " %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); \
        return r;                                                            \
    }

CARRY_OP2(add_cc, "add.cc.u32")
CARRY_OP2(addc_cc, "addc.cc.u32")
CARRY_OP2(addc, "addc.u32")
CARRY_OP2(sub_cc, "sub.cc.u32")
CARRY_OP2(subc_cc, "subc.cc.u32")
CARRY_OP2(subc, "subc.u32")

// Each instruction is a statement of its own. In one statement, `lo` could share a register with a
// factor of the same value, and the second instruction would read what the first has written.
#define CARRY_MAD(instruction, sum) \
    asm volatile(instruction " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))

// (hi, lo) += a * b
__device__ __forceinline__ void mad_wide_cc(uint32_t& lo, uint32_t& hi, uint32_t a, uint32_t b) {
    CARRY_MAD("mad.lo.cc.u32", lo);
    CARRY_MAD("madc.hi.cc.u32", hi);
}

// (hi, lo) += a * b + carry
__device__ __forceinline__ void madc_wide_cc(uint32_t& lo, uint32_t& hi, uint32_t a, uint32_t b) {
    CARRY_MAD("madc.lo.cc.u32", lo);
    CARRY_MAD("madc.hi.cc.u32", hi);
}

// a * b + c. Left to itself, the compiler makes several instructions of it if it knows a sign.
__device__ __forceinline__ int64_t mad_signed(int32_t a, int32_t b, int64_t c) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(c) : "r"(a), "r"(b));
    return c;
}

#endif
