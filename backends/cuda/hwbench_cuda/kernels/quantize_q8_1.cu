// quantize_q8_1, with eight lanes a block. Where the build defines GATED as 1, a row of x is
// `width` quads of gates and then as many of ups, and what is quantised is silu(gate)·up.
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
__device__ inline float quotient(float a, float b) { return GATED ? __fdividef(a, b) : a / b; }
__device__ inline float gated(float gate, float up) { return quotient(gate, 1 + expf(-gate)) * up; }

extern "C" __global__ void __launch_bounds__(THREADS)
    quantize_q8_1(const float4* x, unsigned* blocks, long long quads, long long width) {
  const long long own = (long long)blockIdx.x * THREADS + threadIdx.x, at = min(own, quads - 1);
#if GATED
  const float4* gates = x + at + at / width * width;
  const float4 gate = gates[0], up = gates[width];
  const float values[] = {gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)};
#else
  const float4 quad = x[at];
  const float values[] = {quad.x, quad.y, quad.z, quad.w};
#endif
  float largest = 0, sum = 0;
  for (const float value : values) largest = larger(largest, fabsf(value)), sum += value;
  const float d = over_block(largest, larger) / 127;
  sum = over_block(sum, [](float a, float b) { return a + b; });

  unsigned codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes |= (int(roundf(quotient(values[i], d > 0 ? d : 1))) & 255u) << 8 * i;
  if (own >= quads) return;
  unsigned* block = blocks + own / 8 * 9;
  block[1 + own % 8] = codes;
  if (own % 8 == 0) block[0] = to_half(d) | to_half(sum) << 16;
}
