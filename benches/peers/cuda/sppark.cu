// sppark's G1 MSM and NTT for BLS12-381, timed on operands that are already on the GPU.

#include <chrono>
#include <cstdio>

#include <ff/bls12-381.hpp>

#include <ec/jacobian_t.hpp>
#include <ec/xyzz_t.hpp>

// pippenger.cuh instantiates its kernels for these names.
using point_t = jacobian_t<fp_t>;
using bucket_t = xyzz_t<fp_t>;
using affine_t = bucket_t::affine_t;
using scalar_t = fr_t;

#include <msm/pippenger.cuh>
#include <ntt/ntt.cuh>

#ifndef __CUDA_ARCH__

// Fills `ms` with the wall-clock times of `runs` calls of `work`.
template <class Work>
static void measure(const gpu_t& gpu, double* ms, size_t runs, Work work) {
    using clock = std::chrono::steady_clock;
    for (size_t run = 0; run < runs; run++) {
        gpu.sync();
        const clock::time_point start = clock::now();
        work();
        gpu.sync();
        ms[run] = std::chrono::duration<double, std::milli>(clock::now() - start).count();
    }
}

// Times both operations on 2^log scalars; the MSM's points are `table`, repeated as needed.
// Returns false after printing the reason if CUDA fails.
extern "C" bool time_sppark(uint32_t log, const affine_t* table, size_t table_len,
                            const scalar_t* scalars, size_t runs, double* msm_ms, double* ntt_ms,
                            point_t* sum) try {
    const gpu_t& gpu = select_gpu();
    // The MSM takes its scratch space from this pool in every call. Let the pool keep it.
    cudaMemPool_t pool;
    uint64_t keep = UINT64_MAX;
    CUDA_OK(cudaDeviceGetDefaultMemPool(&pool, gpu.cid()));
    CUDA_OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));

    const size_t n = size_t{1} << log;
    dev_ptr_t<affine_t> d_points(n);
    dev_ptr_t<scalar_t> d_scalars(n);
    for (size_t at = 0; at < n; at += table_len)
        gpu.HtoD(d_points.data() + at, table, std::min(table_len, n - at));
    gpu.HtoD(d_scalars.data(), scalars, n);

    msm_t<bucket_t, point_t, affine_t, scalar_t> msm(nullptr, n);
    measure(gpu, msm_ms, runs, [&] {
        const RustError error = msm.invoke(*sum, d_points, n, d_scalars, /* Montgomery */ true);
        if (error.code != 0) throw std::runtime_error(error.message ? error.message : "MSM failed");
    });
    measure(gpu, ntt_ms, runs, [&] {
        NTT::Base_dev_ptr(gpu, d_scalars.data(), log, NTT::InputOutputOrder::NR,
                          NTT::Direction::forward, NTT::Type::standard);
    });
    return true;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return false;
}

#endif
