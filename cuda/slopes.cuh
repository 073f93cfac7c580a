// Turns the rises and runs of many affine additions into slopes, with one inversion for them all.
//
// A thread begins its additions in one sweep, and multiplies their runs together. The next sweep
// ends them in the opposite order, which undoes that product from its inverse.
#pragma once

#include "factor.cuh"
#include "warp_inverse.cuh"

// Makes the compiler read shared memory again where it would keep the values. An addition that is
// held across a product spills registers, which costs a tenth of an MSM.
DEVICE void reread_memory() { asm volatile("" ::: "memory"); }

template <class F>
struct Slopes;

// An addition's rise is multiplied by the runs that the thread met before it, so the inverse of
// those and its own run turns that into the slope. The four products come in two pairs.
template <>
struct Slopes<Fp> {
    // What waits between the sweeps, for each thread of a block.
    struct Kept {
        Planes<Fp, POINT_THREADS> rise;
    };

    Fp runs = Fp::one(), over_runs = Fp::one();

    // The whole warp calls it between two sweeps.
    DEVICE void invert() {
        over_runs = inverse_in_warp(runs.folded());
        runs = Fp::one();
    }

    // `left` additions follow this one in its sweep, and `last` belongs to the one before it.
    DEVICE void begin(Kept& kept, Kept& /*last*/, u32 /*left*/, const Fp& rise, const Fp& run) {
        const Factor<Fp> earlier_runs(runs);
        kept.rise.set(threadIdx.x, earlier_runs.loose_product(rise));
        runs = earlier_runs.loose_product(run);
    }

    // The slope is below 5.3 p.
    template <class Run>
    DEVICE Fp end(const Kept& kept, u32 /*left*/, Run run) {
        const Factor<Fp> inverse(over_runs);
        over_runs = inverse.loose_product(run());
        reread_memory();
        return inverse.loose_product(kept.rise.get(threadIdx.x));
    }
};

// rise / run = rise conjugate(run) / norm(run), and the norm is in Fp. The two lanes of an element
// take turns with the norms, so that each has its own product, of every other addition's. That
// makes an addition 4,188 wide multiply-adds, where products in Fp2 would make it 4,896. A sweep
// has an even number of additions.
template <>
struct Slopes<Fp2> {
    struct Kept {
        Planes<Fp2, POINT_THREADS> rise;
        // With the first addition of a pair, the lane's norm. With the second, those before it.
        Planes<Fp, POINT_THREADS> norms;
    };

    // The inverses are below 2p.
    Fp norms = Fp::one(), over_norms = Fp::one();
    // For the lane's addition of the pair that is being begun, and of the one that is being ended.
    Fp norm = {}, over_norm = {};

    DEVICE void invert() {
        over_norms = inverse_in_warp(norms);
        norms = Fp::one();
    }

    DEVICE void begin(Kept& kept, Kept& last, u32 left, const Fp2& rise, const Fp2& run) {
        kept.rise.set(threadIdx.x, rise.inlined_product(run.conjugate()));
        norm = Fp::select(left % 2 == threadIdx.x % 2, run.norm(), norm);
        if (left % 2 == 1) return;
        last.norms.set(threadIdx.x, norm);
        kept.norms.set(threadIdx.x, norms);
        norms = norms * norm;
    }

    template <class Run>
    DEVICE Fp2 end(const Kept& kept, u32 left, Run) {
        const Fp product = over_norms.loose_product(kept.norms.get(threadIdx.x));
        if (left % 2 == 1) over_norm = product;
        else over_norms = product;
        // The order has turned, and with it whose turn it is.
        const Fp scale = Fp::select(left % 2 != threadIdx.x % 2, over_norm, Fp2{over_norm}.other());
        return {kept.rise.get(threadIdx.x).own * scale};
    }
};
