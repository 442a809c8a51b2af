// From a part's integer sums to a float total, in a format of blocks.cuh. Every product shares this,
// down to the roundings.
#include "blocks.cuh"

constexpr int SCALES = Decoded::SCALES, X_FIELDS = 1;

// An integer sum that starts here is also a float, and needs no conversion. With one scale that is
// 1.5·2^23 + sum. With two it is the subnormal (2^17 + sum)·2^-149, whose start is small enough to be
// taken off both halves at once, exactly.
constexpr int SUM_START = SCALES == 1 ? 0x4B400000 : 1 << 17;

// x's scale, as Total takes it. This and the factor's 2^49 undo the 2^-149.
__device__ inline float x_scale(unsigned short d) { return from_half(d) * (SCALES == 1 ? 1 : 0x1p100f); }
__device__ inline void find_x_fields(unsigned short d, const unsigned (&)[8], float* fields) {
  fields[0] = x_scale(d);
}

// Adds a side's products with its four words of x to the part's sums, which side 0 starts.
__device__ inline void add_side(int (&sums)[SCALES], const Decoded& decoded, int side, const unsigned* x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int& sum = sums[i * SCALES / 4];
    if (side == 0 && i % (4 / SCALES) == 0) sum = SUM_START;
#pragma unroll
    for (int term = 0; term < Decoded::TERMS; ++term) sum = __dp4a(int(decoded.term(term)[i]), int(x[i]), sum);
  }
}

// Of one row and one column.
struct Total {
  float all = 0, of_unit = 0;

  // A part that does not count was decoded from stale bytes.
  __device__ void add(int n, const Decoded& part, const int (&sums)[SCALES], float d, bool counts) {
    // Not by negating, which would flush it.
    const float less_start = __int_as_float(SUM_START | 0x80000000);
    // A scale has at most 17 bits, so its product with the start is exact.
    float sum = -0.f;
#pragma unroll
    for (int s = 0; s < SCALES; ++s) sum = unflushed_fma(part.scales[s], less_start, sum);
#pragma unroll
    for (int s = 0; s < SCALES; ++s) sum = unflushed_fma(__int_as_float(sums[s]), part.scales[s], sum);
    if (SCALES == 1) return add_product_if(counts, sum, d, all);
    of_unit = unflushed_fma(sum, d, n ? of_unit : 0);
    if (n == UNIT_PARTS - 1) add_product_if(counts, of_unit, part.factor * 0x1p49f, all);
  }
};

// The plain kernel's.
struct PlainTotal {
  Total total;

  __device__ float all() const { return total.all; }

  // For a unit of which `parts` exist.
  __device__ void add_unit(const Byte* weights, int parts, const Byte* x, const Tables& tables) {
    Unit unit;
    unit.read(weights, parts * UNIT_BYTES / UNIT_PARTS);
#pragma unroll
    for (int n = 0; n < UNIT_PARTS; ++n) {
      if (n >= parts) break;
      const auto* block = reinterpret_cast<const unsigned*>(x + n * Q8_1_BYTES);
      const Part part(unit, n, tables);
      int sums[SCALES];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        int& sum = sums[i * SCALES / 8];
        sum = __dp4a(int(part.codes[i]), int(block[1 + i]), i % (8 / SCALES) ? sum : SUM_START);
      }
      total.add(n, part.side, sums, x_scale(block[0]), true);
    }
  }
};
