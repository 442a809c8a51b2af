// What the kernels of expert_grouped share. The build defines MOST_GROUPS.
//
// Checking the indices on the host would stall the device. So a token outside x gives a row of NaN,
// and an entry whose dest is outside out is dropped.
#include "unit_sums.cuh"

// By value, so that no copy to the device comes first.
struct Blobs {
  const Byte* at[MOST_GROUPS];
};

__device__ inline Target target_in(float* out, long long stride, long long out_rows, int dest, int token, long long token_rows) {
  return {dest >= 0 && dest < out_rows ? out + dest * stride : nullptr, token < 0 || token >= token_rows};
}
