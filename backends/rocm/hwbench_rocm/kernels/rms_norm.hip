// rms_norm: one block a row. x has any row stride; weight and y are dense.
// The build defines ELEMENT, VECTOR (elements in one load) and THREADS.
#include "wave.h"

using Values = Pack<ELEMENT, VECTOR>;
constexpr int STEP = THREADS * VECTOR;
// This many packs a thread stay in registers, so most rows are read only once.
constexpr int HELD = 4;

INLINE Values scaled(Values x, float scale, Values weight) {
  Values y;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) y.set(i, x[i] * scale * weight[i]);
  return y;
}

KERNEL(THREADS)
rms_norm(const ELEMENT* __restrict__ x, const ELEMENT* __restrict__ weight, ELEMENT* __restrict__ y,
         long long x_stride, long long cols, float eps) {
  __shared__ float parts[THREADS / LANES];
  const int first = threadIdx.x * VECTOR;
  const long long row = blockIdx.x;
  const ELEMENT* in = x + row * x_stride;
  ELEMENT* out = y + row * cols;

  Values held[HELD] = {};
#pragma unroll
  for (int p = 0; p < HELD; ++p)
    if (first + p * STEP < cols) held[p] = Values::load(in + first + p * STEP);
  float squares = 0;
#pragma unroll
  for (int p = 0; p < HELD; ++p) squares += sum_of_squares(held[p]);
  for (long long at = first + HELD * STEP; at < cols; at += STEP)
    squares += sum_of_squares(Values::load(in + at));
  const float scale = rsqrtf(block_sum(squares, parts) / cols + eps);

#pragma unroll
  for (int p = 0; p < HELD; ++p) {
    const int at = first + p * STEP;
    if (at < cols) scaled(held[p], scale, Values::load(weight + at)).store(out + at);
  }
  for (long long at = first + HELD * STEP; at < cols; at += STEP)
    scaled(Values::load(in + at), scale, Values::load(weight + at)).store(out + at);
}
