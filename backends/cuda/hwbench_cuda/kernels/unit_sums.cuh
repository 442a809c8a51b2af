// What every mat-vec kernel shares: the format's `Total`, and where results go. The build defines ALIGNMENT.
#include "parts.cuh"
#include "tables.cuh"
#if PACKED
#include "packed_sums.cuh"
#else
#include "sums.cuh"
#endif

// By way of a shuffle, from which the compiler learns that all the lanes agree.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

__device__ inline int skew_of(const Byte* at) {
  return ALIGNMENT == 16 ? 0 : reinterpret_cast<unsigned long long>(at) % 16;
}

// Whether part n of a unit is among the `parts` that a row has from that unit on. Blocks count whole.
__device__ inline bool counts(int n, int parts) { return n / BLOCK_PARTS * BLOCK_PARTS < parts; }

// Where a column's results go, if anywhere.
struct Target {
  float* y;
  bool spoilt;

  __device__ void store(int row, float total) const {
    if (y) y[row] = spoilt ? __int_as_float(0x7FC00000) : total;
  }
};
