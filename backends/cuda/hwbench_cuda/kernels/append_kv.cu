// append_kv. A thread moves OCTETS runs of eight values, of k and of v. With APART, it has only one of the two.
//
// A decoding step's few tokens take as long as one load, so every instruction before that load shows. That is
// why the strides are compiled in. They are in octets.

#include "fragments.cuh"

constexpr unsigned HEAD_OCTETS = DIM / 8, TOKEN_OCTETS = HEADS * HEAD_OCTETS;

__device__ inline void store(uint4* to, uint4 octet, float) { *to = octet; }

__device__ inline void store(uint2* to, uint4 octet, float factor) {
  const auto codes = [&](unsigned pair) { return pair_of<E4M3>(widened<ELEMENT>(pair) * factor, widened<ELEMENT>(pair >> 16) * factor); };
  *to = {__byte_perm(codes(octet.x), codes(octet.y), 0x5410), __byte_perm(codes(octet.z), codes(octet.w), 0x5410)};
}

extern "C" __global__ void __launch_bounds__(THREADS)
append_kv(const int* slots, const uint4* k, const uint4* v, STORED* k_cache, STORED* v_cache, unsigned last_octet, unsigned capacity,
          float k_factor, float v_factor) {
  if (APART && blockIdx.y) k = v, k_cache = v_cache, k_factor = v_factor;
  uint4 keys[OCTETS], values[OCTETS];
  unsigned slot[OCTETS], column[OCTETS];
#pragma unroll
  for (int i = 0; i < OCTETS; ++i) {
    // Spare threads repeat the last octet.
    const unsigned octet = min((blockIdx.x * OCTETS + i) * THREADS + threadIdx.x, last_octet), token = octet / TOKEN_OCTETS;
    const size_t at = octet + size_t(token) * (TOKEN_STRIDE - TOKEN_OCTETS);
    keys[i] = k[at];
    if (!APART) values[i] = v[at];
    slot[i] = __ldg(slots + token), column[i] = octet % TOKEN_OCTETS;
  }
  // Without it, the compiler loads a row only once its slot has come and is good: two latencies for one.
  __syncwarp();
#pragma unroll
  for (int i = 0; i < OCTETS; ++i) {
    const size_t at = size_t(slot[i]) * SLOT_STRIDE + size_t(slot[i] / PAGE) * (PAGE_STRIDE - size_t(PAGE) * SLOT_STRIDE) +
                      column[i] + size_t(column[i] / HEAD_OCTETS) * (size_t(HEAD_STRIDE) - HEAD_OCTETS);
    if (slot[i] >= capacity) continue;
    store(k_cache + at, keys[i], k_factor);
    if (!APART) store(v_cache + at, values[i], v_factor);
  }
}
