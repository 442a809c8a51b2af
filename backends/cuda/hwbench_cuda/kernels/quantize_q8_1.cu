// quantize_q8_1. Where the build defines GATED as 1, a row of x is `width` quads of gates and then as many
// of ups, and what is quantised is silu(gate)·up.
#include "q8_1.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    quantize_q8_1(const float4* x, unsigned* blocks, long long quads, long long width) {
  const long long own = (long long)blockIdx.x * THREADS + threadIdx.x, at = min(own, quads - 1);
#if GATED
  const float4* gates = x + at + at / width * width;
  const float4 quad = gated(gates[0], gates[width]);
#else
  const float4 quad = x[at];
#endif
  quantise_quad<GATED>(quad, blocks + own / 8 * 9, own < quads);
}
