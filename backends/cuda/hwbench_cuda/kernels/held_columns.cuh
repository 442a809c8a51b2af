// One lane multiplies a whole unit of weights by that unit of each column, which it holds in registers.
// Every offset and shift is then a constant, and a scale is decoded once.
#include "unit_sums.cuh"

struct HeldColumn {
  // In shared memory: a unit's q8_1 blocks, padded so that neighbouring lanes read other banks.
  static constexpr int RUNS = UNIT_PARTS * Q8_1_BYTES / 16, PITCH = 16 * (RUNS | 1);
  unsigned codes[UNIT_PARTS][8];
  float fields[UNIT_PARTS][X_FIELDS];

  __device__ void load(const Byte* at) {
    unsigned words[4 * RUNS];
    read_words<16, 4 * RUNS>(words, at);
#pragma unroll
    for (int n = 0; n < UNIT_PARTS; ++n) {
#pragma unroll
      for (int i = 0; i < 8; ++i) codes[n][i] = words[9 * n + 1 + i];
      find_x_fields(words[9 * n], codes[n], fields[n]);
      shuffle<Order, false>(codes[n]);
    }
  }
};

// Of the unit in shared memory, `parts` exist. The others are decoded from the bytes that follow.
#if PACKED
__device__ inline void add_unit(Total (&totals)[COLUMNS], const Byte* unit, int parts, const HeldColumn (&x)[COLUMNS],
                                const Tables&) {
  constexpr int WORDS = (UNIT_BYTES + 3) / 4;
  unsigned words[WORDS + 1] = {};
  read_words<ALIGNMENT, WORDS>(words, unit);
#pragma unroll
  for (int n = 0; n < UNIT_PARTS; ++n) {
    Decoded slice;
    int sums[COLUMNS][SUMS] = {};
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      slice = FORMAT(HeldUnit{words, t}, n);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) add_slice(sums[c], slice, x[c].codes[n] + 2 * t);
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
      totals[c].add(n, slice, sums[c], x[c].fields[n], n < BLOCK_PARTS || counts(n, parts));
  }
}
#else
__device__ inline void add_unit(Total (&totals)[COLUMNS], const Byte* at, int parts, const HeldColumn (&x)[COLUMNS],
                                const Tables& tables) {
  Unit unit;
  unit.read_shared<ALIGNMENT>(at, shared_address(at) % 4);
#pragma unroll
  for (int n = 0; n < UNIT_PARTS; ++n) {
    Decoded decoded;
    int sums[COLUMNS][SCALES];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      unit.side = side;
      decoded = FORMAT(unit, n, tables);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) add_side(sums[c], decoded, side, x[c].codes[n] + 4 * side);
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) totals[c].add(n, decoded, sums[c], x[c].fields[n][0], n < BLOCK_PARTS || counts(n, parts));
  }
}
#endif
