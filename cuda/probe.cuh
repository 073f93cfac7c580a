// Exposes the coordinate fields' operations, so that tests can hold each against blst's.
#pragma once

#include "common.cuh"
#include "fp2.cuh"

template <class F>
struct Probe {
    using Coordinate = F;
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

template <class F>
DEVICE void probe(Stored<Probe<F>>* probes, u32 n) {
    const u32 i = worker_index<F>();
    if (i >= n) return;
    Probe<F> one = probes[i].get();
    one.run();
    probes[i].set(one);
}

KERNEL(POINT_THREADS) probe_g1(Stored<Probe<Fp>>* probes, u32 n) { probe(probes, n); }
KERNEL(POINT_THREADS) probe_g2(Stored<Probe<Fp2>>* probes, u32 n) { probe(probes, n); }
