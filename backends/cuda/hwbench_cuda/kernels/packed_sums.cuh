// From a part's integer sums to a float total, in a packed format. Every product shares this, down to
// the roundings. Minimums are multiplied by the sum of x's codes, which is exact, and not by q8_1's s.
#include "slices.cuh"

constexpr int SUMS = Decoded::SCALES == 2 ? 2 : 1, X_FIELDS = Decoded::MINIMUMS ? 2 : 1;

// What a product needs of a q8_1 block beside its codes: d, and for minimums the sum of its values.
// For two minimums that is the sums of each half's codes, as 16-bit integers.
__device__ inline void find_x_fields(unsigned short d, const unsigned (&codes)[8], float* fields) {
  fields[0] = from_half(d) * Decoded::STEP;
  if (!Decoded::MINIMUMS) return;
  int halves[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) halves[i / 4] = __dp4a(int(codes[i]), 0x01010101, halves[i / 4]);
  fields[X_FIELDS - 1] = Decoded::MINIMUMS == 1 ? from_half(d) * (halves[0] + halves[1])
                                                : __uint_as_float(pick(halves[0], halves[1], 0x5410));
}
static_assert(!Decoded::MINIMUMS || Decoded::STEP == 1, "x's d also scales the minimums");

// Adds a slice's products with its two words of x to the part's sums.
__device__ inline void add_slice(int (&sums)[SUMS], const Decoded& slice, const unsigned* x) {
#pragma unroll
  for (int i = 0; i < 2; ++i) sums[i % SUMS] = __dp4a(int(slice.codes[i]), int(x[i]), sums[i % SUMS]);
}

// Of one row and one column.
struct Total {
  float all = 0, of_codes = 0, of_minimums = 0;

  // A part that does not count was decoded from stale bytes.
  __device__ void add(int n, const Decoded& part, const int (&sums)[SUMS], const float* x, bool counts) {
    const float d = x[0], x_sum = x[X_FIELDS - 1];
    if constexpr (Decoded::SCALES == 0) {
      add_product_if(counts, __fmul_rn(sums[0], d), part.d, all);
      if (Decoded::MINIMUMS) add_product_if(counts, x_sum, part.dmin, all);
    } else {
      if (n == 0) of_codes = of_minimums = 0;
      int whole = 0;
#pragma unroll
      for (int s = 0; s < SUMS; ++s) whole += sums[s] * part.scales[s];
      of_codes = __fmaf_rn(whole, d, of_codes);
      if (Decoded::MINIMUMS == 1) of_minimums = __fmaf_rn(int(part.minimums), x_sum, of_minimums);
      if (Decoded::MINIMUMS == 2)
        of_minimums = __fmaf_rn(__dp2a_lo(__float_as_int(x_sum), int(part.minimums), 0), d, of_minimums);
      if (n < UNIT_PARTS - 1) return;
      add_product_if(counts, of_codes, part.d, all);
      if (Decoded::MINIMUMS) add_product_if(counts, of_minimums, part.dmin, all);
    }
  }
};

// The plain kernel's.
struct PlainTotal {
  Total total;

  __device__ float all() const { return total.all; }

  // For a unit of which `parts` exist.
  __device__ void add_unit(const Byte* weights, int parts, const Byte* x, const Tables&) {
#pragma unroll 1
    for (int n = 0; n < min(parts, UNIT_PARTS); ++n) {
      const auto* block = reinterpret_cast<const unsigned*>(x + n * Q8_1_BYTES);
      unsigned codes[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) codes[i] = block[1 + i];
      float fields[X_FIELDS];
      find_x_fields(block[0], codes, fields);
      shuffle<Order, false>(codes);
      Decoded slice;
      int sums[SUMS] = {};
#pragma unroll
      for (int t = 0; t < 4; ++t) add_slice(sums, slice = FORMAT(GlobalUnit{weights, t}, n), codes + 2 * t);
      total.add(n, slice, sums, fields, true);
    }
  }
};
