// The part of hip_runtime.h that is for clang's AMD back end, with none of ROCm's device libraries.
// What it builds is measured and never run.

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __launch_bounds__(threads, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads) __VA_OPT__(, amdgpu_waves_per_eu(__VA_ARGS__))))

namespace chip {
struct Index { unsigned x, y, z; };
}
#define EACH_AXIS(builtin) (chip::Index{builtin##_x(), builtin##_y(), builtin##_z()})
#define threadIdx EACH_AXIS(__builtin_amdgcn_workitem_id)
#define blockIdx EACH_AXIS(__builtin_amdgcn_workgroup_id)
#define blockDim EACH_AXIS(__builtin_amdgcn_workgroup_size)
#define BLOCKS_ALONG(axis) __builtin_amdgcn_grid_size_##axis() / __builtin_amdgcn_workgroup_size_##axis()
#define gridDim (chip::Index{BLOCKS_ALONG(x), BLOCKS_ALONG(y), BLOCKS_ALONG(z)})

#define ON_CHIP __device__ __forceinline__

ON_CHIP unsigned __lane_id() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); }
ON_CHIP int word_in_lane(int word, int lane, int) { return __builtin_amdgcn_ds_bpermute(lane << 2, word); }
ON_CHIP unsigned long long lanes_voting(bool vote, int) { return __builtin_amdgcn_ballot_w64(vote); }

ON_CHIP void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

ON_CHIP void* memcpy(void* to, const void* from, size_t size) { return __builtin_memcpy(to, from, size); }
ON_CHIP void* memset(void* to, int byte, size_t size) { return __builtin_memset(to, byte, size); }

#define ATOMIC(name, builtin)                                                        \
  template <class T, class U> ON_CHIP T name(T* at, U value) {                       \
    return __hip_atomic_##builtin(at, T(value), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
  }
ATOMIC(atomicAdd, fetch_add) ATOMIC(atomicMax, fetch_max) ATOMIC(atomicMin, fetch_min)
ATOMIC(atomicOr, fetch_or) ATOMIC(atomicAnd, fetch_and) ATOMIC(atomicXor, fetch_xor)
ATOMIC(atomicExch, exchange)
#undef ATOMIC
template <class T> ON_CHIP T atomicSub(T* at, AtomicValue<T> value) { return atomicAdd(at, -value); }
ON_CHIP unsigned atomicInc(unsigned* at, unsigned most) { return __builtin_amdgcn_atomic_inc32(at, most, __ATOMIC_RELAXED, "agent"); }
ON_CHIP unsigned atomicDec(unsigned* at, unsigned most) { return __builtin_amdgcn_atomic_dec32(at, most, __ATOMIC_RELAXED, "agent"); }
template <class T> ON_CHIP T atomicCAS(T* at, AtomicValue<T> expected, AtomicValue<T> value) {
  __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

#define UNARY(name) ON_CHIP float name(float x) { return __builtin_##name(x); }
UNARY(expf) UNARY(exp2f) UNARY(logf) UNARY(log2f) UNARY(sqrtf) UNARY(sinf) UNARY(cosf) UNARY(fabsf)
UNARY(floorf) UNARY(ceilf) UNARY(truncf) UNARY(rintf) UNARY(roundf)
#undef UNARY
ON_CHIP bool isnan(float x) { return __builtin_isnan(x); }
ON_CHIP bool isinf(float x) { return __builtin_isinf(x); }
ON_CHIP bool isfinite(float x) { return __builtin_isfinite(x); }
ON_CHIP float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
ON_CHIP float fminf(float x, float y) { return __builtin_fminf(x, y); }
ON_CHIP float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
// The back end has no instruction for these, so a kernel that calls one gets rough figures.
ON_CHIP float tanhf(float x) { return 1 - 2 / (expf(2 * x) + 1); }
ON_CHIP float erff(float x) { return tanhf(x * (1.128379f + 0.1009f * x * x)); }
ON_CHIP float powf(float x, float y) { return exp2f(y * log2f(x)); }
#ifndef INFINITY
#define INFINITY __builtin_inff()
#endif

#undef ON_CHIP
