// The usual parts of HIP's kernel language, for a machine without ROCm. A host compiler reads this
// to simulate a kernel, and clang to build its code object. On a device, hipRTC brings the real one.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __GFX9__
constexpr int warpSize = 64;
#else
constexpr int warpSize = 32;
#endif
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define HIP_DYNAMIC_SHARED(type, name) extern __shared__ type name[];

// What an atomic works on. The pointer alone decides it, so atomicAdd(floats, 1) compiles.
template <class T> struct AtomicValueOf { using Type = T; };
template <class T> struct AtomicValueOf<const T> { using Type = T; };
template <class T> struct AtomicValueOf<volatile T> { using Type = T; };
template <class T> struct AtomicValueOf<const volatile T> { using Type = T; };
template <class T> using AtomicValue = typename AtomicValueOf<T>::Type;

#ifdef __AMDGCN__
#include "on_the_chip.h"
#else
#include "on_the_host.h"
// From here on, `#if` must choose what it chooses for the chip.
#define __AMDGCN__ 1
#define __AMDGPU__ 1
#define __AMD__ 1
#define __HIP__ 1
#define __HIPCC__ 1
#define __HIP_DEVICE_COMPILE__ 1
#endif
#define __HIP_PLATFORM_AMD__ 1
#define __HIPCC_RTC__ 1

#define SHIM __device__ __forceinline__

template <class To, class From> SHIM To reinterpreted(From from) { return __builtin_bit_cast(To, from); }
SHIM float __int_as_float(int x) { return reinterpreted<float>(x); }
SHIM float __uint_as_float(unsigned x) { return reinterpreted<float>(x); }
SHIM int __float_as_int(float x) { return reinterpreted<int>(x); }
SHIM unsigned __float_as_uint(float x) { return reinterpreted<unsigned>(x); }

using __half = _Float16;
using half = _Float16;
SHIM float __half2float(__half x) { return x; }
SHIM __half __float2half(float x) { return __half(x); }
SHIM __half __float2half_rn(float x) { return __half(x); }

#define VECTORS(name, T)                                                  \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                      \
  struct name##3 { T x, y, z; };                                          \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                \
  SHIM name##2 make_##name##2(T x, T y) { return {x, y}; }                \
  SHIM name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }        \
  SHIM name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(uchar, unsigned char)
#undef VECTORS

#define __expf expf
#define __logf logf
SHIM float rsqrtf(float x) { return __builtin_amdgcn_rsqf(x); }
SHIM float __fdividef(float x, float y) { return x / y; }
SHIM int __popc(unsigned x) { return __builtin_popcount(x); }
SHIM int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
// As in HIP, these two prefer a number to NaN.
template <class A, class B> SHIM auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> SHIM auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }
template <class T> SHIM T __ldg(const T* at) { return *at; }

SHIM void __threadfence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }
SHIM void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
SHIM void __threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

// `line` lets the simulator tell whether the lanes of a wave have come to the same shuffle.
#define CALLER int line = __builtin_LINE()

template <class T> SHIM T value_in_lane(T value, int lane, int line) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof value);
  for (int& word : words) word = word_in_lane(word, lane, line);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}

// A lane whose source lies beyond its own group of `width` lanes keeps its value.
template <class T> SHIM T __shfl(T value, int source, int width = warpSize, CALLER) {
  return value_in_lane(value, (__lane_id() & -width) + (source & (width - 1)), line);
}
template <class T> SHIM T __shfl_xor(T value, int mask, int width = warpSize, CALLER) {
  const int self = __lane_id(), source = self ^ mask;
  return value_in_lane(value, source < (self & -width) + width ? source : self, line);
}
template <class T> SHIM T __shfl_down(T value, int distance, int width = warpSize, CALLER) {
  const int self = __lane_id(), source = self + distance;
  return value_in_lane(value, source < (self & -width) + width ? source : self, line);
}
template <class T> SHIM T __shfl_up(T value, int distance, int width = warpSize, CALLER) {
  const int self = __lane_id(), source = self - distance;
  return value_in_lane(value, source >= (self & -width) ? source : self, line);
}
SHIM unsigned long long __ballot(int vote, CALLER) { return lanes_voting(vote, line); }
SHIM int __any(int vote, CALLER) { return lanes_voting(vote, line) != 0; }
SHIM int __all(int vote, CALLER) { return lanes_voting(!vote, line) == 0; }

#undef CALLER
#undef SHIM
