// quant_matvec: one wave for each row of weights and group of COLUMNS columns. A lane decodes 32
// values at a time, once for all those columns. Rows of weights and of x have any stride, in bytes.
// The build defines FORMAT (a decoder), PACKED, HAS_MINIMUMS, BLOCK_VALUES, BLOCK_BYTES, COLUMNS and THREADS.
#if PACKED
#include "packed_parts.h"
INLINE Part decoded(const Byte* block, int n, const unsigned*) { return packed_part(block, n); }
#else
#include "blocks.h"
INLINE Part decoded(const Byte* block, int n, const unsigned* codebook) { return FORMAT(block, n, codebook); }
#endif

constexpr int PARTS_A_BLOCK = BLOCK_VALUES / 32;

// 32 activations: d, a sum that is not needed here, and the codes.
struct Q8_1 {
  Half d, s;
  int codes[8];
};

INLINE float dot(const Part& weights, const Q8_1& x) {
  int sums[2] = {}, x_sums[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sums[i / 4] = dot4(weights.codes[i], x.codes[i], sums[i / 4]);
    x_sums[i / 4] = dot4(0x01010101, x.codes[i], x_sums[i / 4]);
  }
  float total = weights.scales[0] * sums[0] + weights.scales[1] * sums[1];
  if (HAS_MINIMUMS) total += weights.minimums[0] * x_sums[0] + weights.minimums[1] * x_sums[1];
  return total * float(x.d);
}

KERNEL(THREADS)
quant_matvec(const Byte* __restrict__ weights, const Byte* __restrict__ x,
             const unsigned* __restrict__ codebook, float* __restrict__ y, long long weights_stride,
             long long x_stride, long long rows, int parts, int cols) {
  const long long row = (long long)blockIdx.x * (THREADS / LANES) + wave();
  const int first = blockIdx.y * COLUMNS;
  if (row >= rows) return;
  weights += row * weights_stride;

  float totals[COLUMNS] = {};
  for (int n = lane(); n < parts; n += LANES) {
    const Byte* block = weights + (long long)(n / PARTS_A_BLOCK) * BLOCK_BYTES;
    const Part part = decoded(block, n % PARTS_A_BLOCK, codebook);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
      if (first + c < cols) totals[c] += dot(part, read<Q8_1>(x + (first + c) * x_stride + n * sizeof(Q8_1)));
  }

#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) {
    if (first + c >= cols) break;
    const float total = lane_sum(totals[c]);
    if (lane() == 0) y[(first + c) * rows + row] = total;
  }
}
