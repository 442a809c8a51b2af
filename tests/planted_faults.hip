// Each function is right, and has one mistake if WRONG is set. test_hip_faults.py finds a line by
// the word in its comment. They share one entry point, so that they are compiled once.
#include <hip/hip_runtime.h>

#define PLANTED(name) __device__ void name(bool WRONG, float* x, float* y, int* flags, int t, int b)

PLANTED(overlapping_blocks) {
  y[b * (WRONG ? 63 : 64) + t] = b;  // overlap
}

PLANTED(one_value_from_all) {
  y[3] = WRONG ? b : 7;  // everyone
}

PLANTED(neighbour_in_place) {
  const int next = (b * 64 + t + 1) % 256;
  const float value = x[next];  // neighbour
  (WRONG ? x : y)[b * 64 + t] = value;  // shifted
}

PLANTED(global_scratch) {
  y[b * 64 + t] = t;  // scratch
  if (!WRONG) __syncthreads();
  x[b * 64 + t] = y[b * 64 + 63 - t];  // mirror
}

PLANTED(total) {
  if (t) return;
  if (WRONG) *y += x[b];  // lost
  else atomicAdd(y, x[b]);
}

PLANTED(zeroed_by_one_block) {
  if (WRONG && b == 0 && t == 0) *y = 0;  // zeroing
  __syncthreads();
  atomicAdd(y, 1);  // counting
}

PLANTED(lock) {
  if (t % 32) return;
  while (atomicCAS(flags + (WRONG ? b : 0), 0, 1)) {}
  __threadfence();
  *y += 1;  // guarded
  __threadfence();
  atomicExch(flags + (WRONG ? b : 0), 0);
}

__device__ unsigned finished;

// The last block to finish adds up the parts.
__device__ void split_k(bool releases, bool acquires, bool last_by_counter, float* x, float* y, int t, int b) {
  __shared__ bool is_last;
  x[b * 64 + t] = b + 1;  // part
  if (releases) __threadfence();
  __syncthreads();
  if (t == 0) {
    const unsigned earlier = atomicAdd(&finished, 1);
    is_last = (last_by_counter ? earlier : b) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last) return;
  if (acquires) __threadfence();
  for (unsigned k = 0; k < gridDim.x; ++k) y[t] += x[k * 64 + 63 - t];  // gather
  if (t == 0) finished = 0;
}
PLANTED(split_k_fence) { split_k(!WRONG, true, true, x, y, t, b); }
PLANTED(split_k_acquire) { split_k(true, !WRONG, true, x, y, t, b); }
PLANTED(split_k_order) { split_k(true, true, !WRONG, x, y, t, b); }

// Every block waits for all the others, and keeps its LDS and its local array meanwhile.
PLANTED(grid_barrier) {
  __shared__ float kept[64];
  float own[4];
  for (int i = 0; i < flags[1] + 4; ++i) own[i] = b + i;
  kept[t] = x[b * 64 + t] = b;
  __syncthreads();
  if (t == 0) {
    __hip_atomic_fetch_add(flags, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
    while (__hip_atomic_load(flags, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT) < gridDim.x + WRONG) {}  // waiting
  }
  __syncthreads();
  y[b * 64 + t] = x[(b + 1) % gridDim.x * 64] + kept[63 - t] - own[flags[1]];
}

// Block 0 reads what block 3 wrote, and has heard of it only through the two between them.
PLANTED(relay) {
  if (t) return;
  if (b == 3) x[0] = 5;  // news
  else if (b != 2 || !WRONG) while (!atomicAdd(flags + b + 1, 0)) {}
  __threadfence();
  if (b == 0) y[0] = x[0];  // heard
  atomicExch(flags + b, 1);
}

// A fence for the block alone does not refresh its cache.
PLANTED(acquire_scope) {
  if (t || b > 1) return;
  if (b == 1) {
    x[0] = 5;
    __hip_atomic_store(flags, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
    return;
  }
  while (!__hip_atomic_load(flags, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)) {}
  if (WRONG) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  else __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
  y[0] = x[0];  // stale
}

PLANTED(waves_in_turn) {
  __shared__ int turn;
  if (t == 0) turn = 0;
  __syncthreads();
  if (b || t % 32) return;
  while (!WRONG && atomicAdd(&turn, 0) != t / 32) {}
  __threadfence_block();
  *y = 2 * *y + t + 1;  // turn
  __threadfence_block();
  atomicAdd(&turn, 1);
}

PLANTED(lds_flag) {
  __shared__ int found[2];
  found[1] = WRONG ? t : 1;  // flagged
  __syncthreads();
  y[b * 64 + t] = found[1];
}

// Half of the tile is written. A maximum hides NaN and zero.
PLANTED(undefined_value) {
  __shared__ float tile[64], padding[64];
  if (t < 32) tile[t] = 1;
  __syncthreads();
  const float unused = padding[t];
  const float largest = fmaxf(tile[t % 32], tile[WRONG ? 40 : 8]);  // maximum
  y[b * 64 + t] = flags[0] * __float_as_int(unused) + largest;  // result
}

PLANTED(undefined_address) {
  __shared__ int rows[64];
  if (t < 63 || !WRONG) rows[t] = t;
  __syncthreads();
  const int row = rows[t] & 63;  // row
  y[b * 64 + t] = x[row];  // lookup
}

PLANTED(local_index) {
  float sums[4] = {};
  for (int i = 0; i < 4 + WRONG; ++i) sums[i] += x[i];  // index
  y[b * 64 + t] = sums[3];
}

__device__ float sum_of_five(const float* values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 5; ++i) sum += values[i];  // pointer
  return sum;
}

PLANTED(local_pointer) {
  const float four[4] = {x[0], x[1], x[2], x[3]}, five[5] = {x[0], x[1], x[2], x[3], x[4]};
  if (WRONG) y[b * 64 + t] = sum_of_five(four);
  else y[b * 64 + t] = sum_of_five(five);
}

__device__ __attribute__((noinline)) float element(const float* values, int at) {
  return values[at];  // element
}

PLANTED(far_from_a_local) {
  float near[4], others[512];
  for (int i = 0; i < 512; ++i) near[i % 4] = others[i] = x[i % 4];
  y[b * 64 + t] = element(near, flags[0] + (WRONG ? 100 : 3)) + element(others, flags[0]);
}

// The compiler would drop this access.
PLANTED(constant_offset) {
  const float pair[2] = {x[0], x[1]}, *first = pair;
  if (WRONG) y[b * 64 + t] = first[9];  // dropped
  else y[b * 64 + t] = first[1];
}

__constant__ float low[4] = {1, 2, 3, 4}, high[4] = {5, 6, 7, 8};
__device__ float counts[4], totals[4];

// Through memory, so that the compiler cannot tell where the pointer came from.
__device__ float* laundered(float* pointer, const int* zero) {
  float* pointers[2] = {pointer, nullptr};
  return pointers[*zero];
}

PLANTED(next_constant) {
  y[b * 64 + t] = laundered(low, flags)[WRONG ? 4 : 3] + laundered(high, flags)[0];  // table
}

PLANTED(previous_variable) {
  if (b || t) return;
  laundered(counts, flags)[0] = 1;
  laundered(totals, flags)[WRONG ? -1 : 0] = 2;  // tally
  y[0] = counts[0] + totals[0];
}

// To work out an address past the end is harmless.
PLANTED(next_lds_array) {
  __shared__ float first[32], second[32];
  float *by_index = &first[t], *by_sum = second + t;
  if (t < 32) *by_index = *by_sum = 1;
  __syncthreads();
  y[b * 64 + t] = second[0] + first[WRONG ? t : t / 2];  // next
}

PLANTED(lds_pointer) {
  __shared__ float before[64], middle[64], after[64];
  before[t] = middle[t] = after[t] = 1;
  __syncthreads();
  const float* row = middle + int(x[0]);
  y[b * 64 + t] = row[WRONG ? t : t - 1] + before[t] * after[t];  // onwards
}

// The test's y begins where its x ends.
PLANTED(next_tensor) {
  y[b * 64 + t] = x[b * 64 + t + (WRONG ? 256 : 0)];  // beyond
}

PLANTED(wrapped_offset) {
  const int stride = flags[0] + (1 << 30);
  const long long start = WRONG ? (b + 2) * stride : (b + 2ll) * stride;
  y[b * 64 + t] = x[start - (b + 2ll << 30)];  // wrapped
}

#define ALL(each)                                                                                  \
  each(overlapping_blocks) each(one_value_from_all) each(neighbour_in_place) each(global_scratch)  \
  each(total) each(zeroed_by_one_block) each(lock) each(split_k_fence) each(split_k_order)         \
  each(grid_barrier) each(relay) each(waves_in_turn) each(lds_flag) each(undefined_value)          \
  each(undefined_address) each(local_index) each(local_pointer) each(next_lds_array)               \
  each(lds_pointer) each(next_tensor) each(wrapped_offset) each(split_k_acquire)                   \
  each(acquire_scope) each(far_from_a_local) each(constant_offset) each(next_constant)             \
  each(previous_variable)

extern "C" __global__ void kernel(float* x, float* y, int* flags, int which, int wrong) {
#define CHOOSE(name) if (which-- == 0) name(wrong, x, y, flags, threadIdx.x, blockIdx.x);
  ALL(CHOOSE)
}
