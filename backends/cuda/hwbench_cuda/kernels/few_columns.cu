// quant_matvec for a packed format and one or two columns, where only the memory's speed should count.
//
// Blocks are small and many, so that some always wait for weights while others multiply. A block asks for
// its ROWS rows before it does anything else, THREADS parts of each at a time. A thread holds one part of
// every column in registers, and decodes the same part of each row.
// The build also defines COLUMNS, ALIGNMENT for what every row starts on, and STAGES_X.
#include "async_copies.cuh"
#include "slices.cuh"

constexpr int WARPS = THREADS / 32, RESULTS = ROWS * COLUMNS;
constexpr int BLOCK_BYTES = UNIT_BYTES / BLOCKS_A_UNIT, STEP_BYTES = THREADS / UNIT_PARTS * UNIT_BYTES;
constexpr int BLOCK_ALIGNMENT = (BLOCK_BYTES | ALIGNMENT) & -(BLOCK_BYTES | ALIGNMENT);
static_assert(Decoded::SCALES < 2, "a part has one sum");
static_assert(STEP_BYTES % 16 == 0, "a row must keep its skew from step to step");

__device__ inline int skew_of(const Byte* at) {
  return ALIGNMENT == 16 ? 0 : reinterpret_cast<unsigned long long>(at) % 16;
}

// Many blocks want the same x, so it goes by way of the L1.
__device__ inline void fetch_column(Byte* to, const Byte* from, int bytes) {
#pragma unroll
  for (int first = 0; first < THREADS * Q8_1_BYTES; first += 16 * THREADS)
    if (const int at = first + 16 * threadIdx.x; at < bytes)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(to + at)), "l"(from + at)
                   : "memory");
}

// In aligned runs of 16 bytes, so that it keeps its skew.
__device__ inline void fetch_row(Byte* to, const Byte* from, int bytes, bool is_last) {
  const int skew = skew_of(from);
#pragma unroll
  for (int first = 0; first < STEP_BYTES + 16 - ALIGNMENT; first += 16 * THREADS) {
    const int at = first + 16 * threadIdx.x, left = skew + bytes - at;
    if (ALIGNMENT == 16) fetch_16(to + at, from + at, left > 0);
    else if (left > 0) fetch_padded(to + at, from - skew + at, min(left, 16), is_last);
  }
}

// One q8_1 block, with its codes in the decoder's order.
struct Activations {
  unsigned codes[8];
  float d, sum;

  __device__ void load(const Byte* at) {
    const auto* block = reinterpret_cast<const unsigned*>(at);
    int whole = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = block[1 + i], whole = __dp4a(int(codes[i]), 0x01010101, whole);
    d = from_half(block[0]), sum = whole;
    shuffle<Order, false>(codes);
  }
};

// Part n of a block, times each column.
__device__ inline void add_part(float* totals, const Byte* block, int n, const Activations (&x)[COLUMNS]) {
  Decoded slice;
  int sums[COLUMNS] = {};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    slice = FORMAT(SharedUnit<BLOCK_ALIGNMENT>{block, 0, t}, n);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < 2; ++i) sums[c] = __dp4a(int(slice.codes[i]), int(x[c].codes[2 * t + i]), sums[c]);
  }
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) {
    float sum = __fmul_rn(slice.scale(0), sums[c]);
    if (Decoded::MINIMUMS) sum = __fmaf_rn(slice.minimum(0), x[c].sum, sum);
    totals[c] = __fmaf_rn(sum, x[c].d, totals[c]);
  }
}

// Each exchange halves the results that a lane keeps. Lane l ends with the warp's sum of result l·RESULTS/32.
__device__ inline float summed_over_lanes(float (&totals)[RESULTS]) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    const int kept = RESULTS * distance / 32;
    const bool keeps_later = kept && threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < (RESULTS + 1) / 2; ++i) {
      if (i >= max(kept, 1)) continue;
      const float earlier = totals[i], later = totals[i + kept];
      totals[i] = __fadd_rn(keeps_later ? later : earlier, __shfl_xor_sync(~0u, keeps_later ? earlier : later, distance));
    }
  }
  return totals[0];
}

// blockIdx.y counts groups of COLUMNS columns. The order of the sum does not depend on their number.
extern "C" __global__ void __launch_bounds__(THREADS)
    few_columns(const Byte* weights, const Byte* __restrict__ x, float* y, long long weights_stride, long long x_stride,
                long long all_rows, long long all_parts) {
  // With room for the skew, and for the word that a decoder may touch past a block.
  __shared__ __align__(16) Byte steps[ROWS][STEP_BYTES + 32];
  __shared__ __align__(16) Byte staged_x[COLUMNS][STAGES_X ? THREADS * Q8_1_BYTES : 16];
  __shared__ float by_warp[WARPS][RESULTS];
  const int first_row = blockIdx.x * ROWS, rows = min(int(all_rows) - first_row, ROWS), parts = all_parts;
  const int first_column = blockIdx.y * COLUMNS;
  const auto row = [&](int r) { return weights + min(r, rows - 1) * unsigned(weights_stride); };
  const auto column = [&](int c) { return x + (first_column + c) * x_stride; };
  weights += first_row * weights_stride;

  float totals[RESULTS] = {};
#pragma unroll 1
  for (int first = 0; first < parts; first += THREADS, weights += STEP_BYTES, x += THREADS * Q8_1_BYTES) {
    const int count = min(parts - first, THREADS);
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      fetch_row(steps[r], row(r), unsigned(count) / BLOCK_PARTS * BLOCK_BYTES, first_row + r + 1 >= int(all_rows));
    Activations own[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      if (STAGES_X) fetch_column(staged_x[c], column(c), count * Q8_1_BYTES);
      else own[c].load(column(c) + min(int(threadIdx.x), count - 1) * Q8_1_BYTES);
    }
    close_batch();
    await<0>();
    __syncthreads();
    if (threadIdx.x < count) {
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c)
        if (STAGES_X) own[c].load(staged_x[c] + threadIdx.x * Q8_1_BYTES);
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        add_part(totals + r * COLUMNS, steps[r] + skew_of(row(r)) + threadIdx.x / BLOCK_PARTS * BLOCK_BYTES,
                 threadIdx.x % BLOCK_PARTS, own);
    }
    if (first + THREADS < parts) __syncthreads();
  }

  const float of_warp = summed_over_lanes(totals);
  if (threadIdx.x % (32 / RESULTS) == 0) by_warp[threadIdx.x / 32][threadIdx.x % 32 * RESULTS / 32] = of_warp;
  __syncthreads();
  const int r = threadIdx.x % ROWS, c = threadIdx.x / ROWS;
  if (r >= rows || c >= COLUMNS) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) total += by_warp[warp][r * COLUMNS + c];
  y[(first_column + c) * all_rows + first_row + r] = total;
}
