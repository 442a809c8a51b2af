// All that the kernels know of the chip: its lanes, shuffles, barriers and matrix cores.
#pragma once

#include <hip/hip_runtime.h>

#define INLINE __device__ inline __attribute__((always_inline))
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)

// Numbers

using Half = _Float16;
struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  // To nearest, ties to even.
  INLINE explicit BFloat16(float x) {
    const unsigned wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  INLINE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// COUNT contiguous values, moved by one vectorised access. Their address must be a multiple of the size.
template <class T, int COUNT> struct alignas(COUNT * sizeof(T)) Pack {
  T values[COUNT];

  INLINE static Pack load(const T* at) { return *reinterpret_cast<const Pack*>(at); }
  INLINE void store(T* at) const { *reinterpret_cast<Pack*>(at) = *this; }
  INLINE float operator[](int i) const { return values[i]; }
  INLINE void set(int i, float value) { values[i] = T(value); }
};

template <class T, int COUNT> INLINE float sum_of_squares(Pack<T, COUNT> x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sum += x[i] * x[i];
  return sum;
}

INLINE float sigmoid(float x) {
  return __builtin_amdgcn_rcpf(1 + __builtin_amdgcn_exp2f(x * -1.4426950408889634f));
}

// `sum` plus the products of four pairs of signed bytes.
INLINE int dot4(int a, int b, int sum) {
#ifdef __GFX9__
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}

// Lanes, shuffles and barriers. Blocks have one dimension.

#ifdef __GFX9__
constexpr int LANES = 64;
#else
constexpr int LANES = 32;
#endif

INLINE int lane() { return threadIdx.x % LANES; }
INLINE int wave() { return threadIdx.x / LANES; }
INLINE void barrier() { __syncthreads(); }

// Enough for LDS that only this wave uses. It costs no instruction.
INLINE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Over each aligned group of WIDTH lanes. All of them get the result.
template <int WIDTH = LANES> INLINE float lane_sum(float value) {
#pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2) value += __shfl_xor(value, distance);
  return value;
}

// Over the block, always in the same order. `parts` is LDS, and needs a barrier before its next use.
template <int WAVES> INLINE float block_sum(float value, float (&parts)[WAVES]) {
  value = lane_sum(value);
  if (lane() == 0) parts[wave()] = value;
  barrier();
  float total = 0;
#pragma unroll
  for (int i = 0; i < WAVES; ++i) total += parts[i];
  return total;
}

// WMMA or MFMA fragments of 16×16, each spread over a whole wave. An Operand is float16: a lane
// holds OPERAND_VALUES neighbours from row lane % 16. A Tile is the float32 accumulator: a lane
// holds TILE_VALUES elements of column lane % 16.

#if defined(__GFX12__)
constexpr int OPERAND_VALUES = 8;
#elif defined(__GFX11__)
constexpr int OPERAND_VALUES = 16;
#else
constexpr int OPERAND_VALUES = 4;
#endif
constexpr int TILE_VALUES = 256 / LANES;

typedef Half Operand __attribute__((vector_size(OPERAND_VALUES * sizeof(Half))));
typedef float Tile __attribute__((vector_size(TILE_VALUES * sizeof(float))));

INLINE int operand_row() { return lane() % 16; }
INLINE int operand_column(int i) { return lane() / 16 * OPERAND_VALUES % 16 + i; }
INLINE int tile_column() { return lane() % 16; }
INLINE int tile_row(int i) {
#ifdef __GFX11__
  return 2 * i + lane() / 16;
#else
  return lane() / 16 * TILE_VALUES + i;
#endif
}

// From a row-major matrix whose rows start on multiples of 16 bytes.
INLINE Operand load_operand(const Half* corner, int stride) {
  constexpr int ALIGNMENT = sizeof(Operand) < 16 ? sizeof(Operand) : 16;
  const Half* at = corner + operand_row() * stride + operand_column(0);
  Operand operand;
  __builtin_memcpy(&operand, __builtin_assume_aligned(at, ALIGNMENT), sizeof operand);
  return operand;
}

// a·bᵀ + sum: the rows of `b` become the columns of the result.
INLINE Tile multiply_add(Operand a, Operand b, Tile sum) {
#if defined(__GFX12__)
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, sum);
#elif defined(__GFX11__)
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, sum);
#else
  return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sum, 0, 0, 0);
#endif
}
