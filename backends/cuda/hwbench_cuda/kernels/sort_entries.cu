// Sorts the entries by expert, and cuts each expert's into runs of at most `longest`. Every block counts them all,
// and places those of its own experts.
//
// Their order within an expert changes from launch to launch. No entry's result depends on its place.

#include "expert_runs.cuh"

constexpr int THREADS = 1024, AT_ONCE = 8;

template <class Visit> __device__ inline void for_each_entry(const int* ids, int entries, int experts, Visit visit) {
#pragma unroll 1
  for (int first = threadIdx.x; first < entries; first += AT_ONCE * THREADS) {
    int named[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) named[i] = first + i * THREADS < entries ? __ldg(ids + first + i * THREADS) : -1;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (unsigned(named[i]) < unsigned(experts)) visit(first + i * THREADS, named[i]);
  }
}

__device__ inline int2 up_to_this_lane(int2 sums) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int2 lower = {__shfl_up_sync(ALL_LANES, sums.x, distance), __shfl_up_sync(ALL_LANES, sums.y, distance)};
    if (threadIdx.x % 32 >= distance) sums.x += lower.x, sums.y += lower.y;
  }
  return sums;
}

// A thread has one expert.
extern "C" __global__ void __launch_bounds__(THREADS) sort_entries(const int* ids, int* order, Run* runs, int entries, int experts, int longest) {
  __shared__ int places[THREADS];
  __shared__ bool is_placed_here[THREADS];
  __shared__ int2 of_warps[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  places[threadIdx.x] = 0;
  __syncthreads();
  for_each_entry(ids, entries, experts, [&](int, int expert) { atomicAdd(&places[expert], 1); });
  __syncthreads();

  const int count = places[threadIdx.x], own_runs = ceil_div(count, longest);
  const int2 in_warp = up_to_this_lane({count, own_runs});
  if (lane == 31) of_warps[warp] = in_warp;
  __syncthreads();
  const int2 earlier = lane < warp ? of_warps[lane] : int2{};
  const int first = __reduce_add_sync(ALL_LANES, earlier.x) + in_warp.x - count;
  const int end_run = __reduce_add_sync(ALL_LANES, earlier.y) + in_warp.y;
  const bool is_own = threadIdx.x % gridDim.x == blockIdx.x;
  places[threadIdx.x] = first, is_placed_here[threadIdx.x] = is_own;
  if (is_own && threadIdx.x == THREADS - 1) runs[0] = {0, 0, end_run};
#pragma unroll 1
  for (int i = 0; i < own_runs && is_own; ++i)
    runs[1 + end_run - own_runs + i] = {int(threadIdx.x), first + i * longest, min(count - i * longest, longest)};
  __syncthreads();
  for_each_entry(ids, entries, experts, [&](int entry, int expert) {
    if (is_placed_here[expert]) order[atomicAdd(&places[expert], 1)] = entry;
  });
}
