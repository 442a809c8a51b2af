// dequantize, for a packed format. Rows hold whole blocks, so all of them together are one long row.
// A warp takes a unit, and lane 4n + t slice t of its part n.
#include "slices.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize_packed(const Byte* blocks, float4* values, long long parts) {
  const long long part = ((long long)blockIdx.x * THREADS + threadIdx.x) / 4;
  const int t = threadIdx.x % 4;
  if (part >= parts) return;
  const Decoded slice = FORMAT(GlobalUnit{blocks + part / UNIT_PARTS * UNIT_BYTES, t}, part % UNIT_PARTS);

  float halves[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int half = Decoded::value_at(i) / 16;
    // MXFP4's d may be subnormal, so it must not pass through a product that would flush it.
    const float scale = Decoded::SCALES || Decoded::STEP != 1 ? slice.scale(half) : slice.d;
    halves[half][Decoded::value_at(i) % 16] = unflushed_fma(scale, signed_byte_of(slice.codes[i / 4], i % 4),
                                                            Decoded::MINIMUMS ? slice.minimum(half) : -0.f);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half)
    values[part * 8 + 4 * half + t] = {halves[half][0], halves[half][1], halves[half][2], halves[half][3]};
}
