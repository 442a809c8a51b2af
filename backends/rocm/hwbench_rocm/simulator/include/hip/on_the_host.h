// The part of hip_runtime.h that is for the simulator.

// Leaves out libstdc++'s special functions, which no chip has, and which take most of a build's time.
#define _GLIBCXX_BITS_SPECFUN_H
#include <math.h>
#include <string.h>

#include "../lanes.h"

// GCC would expand these in place, where no one sees what they touch.
#ifndef __clang__
extern "C" void* __asan_memcpy(void*, const void*, size_t);
extern "C" void* __asan_memset(void*, int, size_t);
#define memcpy(...) __asan_memcpy(__VA_ARGS__)
#define memset(...) __asan_memset(__VA_ARGS__)
#define __builtin_memcpy memcpy
#define __builtin_memset memset
#endif

#define __global__
#define __device__
#define __host__
#define __constant__
#define __launch_bounds__(...)
// One thread runs every lane, so this is shared by all, and it puts the LDS in a segment of its own.
// Unless it counts as used, an array that is never written would be compiled to zeros.
// Each starts a window of its own, memory.cpp's LDS_WINDOW, so that no pointer runs on into the next.
#define __shared__ __attribute__((used, aligned(262144))) thread_local

#define threadIdx (simulated::place.thread)
#define blockIdx (simulated::place.block)
#define blockDim (simulated::place.block_size)
#define gridDim (simulated::place.grid_size)

inline unsigned __lane_id() { return simulated::place.lane; }
inline int word_in_lane(int word, int lane, int line) { return simulated::read_lane(word, lane, line); }
inline unsigned long long lanes_voting(bool vote, int line) { return simulated::ballot(vote, line); }
inline void __syncthreads() { simulated::barrier(); }

// Not watched as a load and a store, which would look like a race.
#define ATOMIC(name, result, ...)                                                 \
  template <class T> UNWATCHED auto name(T* at, ##__VA_ARGS__, AtomicValue<T> value) { \
    simulated::atomic_update((const void*)at, sizeof(T), __builtin_return_address(0)); \
    const AtomicValue<T> old = *at, next = result;                                      \
    *at = next;                                                                   \
    simulated::atomic_updated((const void*)at, next != old, __builtin_return_address(0)); \
    return old;                                                                   \
  }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicMax, value > old ? value : old) ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicOr, old | value) ATOMIC(atomicAnd, old & value) ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1) ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
ATOMIC(atomicCAS, old == expected ? value : old, AtomicValue<T> expected)
#undef ATOMIC

// The compiler's own atomics, which take an order and perhaps a scope.
#define __HIP_MEMORY_SCOPE_SINGLETHREAD 1
#define __HIP_MEMORY_SCOPE_WAVEFRONT 2
#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_AGENT 4
#define __HIP_MEMORY_SCOPE_SYSTEM 5

namespace simulated {

inline void release(int order, int scope = __HIP_MEMORY_SCOPE_SYSTEM) {
  if (releases(order)) fence(scope >= __HIP_MEMORY_SCOPE_AGENT, true, false);
}

template <class T> __forceinline__ T acquired(T value, int order, int scope = __HIP_MEMORY_SCOPE_SYSTEM) {
  if (acquires(order)) fence(scope >= __HIP_MEMORY_SCOPE_AGENT, false, true);
  return value;
}

template <class T> UNWATCHED AtomicValue<T> load(T* at) {
  atomic_load((const void*)at, sizeof(T), __builtin_return_address(0));
  return *(const volatile T*)at;
}

template <class T>
__forceinline__ bool exchanged(T* at, AtomicValue<T>* expected, AtomicValue<T> value, int order, int failure, int scope) {
  const AtomicValue<T> wanted = *expected;
  release(order, scope);
  const bool done = (*expected = atomicCAS(at, wanted, value)) == wanted;
  return acquired(done, done ? order : failure, scope);
}

}  // namespace simulated

#define ORDERED(update, at, value, ...) simulated::acquired((simulated::release(__VA_ARGS__), update(at, value)), __VA_ARGS__)
#define __hip_atomic_load(at, ...) simulated::acquired(simulated::load(at), __VA_ARGS__)
#define __hip_atomic_store(at, value, ...) (simulated::release(__VA_ARGS__), (void)atomicExch(at, value))
#define __hip_atomic_exchange(...) ORDERED(atomicExch, __VA_ARGS__)
#define __hip_atomic_fetch_add(...) ORDERED(atomicAdd, __VA_ARGS__)
#define __hip_atomic_fetch_sub(...) ORDERED(atomicSub, __VA_ARGS__)
#define __hip_atomic_fetch_max(...) ORDERED(atomicMax, __VA_ARGS__)
#define __hip_atomic_fetch_min(...) ORDERED(atomicMin, __VA_ARGS__)
#define __hip_atomic_fetch_or(...) ORDERED(atomicOr, __VA_ARGS__)
#define __hip_atomic_fetch_and(...) ORDERED(atomicAnd, __VA_ARGS__)
#define __hip_atomic_fetch_xor(...) ORDERED(atomicXor, __VA_ARGS__)
#define __hip_atomic_compare_exchange_strong simulated::exchanged
#define __hip_atomic_compare_exchange_weak __hip_atomic_compare_exchange_strong
#define __atomic_load_n __hip_atomic_load
#define __atomic_store_n __hip_atomic_store
#define __atomic_exchange_n __hip_atomic_exchange
#define __atomic_fetch_add __hip_atomic_fetch_add
#define __atomic_fetch_sub __hip_atomic_fetch_sub
#define __atomic_fetch_or __hip_atomic_fetch_or
#define __atomic_fetch_and __hip_atomic_fetch_and
#define __atomic_fetch_xor __hip_atomic_fetch_xor
#define __atomic_compare_exchange_n(at, expected, value, weak, order, failure) \
  simulated::exchanged(at, expected, value, order, failure, __HIP_MEMORY_SCOPE_SYSTEM)
#define __atomic_thread_fence(order) simulated::fence_within(order, "")
