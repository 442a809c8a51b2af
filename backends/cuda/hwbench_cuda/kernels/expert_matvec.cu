// An expert layer for so few tokens that they share hardly an expert: two launches, and no sort.
//
// A warp multiplies ROWS rows of one entry's expert by that entry's vector, 512 contiguous bytes of each at a time.
//   gate and up   the rows are ROWS / 2 of each, and swiglu gives as many values of the middle
//   down          a block's warps have the same rows for the entries of one token, and add them up
// In FP8 the middle is kept in float32, and each warp of the second launch quantises what it reads.

#include "expert_runs.cuh"
#include "scales.cuh"

constexpr bool IS_FP8 = ELEMENT == E4M3;
constexpr int ITEM_BYTES = IS_FP8 ? 1 : 2, STEP_BYTES = 32 * 16, ROW_BYTES = K * ITEM_BYTES;

// A lane's 16 bytes of the vector.
struct Chunk {
  uint4 words;
  float scale;
};

// The same in float32.
struct Unquantised {
  float4 values[4];
};

__device__ inline Chunk quantised(Chunk chunk) { return chunk; }

// Eight lanes share a group.
__device__ inline Chunk quantised(Unquantised chunk) {
  const auto& values = chunk.values;
  float largest = 0;
#pragma unroll
  for (const float4& v : values) largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
  const float scale = max_over_lanes<1, 8>(largest) * (1 / LARGEST_CODE), divisor = scale > 0 ? scale : 1;
  const auto codes = [&](float4 v) {
    return pair_of<E4M3>(__fdividef(v.x, divisor), __fdividef(v.y, divisor)) | pair_of<E4M3>(__fdividef(v.z, divisor), __fdividef(v.w, divisor)) << 16;
  };
  return {{codes(values[0]), codes(values[1]), codes(values[2]), codes(values[3])}, scale};
}

// The mma takes the lanes' bytes as they come. So each quad meets its own part of the vector only on the result's
// diagonal, and the rest is dropped.
__device__ inline float2 on_diagonal(uint4 one, uint4 other, uint4 x) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i += ITEM_BYTES) {
    if constexpr (IS_FP8) {
      const uint2 a = as_f16(word_of(one, i)), b = as_f16(word_of(other, i));
      mma<F16>(sums, {a.x, b.x, a.y, b.y}, as_f16(word_of(x, i)));
    } else {
      mma<BF16>(sums, {word_of(one, i), word_of(other, i), word_of(one, i + 1), word_of(other, i + 1)}, {word_of(x, i), word_of(x, i + 1)});
    }
  }
  return threadIdx.x / 4 % 2 ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
}

// `row_of(r)` is the number of row 0 or 1 in the matrices of all experts, and `chunk_at(byte, exists)` loads the vector.
// The totals are each quad's own, in its lane that is on the diagonal.
template <class Row, class Vector>
__device__ inline void multiply(float (&totals)[ROWS], const char* matrices, const float* scales, Row row_of, Vector chunk_at) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = 0; first < ROW_BYTES; first += STEPS * STEP_BYTES) {
    uint4 weights[STEPS][ROWS];
    float factors[STEPS][2];
    // The vector comes from L2, and would queue behind the weights.
    decltype(chunk_at(0, true)) vector[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int byte = first + step * STEP_BYTES + 16 * lane;
      vector[step] = chunk_at(byte, byte < ROW_BYTES);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int byte = first + step * STEP_BYTES + 16 * lane;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) weights[step][r] = stream(matrices + size_t(row_of(r % 2)) * ROW_BYTES + byte + r / 2 * (IS_DOWN ? 2 : 1) * ROW_BYTES, byte < ROW_BYTES);
#pragma unroll
      for (int r = 0; r < 2; ++r)
        factors[step][r] = IS_FP8 && byte < ROW_BYTES ? __ldg(scales + size_t(row_of(r) / SCALE_BLOCK) * (ROW_BYTES / SCALE_BLOCK) + byte / SCALE_BLOCK) : 1;
    }
    Chunk chunks[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) chunks[step] = quantised(vector[step]);
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int r = 0; r < ROWS; r += 2) {
        const float2 sums = on_diagonal(weights[step][r], weights[step][r + 1], chunks[step].words);
        totals[r] += sums.x * (factors[step][0] * chunks[step].scale), totals[r + 1] += sums.y * (factors[step][1] * chunks[step].scale);
      }
  }
}

__device__ inline bool is_on_diagonal() { return threadIdx.x % 4 == threadIdx.x % 32 / 8; }

template <class T> __device__ inline T loaded(const void* from, bool exists) { return exists ? __ldg(static_cast<const T*>(from)) : T{}; }

#if !IS_DOWN

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
expert_matvec(const char* x, const float* x_scales, const char* matrices, const float* scales, const int* ids, char* middle,
              int experts, int hidden, int ff, int top_k) {
  const int entry = blockIdx.y, token = entry / top_k, expert = __ldg(ids + entry);
  const int column = (blockIdx.x * WARPS + threadIdx.x / 32) * (ROWS / 2);
  if (unsigned(expert) >= unsigned(experts) || column >= ff) return;
  float totals[ROWS] = {};
  multiply(totals, matrices, scales, [&](int r) { return unsigned((2 * expert + r) * ff + column); },
           [&](int byte, bool exists) {
             const size_t at = size_t(token) * ROW_BYTES + byte;
             return Chunk{loaded<uint4>(x + at, exists), IS_FP8 ? loaded<float>(x_scales + at / SCALE_BLOCK, exists) : 1};
           });
#pragma unroll
  for (float& total : totals) total = sum_over_lanes<1, 32>(is_on_diagonal() ? total : 0);
  if (threadIdx.x % 32) return;
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    const float value = swiglu(totals[2 * i], totals[2 * i + 1]);
    const size_t at = size_t(entry) * ff + column + i;
    if constexpr (IS_FP8) reinterpret_cast<float*>(middle)[at] = value;
    else reinterpret_cast<unsigned short*>(middle)[at] = pair_of<BF16>(value, 0);
  }
}

#else

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
expert_matvec(const char* middle, const float* weights, const char* matrices, const float* scales, const int* ids,
              unsigned short* y, int experts, int hidden, int ff, int top_k) {
  __shared__ float of_quads[ROWS][WARPS * 8];
  const int token = blockIdx.y, column = blockIdx.x * ROWS, lane = threadIdx.x % 32;
  float own[ROWS] = {};
#pragma unroll 1
  for (int entry = token * top_k + threadIdx.x / 32; entry < (token + 1) * top_k; entry += WARPS) {
    const int expert = __ldg(ids + entry);
    const float weight = __ldg(weights + entry);
    const bool is_expert = unsigned(expert) < unsigned(experts);
    float totals[ROWS] = {};
    if (is_expert) multiply(totals, matrices, scales, [&](int r) { return unsigned(expert * hidden + column + r); },
             [&](int byte, bool exists) {
               const size_t at = size_t(entry) * ROW_BYTES + byte;
               const auto four = [&](int i) { return loaded<float4>(middle + 4 * at + 16 * i, exists); };
               if constexpr (IS_FP8) return Unquantised{{four(0), four(1), four(2), four(3)}};
               else return Chunk{loaded<uint4>(middle + at, exists), 1};
             });
#pragma unroll
    for (int r = 0; r < ROWS; ++r) own[r] += is_expert ? totals[r] * weight : part_of_no_expert(expert);
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (is_on_diagonal()) of_quads[r][threadIdx.x / 4] = own[r];
  __syncthreads();
  static_assert(ROWS <= WARPS && WARPS % 4 == 0);
  const int row = threadIdx.x / 32;
  if (row >= ROWS) return;
  float total = 0;
#pragma unroll
  for (int first = 0; first < WARPS * 8; first += 32) total += of_quads[row][first + lane];
  total = sum_over_lanes<1, 32>(total);
  if (lane == 0) y[size_t(token) * hidden + column + row] = pair_of<BF16>(total, 0);
}

#endif
