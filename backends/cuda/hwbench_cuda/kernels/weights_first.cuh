// Products that are bound by reading their weights run as cᵀ = weights · xᵀ: a band of 64 weight rows fills wgmma's
// rows, and its columns are as few as the TOKENS.

#include "hopper.cuh"
#include "scales.cuh"

constexpr int BAND_BYTES = 64 * ROW_BYTES, WARPS = 4 * GROUPS;

// A thread's part of a band. Value i is of token_of(i), and of the warp's row `quad`, or of quad + 8 if i % 4 > 1.
using Totals = float[TOKENS / 2];

__device__ inline int token_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// The tensor cores keep few bits of an FP8 sum, so each step's is scaled and added here.
__device__ inline void add_scaled(Totals& totals, const Totals& sums, const float* of_tokens, float of_weights) {
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) totals[i] += sums[i] * (of_tokens[token_of(i)] * of_weights);
}

__device__ inline unsigned transposed(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warp's 16 columns of the first `tokens` tokens. Each quad gathers one token's, which are a whole sector.
template <Type TYPE, class Row>
__device__ inline void write_band(char* out, int width, int first_column, int tokens, Row row_of, const Totals& totals) {
  const int lane = threadIdx.x % 32, column = first_column + lane % 2 * 8 + lane % 4 / 2 * 4;
  int rows[TOKENS / 8];
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) rows[i] = row_of(min(8 * i + lane / 4, tokens - 1));
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) {
    const unsigned low = transposed(pair_of<TYPE>(totals[4 * i], totals[4 * i + 1]));
    const unsigned high = transposed(pair_of<TYPE>(totals[4 * i + 2], totals[4 * i + 3]));
    const unsigned traded = __shfl_xor_sync(ALL_LANES, lane % 2 ? low : high, 1);
    if (8 * i + lane / 4 < tokens && column < width)
      *reinterpret_cast<uint2*>(out + 2 * (size_t(rows[i]) * width + column)) = lane % 2 ? uint2{traded, high} : uint2{low, traded};
  }
}
