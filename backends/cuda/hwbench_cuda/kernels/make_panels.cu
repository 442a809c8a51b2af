// Rearranges q8_1 blocks into panels, with a warp for each. It also clears the counters of quant_matmul.cu.
#include "panels.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    make_panels(const Byte* x, Panel* panels, unsigned* counters, long long x_stride, long long cols,
                long long parts, long long padded_parts, long long counter_count) {
  if (blockIdx.x == 0 && blockIdx.y == 0)
    for (int i = threadIdx.x; i < counter_count; i += THREADS) counters[i] = 0;
  const int part = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Panel& panel = panels[(blockIdx.y / PANELS * padded_parts + part) * PANELS + blockIdx.y % PANELS];
  unsigned codes[2][2];
#pragma unroll
  for (int later = 0; later < 2; ++later) {
    const int column = blockIdx.y * PANEL_COLUMNS + 8 * later + g;
    const auto* block = reinterpret_cast<const unsigned*>(x + column * x_stride) + 9ll * part;
    const bool exists = column < cols && part < parts;
    const float d = exists ? from_half(block[0]) : 0;
    int sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[later][half] = exists ? block[1 + 4 * half + t] : 0;
      sums[half] = __dp4a(int(codes[later][half]), 0x01010101, 0);
      for (int distance = 1; distance < 4; distance *= 2) sums[half] += __shfl_xor_sync(~0u, sums[half], distance);
    }
    const int sum = MINIMUMS_A_PART == 1 ? sums[0] + sums[1] : t == 1 ? sums[0] : sums[1];
    if (t < PANEL_FIELDS) panel.field(t, 8 * later + g) = t ? d * sum : d * X_FACTOR;
  }
  panel.codes[threadIdx.x % 32] = {codes[0][0], codes[0][1], codes[1][0], codes[1][1]};
}
