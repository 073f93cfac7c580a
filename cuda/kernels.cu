// The one translation unit: every kernel that the CUDA back end launches.
#include "buckets.cuh"
#include "keys.cuh"
#include "ntt.cuh"
#include "pairs.cuh"
#include "points.cuh"
#include "probe.cuh"
#include "r1cs.cuh"
#include "vectors.cuh"
