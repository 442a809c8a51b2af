// rms_norm: one block a row. x has any row stride; weight and y are dense.
#include "common.cuh"

__device__ inline float sum_of_squares(Pack x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sum += x[i] * x[i];
  return sum;
}

__device__ inline Pack scaled(Pack x, float scale, Pack weight) {
  Pack y;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) y.set(i, x[i] * scale * weight[i]);
  return y;
}

// With no minimum of blocks per SM, the compiler spills registers to raise large blocks' occupancy.
ROW_KERNEL __launch_bounds__(THREADS, THREADS > 128 ? 1 : 0)
rms_norm(const Element* __restrict__ x, const Element* __restrict__ weight,
         Element* __restrict__ y, long long x_stride, long long cols, float eps) {
  __shared__ RowSums<1> sums;
  x += row_index() * x_stride;
  y += row_index() * cols;
  float squares = 0;

#if PACKS > 0
  // The row stays in registers, so it is read once. The weight is fetched with it, not after the sum.
  // Plain loads: with the evict-first hint of load_once, this kernel measures slower.
  Pack held[PACKS], weights[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p) weights[p] = column_of(p) < cols ? load(weight + column_of(p)) : Pack{};
#pragma unroll
  for (int p = 0; p < PACKS; ++p) held[p] = column_of(p) < cols ? load(x + column_of(p)) : Pack{};
#pragma unroll
  for (int p = 0; p < PACKS; ++p) squares += sum_of_squares(held[p]);
  const float scale = rsqrtf(__fdividef(sums.total(0, squares), cols) + eps);
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    if (column_of(p) < cols) store(y + column_of(p), scaled(held[p], scale, weights[p]));
#else
  for (long long at = column_of(0); at < cols; at += THREADS * VECTOR)
    squares += sum_of_squares(load(x + at));
  const float scale = rsqrtf(__fdividef(sums.total(0, squares), cols) + eps);
  for (long long at = column_of(0); at < cols; at += THREADS * VECTOR)
    store(y + at, scaled(load_once(x + at), scale, load(weight + at)));
#endif
}
