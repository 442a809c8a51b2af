// What the two mat-vec kernels share, so that they give the same bits.
//
// A tile is 16 rows, and is cut along k into chunks of four units. A block takes some tiles, and
// their chunks go to its warps in runs. Four neighbouring lanes take a row's four units, and
// each adds up its parts in order. Then the four lanes are added, and then the runs that share a row.
// `Columns` gives count, x(column) and target(column).
#include "blocks.cuh"

constexpr int TILE_ROWS = 16, CHUNK_UNITS = 4, CHUNK_PARTS = CHUNK_UNITS * UNIT_PARTS;

struct Matrix {
  const Byte* bytes;
  unsigned stride;
  int rows, parts;

  __device__ int row_bytes() const { return unsigned(parts) * UNIT_BYTES / UNIT_PARTS; }
  __device__ int chunks() const { return unsigned(parts + CHUNK_PARTS - 1) / CHUNK_PARTS; }
};

// A block has `tiles` tiles. Each warp gets `run` of their chunks, and the first `longer` one more.
struct Sharing {
  int tiles, run, longer;

  __device__ int start_of(int warp) const { return warp * run + min(warp, longer); }
};

// Where a column's results go, if anywhere.
struct Target {
  float* y;
  bool spoilt;

  __device__ void store(int row, float total) const {
    if (y) y[row] = spoilt ? __int_as_float(0x7FC00000) : total;
  }
};

// An integer sum that starts here is also the float 1.5·2^23 + sum, and needs no conversion.
constexpr int SUM_START = 0x4B400000;

constexpr int SCALES = Decoded::SCALES;

__device__ inline float scaled(const int (&sums)[SCALES], const float (&scales)[SCALES]) {
  constexpr float START = 12582912;
  // A scale has at most 17 bits, so its product with START is exact.
  const float first = __fmaf_rn(__int_as_float(sums[0]), scales[0], __fmul_rn(scales[0], -START));
  if (SCALES == 1) return first;
  return __fmaf_rn(__fsub_rn(__int_as_float(sums[SCALES - 1]), START), scales[SCALES - 1], first);
}

// With one part of x, whose codes are in the same order, before x's scale.
__device__ inline float product(const Decoded& part, const unsigned* x) {
  int sums[SCALES];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int& sum = sums[i * SCALES / 8];
    sum = __dp4a(int(part.codes[i]), int(x[i]), i % (8 / SCALES) ? sum : SUM_START);
  }
  return scaled(sums, part.scales);
}

__device__ inline float over_four_lanes(float total) {
  total = __fadd_rn(total, __shfl_xor_sync(~0u, total, 1));
  return __fadd_rn(total, __shfl_xor_sync(~0u, total, 2));
}
