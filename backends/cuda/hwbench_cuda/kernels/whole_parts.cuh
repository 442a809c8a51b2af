// Any format's parts, decoded whole by one lane from a unit in its registers.
#include "panels.cuh"
#include "parts.cuh"
#include "tables.cuh"
#if PACKED
#include "slices.cuh"
#else
#include "blocks.cuh"
#endif

// A unit's bytes, and then at least one word of anything.
constexpr int UNIT_WORDS = (UNIT_BYTES + 3) / 4 + 1;

// What a part's integer sums are multiplied by, and then its minimums.
struct alignas(4 * (SCALES_A_PART + MINIMUMS_A_PART)) Factors {
  float of[SCALES_A_PART + MINIMUMS_A_PART];
};

struct WholePart {
  unsigned codes[8];
  Factors factors;
};

#if PACKED
__device__ inline WholePart whole_part(const unsigned* words, int n, const Tables&) {
  WholePart part;
  Decoded slice;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    slice = FORMAT(HeldUnit{words, t}, n);
    part.codes[2 * t] = slice.codes[0], part.codes[2 * t + 1] = slice.codes[1];
  }
  shuffle<Order, true>(part.codes);
#pragma unroll
  for (int i = 0; i < SCALES_A_PART; ++i) part.factors.of[i] = slice.scale(i) * WEIGHTS_FACTOR;
#pragma unroll
  for (int i = 0; i < MINIMUMS_A_PART; ++i) part.factors.of[SCALES_A_PART + i] = slice.minimum(i);
  return part;
}
#else
__device__ inline WholePart whole_part(const unsigned* words, int n, const Tables& tables) {
  Unit unit;
  unit.take(words);
  const Part decoded(unit, n, tables);
  WholePart part;
#pragma unroll
  for (int i = 0; i < 8; ++i) part.codes[i] = decoded.codes[i];
#pragma unroll
  for (int i = 0; i < SCALES_A_PART; ++i)
    part.factors.of[i] = decoded.side.scales[i] * (decoded.side.factor * WEIGHTS_FACTOR);
  return part;
}
#endif

// An integer sum that starts here is also a float, and needs no conversion. With one scale that is
// 1.5·2^23 + sum. With two it is subnormal, and starts just high enough to stay positive, so that
// little is rounded away before the start is taken off again. Signed fields fill their bytes.
constexpr int SUM_START =
    SCALES_A_PART == 1 ? 0x4B400000 : 16 * 128 * (PACKED && !MINIMUMS_A_PART ? 128 : LARGEST_CODE);

// What takes the start off a row's scaled sums. It is exact, since scales have few bits.
__device__ inline float less_start(const Factors& row) {
  const float scales = SCALES_A_PART == 1 ? row.of[0] : __fadd_rn(row.of[0], row.of[SCALES_A_PART - 1]);
  return unflushed_fma(scales, __int_as_float(SUM_START | 0x80000000), -0.f);
}

// Both kernels add up a row's parts in order, through this, and so give the same bits.
__device__ inline void add_part(float& total, const int (&sums)[SCALES_A_PART], const Factors& row, float less,
                                const float (&x)[PANEL_FIELDS]) {
#pragma unroll
  for (int i = 0; i < SCALES_A_PART; ++i) less = unflushed_fma(__int_as_float(sums[i]), row.of[i], less);
  total = __fmaf_rn(less, x[0], total);
#pragma unroll
  for (int i = 0; i < MINIMUMS_A_PART; ++i) total = __fmaf_rn(row.of[SCALES_A_PART + i], x[1 + i], total);
}
