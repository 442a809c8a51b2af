// From a part's integer sums to a float total. Every product shares this, down to the roundings.
#include "blocks.cuh"

constexpr int SCALES = Decoded::SCALES;

// An integer sum that starts here is also a float, and needs no conversion. With one scale that is
// 1.5·2^23 + sum. With two it is the subnormal (2^17 + sum)·2^-149, whose start is small enough to be
// taken off both halves at once, exactly.
constexpr int SUM_START = SCALES == 1 ? 0x4B400000 : 1 << 17;

// x's scale, as Total takes it. This and the factor's 2^49 undo the 2^-149.
__device__ inline float x_scale(unsigned short d) { return from_half(d) * (SCALES == 1 ? 1 : 0x1p100f); }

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
    if (SCALES == 1) return add_to_all(sum, d, counts);
    of_unit = unflushed_fma(sum, d, n ? of_unit : 0);
    if (n == UNIT_PARTS - 1) add_to_all(of_unit, part.factor * 0x1p49f, counts);
  }

 private:
  __device__ void add_to_all(float sum, float factor, bool counts) {
    // The compiler would select after adding, with one more instruction.
    asm("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
        : "+f"(all)
        : "f"(sum), "f"(factor), "r"(int(counts)));
  }
};
