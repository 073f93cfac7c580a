// Exposes the coordinate fields' operations, so that tests can hold each against blst's.
#pragma once

#include "common.cuh"
#include "fp2.cuh"

template <class F>
struct Probe {
    F a, b, sum, difference, product, square, dot, inverse;

    DEVICE void run() {
        sum = a + b;
        difference = a - b;
        product = a * b;
        square = a.squared();
        dot = F::dot(a, b, b, b);
        inverse = ::inverse(a);
    }
};

KERNEL(128) probe_g1(Probe<Fp>* probes, u32 n) {
    if (thread_index() < n) probes[thread_index()].run();
}

KERNEL(128) probe_g2(Probe<Fp2>* probes, u32 n) {
    if (thread_index() < n) probes[thread_index()].run();
}
