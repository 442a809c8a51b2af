// The weighted sum of each token's entries. A thread has eight columns.

#include "expert_runs.cuh"

constexpr int AT_ONCE = 8;

extern "C" __global__ void sum_entries(const uint4* parts, const float* weights, const int* ids, uint4* y, int octets, int top_k, int experts) {
  const int octet = blockIdx.y * blockDim.x + threadIdx.x;
  if (octet >= octets) return;
  float2 totals[4] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += AT_ONCE) {
    uint4 rows[AT_ONCE];
    int named[AT_ONCE];
    float factors[AT_ONCE];
    // Rows that no expert wrote are loaded too, so that no load waits for another.
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const size_t entry = size_t(blockIdx.x) * top_k + min(first + i, top_k - 1);
      rows[i] = stream(parts + entry * octets + octet, first + i < top_k);
      named[i] = first + i < top_k ? __ldg(ids + entry) : -1, factors[i] = __ldg(weights + entry);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const bool is_expert = unsigned(named[i]) < unsigned(experts);
      const float factor = is_expert ? factors[i] : part_of_no_expert(named[i]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 pair = bf16_values(is_expert ? word_of(rows[i], word) : 0);
        totals[word].x += pair.x * factor, totals[word].y += pair.y * factor;
      }
    }
  }
  const auto pair = [&](int word) { return pair_of<BF16>(totals[word].x, totals[word].y); };
  y[size_t(blockIdx.x) * octets + octet] = {pair(0), pair(1), pair(2), pair(3)};
}
