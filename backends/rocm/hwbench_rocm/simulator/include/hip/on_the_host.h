// The part of hip_runtime.h that is for the simulator.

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
#define __shared__ thread_local

#define threadIdx (simulated::place.thread)
#define blockIdx (simulated::place.block)
#define blockDim (simulated::place.block_size)
#define gridDim (simulated::place.grid_size)

inline unsigned __lane_id() { return simulated::place.lane; }
inline int word_in_lane(int word, int lane, int line) { return simulated::read_lane(word, lane, line); }
inline unsigned long long lanes_voting(bool vote, int line) { return simulated::ballot(vote, line); }
inline void __threadfence() {}

// Not watched as a load and a store, which would look like a race.
#define ATOMIC(name, result)                                                           \
  template <class T, class U>                                                          \
  __attribute__((noinline, no_sanitize("thread", "kernel-address"))) T name(T* at, U given) { \
    simulated::atomic_access(at, sizeof(T));                                           \
    const T old = *at, value = given;                                                  \
    *at = result;                                                                      \
    return old;                                                                        \
  }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicMax, value > old ? value : old)
ATOMIC(atomicMin, value < old ? value : old) ATOMIC(atomicOr, old | value) ATOMIC(atomicExch, value)
#undef ATOMIC
