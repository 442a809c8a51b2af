// Joins the PARTS outputs of a prefill whose keys were split, each weighted by its share of the softmax.
// A thread has eight columns of one head of one token.

#include "fragments.cuh"

constexpr int OCTETS = DIM / 8;

extern "C" __global__ void join_parts(const uint4* parts, const float* part_lse, const int* q_starts, uint4* o, float* lse,
                                      int sequences, int tokens, int heads) {
  const int item = blockIdx.x * blockDim.x + threadIdx.x, row = item / OCTETS, rows = tokens * heads;
  if (row >= rows) return;
  uint4 outputs[PARTS];
  float logs[PARTS], highest = -3.0e38f, total = 0, mixed[8] = {};
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    outputs[part] = __ldg(parts + size_t(part) * rows * OCTETS + item);
    highest = fmaxf(highest, logs[part] = __ldg(part_lse + part * rows + row));
  }
  // Nothing was written for a row that no sequence owns.
  const bool is_owned = row / heads >= __ldg(q_starts) && row / heads < __ldg(q_starts + sequences);
#pragma unroll
  for (int part = 0; part < PARTS && is_owned; ++part) {
    const float weight = __expf(logs[part] - highest);
    total += weight;
#pragma unroll
    for (int i = 0; i < 8; ++i) mixed[i] += widened<ELEMENT>(word_of(outputs[part], i / 2) >> i % 2 * 16) * weight;
  }
  const float factor = __fdividef(1, total == 0 ? 1 : total);
  const auto pair = [&](int i) { return pair_of<ELEMENT>(mixed[i] * factor, mixed[i + 1] * factor); };
  o[item] = {pair(0), pair(2), pair(4), pair(6)};
  if (item % OCTETS == 0) lse[row] = is_owned ? highest + __logf(total) : -INFINITE;
}
