// Quantises to q8_1, with eight neighbouring lanes to a block and a quad of values to a lane.
#include "bytes.cuh"

template <class Join> __device__ inline float over_block(float value, Join join) {
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    value = join(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Unlike fmaxf, it keeps a NaN.
__device__ inline float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// silu gives numbers so small that an exact division would take its slow path.
template <bool IS_GATED> __device__ inline float quotient(float a, float b) { return IS_GATED ? __fdividef(a, b) : a / b; }

// silu(gate)·up
__device__ inline float4 gated(float4 gate, float4 up) {
  const auto one = [](float gate, float up) { return __fmul_rn(quotient<true>(gate, 1 + expf(-gate)), up); };
  return {one(gate.x, up.x), one(gate.y, up.y), one(gate.z, up.z), one(gate.w, up.w)};
}

// Every lane of a warp must call it, whether or not its block is `wanted`.
template <bool IS_GATED> __device__ inline void quantise_quad(float4 quad, unsigned* block, bool wanted) {
  const float values[] = {quad.x, quad.y, quad.z, quad.w};
  float largest = 0, sum = 0;
  for (const float value : values) largest = larger(largest, fabsf(value)), sum += value;
  const float d = over_block(largest, larger) / 127;
  sum = over_block(sum, [](float a, float b) { return a + b; });

  unsigned codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes |= (int(roundf(quotient<IS_GATED>(values[i], d > 0 ? d : 1))) & 255u) << 8 * i;
  if (!wanted) return;
  block[1 + threadIdx.x % 8] = codes;
  if (threadIdx.x % 8 == 0) block[0] = to_half(d) | to_half(sum) << 16;
}
