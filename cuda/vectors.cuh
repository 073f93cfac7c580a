// The element-wise steps between NTTs.
#pragma once

#include "common.cuh"

// `out` may be one of the factors.
KERNEL(256) multiply(Fr* out, const Fr* a, const Fr* b, u32 n) {
    const u32 i = thread_index();
    if (i < n) out[i] = a[i] * b[i];
}

// x = x x_weight + y y_weight
KERNEL(256) combine(Fr* x, Fr x_weight, const Fr* y, Fr y_weight, u32 n) {
    const u32 i = thread_index();
    if (i < n) x[i] = x[i] * x_weight + y[i] * y_weight;
}

KERNEL(256) bit_reverse(Fr* x, u32 log_n) {
    const u32 i = thread_index(), mate = __brev(i) >> (32 - log_n);
    if (i >> log_n != 0 || mate <= i) return;
    const Fr value = x[i];
    x[i] = x[mate];
    x[mate] = value;
}
