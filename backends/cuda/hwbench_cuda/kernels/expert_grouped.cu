// Either product of expert_grouped, for the group that blockIdx.y names. The build also defines
// PER_COLUMN, MOSTLY_ONE, and IS_DOWN, which reads x by entry and writes y by `dest`.
#include "expert_blobs.cuh"
#include "per_column.cuh"
#include "tiled.cuh"

// Towards the L2, a line for each thread.
__device__ inline void prefetch(const void* first, long long bytes, unsigned thread) {
  if (thread * 128ll < bytes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const Byte*>(first) + thread * 128ll));
}

struct Entries {
  const int *tokens, *dest;
  const Byte* all_x;
  float* all_y;
  long long x_stride, y_stride, token_rows, out_rows;
  int first, count;

  __device__ const Byte* x(int column) const {
    const int entry = first + column;
    return all_x + (IS_DOWN ? entry : min(max(tokens[entry], 0), int(token_rows) - 1)) * x_stride;
  }

  __device__ Target target(int column) const {
    const int entry = first + column;
    if (!IS_DOWN) return {all_y + entry * y_stride, false};
    return target_in(all_y, y_stride, out_rows, dest[entry], tokens[entry], token_rows);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    expert_grouped(const int* starts, const int* n_groups, const int* tokens, const int* dest, const Byte* x,
                   float* y, const Byte* tables, long long first_group, long long offset, long long x_stride,
                   long long y_stride, long long token_rows, long long out_rows, long long capacity,
                   long long rows, long long parts, long long tiles, long long run, long long longer,
                   const __grid_constant__ Blobs blobs) {
  const Byte* blob = blobs.at[blockIdx.y];
  // The counts lead to the tokens, and those to x. This way their misses overlap.
  if (!IS_DOWN) {
    prefetch(tokens, 4 * capacity, threadIdx.x);
    prefetch(dest, 4 * capacity, threadIdx.x);
    prefetch(x, token_rows * x_stride, (blockIdx.y * gridDim.x + blockIdx.x) % 16 + 16 * threadIdx.x);
    prefetch(tables, 4 * (CODEBOOK_ENTRIES + SIGN_ENTRIES), threadIdx.x);
  }
  const int group = first_group + blockIdx.y;
  const int live = *n_groups, end = min(max(starts[group + 1], 0), int(capacity));
  int start = max(starts[group], 0);
  if (group >= live) return;
  const Sharing sharing{int(tiles), int(run), int(longer)};
  const Matrix matrix{blob + offset, unsigned(parts) * UNIT_BYTES / UNIT_PARTS, int(rows), int(parts)};
  const auto from = [&](int first) {
    return Entries{tokens,   dest,       x,        y,     x_stride,
                   y_stride, token_rows, out_rows, first, min(end - first, COLUMNS_A_PASS)};
  };

#if PER_COLUMN
  for (int first = start; first < end; first += COLUMNS_A_PASS)
    multiply_per_column(matrix, tables, from(first), sharing);
#else
  // Not as an else, which the compiler would put first.
  if (MOSTLY_ONE && end - 1 == start) multiply_tiled<1>(matrix, tables, from(start++), sharing);
  for (int first = start; first < end; first += COLUMNS_A_PASS) {
    if (first > start) __syncthreads();
    multiply_tiled<COLUMNS_A_PASS>(matrix, tables, from(first), sharing);
  }
#endif
}
