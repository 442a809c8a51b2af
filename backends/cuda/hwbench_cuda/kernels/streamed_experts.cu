// Either product of expert_grouped where x is one token, for the group that blockIdx.y names. All of a group's
// entries then have the same results, so gate and up write a row for each group, and only the last stores need the
// entries. The build also defines IS_DOWN, and LIKELY_LIVE to ask for weights before knowing that they are needed.
#include "expert_blobs.cuh"
#include "q8_1.cuh"
#include "streamed.cuh"

// Every block quantises silu(gate)·up for itself, which takes less time than a launch.
__device__ inline void start_on_gated(const StreamedProduct& product, const float4* gates, int quads, const Byte* tables) {
  const auto clamped = [&](int quad) { return gates + min(quad, quads - 1); };
  float4 gate = clamped(threadIdx.x)[0], up = clamped(threadIdx.x)[quads];
  product.start(tables);
#pragma unroll 1
  for (int quad = threadIdx.x; quad / 32 * 32 < quads; quad += THREADS) {
    const float4 values = gated(gate, up);
    if (quad + THREADS < quads) gate = gates[quad + THREADS], up = gates[quad + THREADS + quads];
    quantise_quad<true>(values, reinterpret_cast<unsigned*>(product.place_of(0, quad / 8 * Q8_1_BYTES)), quad < quads);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    streamed_experts(const int* starts, const int* n_groups, const int* tokens, const int* dest, const Byte* x, float* y,
                     const Byte* tables, long long first_group, long long offset, long long y_stride, long long out_rows,
                     long long capacity, const __grid_constant__ Streaming plan, const __grid_constant__ Blobs blobs) {
  const long long group = first_group + blockIdx.y;
  const int live = *n_groups, start = max(starts[group], 0), end = min(starts[group + 1], int(capacity));
  const auto is_idle = [&] { return group >= live || start >= end; };
  if (!LIKELY_LIVE && is_idle()) return;

  const StreamedProduct product(blobs.at[blockIdx.y] + offset, plan);
  if (IS_DOWN) {
    start_on_gated(product, reinterpret_cast<const float4*>(x) + group * 16 * plan.parts, 8 * plan.parts, tables);
  } else {
    product.fetch_column(0, x);
    product.start(tables);
  }
  if (is_idle()) return await_all();

  if (!IS_DOWN) return product.finish([&](int row, int, float total) { y[group * y_stride + row] = total; });
  // Loaded now, so that the stores need not wait for them.
  const int first_dest = dest[start], first_token = tokens[start];
  product.finish([&](int row, int, float total) {
    target_in(y, y_stride, out_rows, first_dest, first_token, 1).store(row, total);
#pragma unroll 1
    for (int entry = start + 1; entry < end; ++entry)
      target_in(y, y_stride, out_rows, dest[entry], tokens[entry], 1).store(row, total);
  });
}
