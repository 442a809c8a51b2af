// Decoders of ggml's packed formats, whose codes are plain bit fields. CUDA C++ and HIP share them.
//
// A unit is the blocks of 256 neighbouring values, and has eight parts of 32. A decoder gives one of
// four slices of part n: slice t is values 4t to 4t + 3 and 4t + 16 to 4t + 19, which is what lane
// 4g + t gives an int8 tensor core. Every format keeps a slice in bytes 4t to 4t + 3 of runs of 16.
//
// `Bytes` reads a unit: byte(), half() and word() at an offset, own(offset) for the word 4t further on,
// and t itself. The file that includes this one first defines DECODER (a function's qualifiers),
// from_half, from_bits, byte_of, signed_byte_of, masked_or, masked_xor and e2m1_doubled.

// value = d · STEP · scale · code + dmin · minimum
//
// With no SCALES, d and dmin are the part's own, and its scale and minimum are 1. Otherwise they are
// the unit's, and a part has one or two scales and up to as many minimums, each for an equal share.
template <int SCALE_COUNT, int MINIMUM_COUNT, int STEPS_IN_ONE = 1> struct Slice {
  static constexpr int SCALES = SCALE_COUNT, MINIMUMS = MINIMUM_COUNT;
  // Signed fields are left at the tops of their bytes, which spares extending their signs.
  static constexpr float STEP = 1.f / STEPS_IN_ONE;
  unsigned codes[2];  // Signed bytes.
  float d, dmin = 0;
  int scales[2] = {1, 1};
  unsigned minimums = 1;  // Unsigned bytes.

  // Which value code i is, less 4t.
  DECODER static constexpr int value_at(int i) { return i % 4 + i / 4 * 16; }

  // In ggml's order, so that zeros get its signs.
  DECODER float scale(int half) const { return d * STEP * scales[SCALES == 2 ? half : 0]; }
  DECODER float minimum(int half) const { return dmin * byte_of(minimums, MINIMUMS == 2 ? half : 0); }
};

constexpr unsigned LOW_NIBBLES = 0x0F0F0F0F, TOP_BITS = 0x80808080;

// With bit `from` of each byte at bit `to`.
DECODER unsigned moved(unsigned word, int from, int to) {
  return from > to ? word >> (from - to) : word << (to - from);
}

// Eight blocks of d and 16 bytes, with values 0 to 15 in their low nibbles. Codes count from -8.
template <class Bytes> DECODER auto Q4_0(const Bytes& unit, int n) {
  const unsigned nibbles = unit.own(18 * n + 2);
  return Slice<0, 0, 16>{
      {masked_xor(nibbles << 4, ~LOW_NIBBLES, TOP_BITS), masked_xor(nibbles, ~LOW_NIBBLES, TOP_BITS)},
      unit.half(18 * n)};
}

// Eight blocks of d, the minimum, and nibbles as in Q4_0.
template <class Bytes> DECODER auto Q4_1(const Bytes& unit, int n) {
  const unsigned both = unit.word(20 * n), nibbles = unit.own(20 * n + 4);
  return Slice<0, 1>{{nibbles & LOW_NIBBLES, nibbles >> 4 & LOW_NIBBLES}, from_half(both), from_half(both >> 16)};
}

// Of 32 bits, one for each value, the slice's four for this half. Each lands at bit `to` of a byte,
// among other bits: the product lays down copies of the four, seven bits apart.
DECODER unsigned fifth_bits(unsigned all, int t, int half, int to) {
  return byte_of(all >> 4 * t & LOW_NIBBLES, 2 * half) * (0x00204081u << to);
}

// Eight blocks of d, 32 fifth bits, and nibbles as in Q4_0. Codes count from -16.
template <class Bytes> DECODER auto Q5_0(const Bytes& unit, int n) {
  const unsigned high = unit.word(22 * n + 2), nibbles = unit.own(22 * n + 6);
  Slice<0, 0, 8> slice{{}, unit.half(22 * n)};
#pragma unroll
  for (int half = 0; half < 2; ++half)
    slice.codes[half] = masked_xor(fifth_bits(high, unit.t, half, 7), TOP_BITS,
                                   masked_or(moved(nibbles, 4 * half, 3), LOW_NIBBLES << 3, TOP_BITS));
  return slice;
}

// Eight blocks of d, the minimum, and codes as in Q5_0.
template <class Bytes> DECODER auto Q5_1(const Bytes& unit, int n) {
  const unsigned both = unit.word(24 * n), high = unit.word(24 * n + 4), nibbles = unit.own(24 * n + 8);
  Slice<0, 1> slice{{}, from_half(both), from_half(both >> 16)};
#pragma unroll
  for (int half = 0; half < 2; ++half)
    slice.codes[half] = masked_or(fifth_bits(high, unit.t, half, 4), 0x10101010, nibbles >> 4 * half & LOW_NIBBLES);
  return slice;
}

// Eight blocks of d and 32 signed bytes.
template <class Bytes> DECODER auto Q8_0(const Bytes& unit, int n) {
  return Slice<0, 0>{{unit.own(34 * n + 2), unit.own(34 * n + 18)}, unit.half(34 * n)};
}

// Nibbles that are looked up where they lie give low and high ones in turn.
struct NibblesInTurn : Slice<0, 0> {
  DECODER static constexpr int value_at(int i) { return i / 2 + i % 2 * 16; }
};

// Eight blocks of an E8M0 scale and E2M1 nibbles, which lie as in Q4_0.
template <class Bytes> DECODER auto MXFP4(const Bytes& unit, int n) {
  const unsigned nibbles = unit.own(17 * n + 1);
  // The doubled levels need 2^(e - 128), which is subnormal for e = 0 and 1.
  const int e = unit.byte(17 * n), normal = (e - 1) * (1 << 23), subnormal = (e + 1) * (1 << 21);
  return NibblesInTurn{
      {{e2m1_doubled(nibbles, 0), e2m1_doubled(nibbles, 1)}, from_bits(normal > subnormal ? normal : subnormal)}};
}

// 16 bytes of a scale and a minimum; two runs of 32 bytes, each with two bits of four parts; d; dmin.
template <class Bytes> DECODER auto Q2_K(const Bytes& unit, int n) {
  const unsigned both = unit.word(80), numbers = unit.word(n / 2 * 4);
  Slice<2, 2> slice{{}, from_half(both), -from_half(both >> 16)};
  slice.minimums = (numbers >> 4 & LOW_NIBBLES) >> n % 2 * 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    slice.codes[half] = unit.own(16 + n / 4 * 32 + 16 * half) >> n % 4 * 2 & 0x03030303;
    slice.scales[half] = byte_of(numbers & LOW_NIBBLES, n % 2 * 2 + half);
  }
  return slice;
}

// 32 bytes with a third bit of each part; two bits as in Q2_K; the 16 scales' low nibbles, and their two
// high bits; d. Codes count from -4, and scales from -32.
template <class Bytes> DECODER auto Q3_K(const Bytes& unit, int n) {
  const unsigned low = moved(unit.word(96 + n / 2 % 2 * 4), n / 4 * 4, 2), high = moved(unit.word(104), n / 2 * 2, 6);
  const unsigned scales = masked_xor(high, 0xC0C0C0C0, masked_or(low, 0x3C3C3C3C, TOP_BITS));
  Slice<2, 0, 32 * 4> slice{{}, unit.half(108)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned two = moved(unit.own(32 + n / 4 * 32 + 16 * half), n % 4 * 2, 5);
    slice.codes[half] = masked_xor(moved(unit.own(16 * half), n, 7), TOP_BITS, masked_or(two, 0x60606060, TOP_BITS));
    slice.scales[half] = signed_byte_of(scales, n % 2 * 2 + half);
  }
  return slice;
}

// d; dmin; the first four parts' 6-bit scales, and their minimums; the other four's low nibbles of both.
// Those four keep their two high bits in the tops of the first eight bytes.
template <class Bytes> DECODER Slice<1, 1> with_six_bit_scales(const Bytes& unit, int n) {
  const auto number = [&](int which) {
    const unsigned first = unit.word(4 + 4 * which), nibbles = unit.word(12) >> 4 * which & LOW_NIBBLES;
    return byte_of(n < 4 ? first & 0x3F3F3F3F : masked_or(first >> 2, 0x30303030, nibbles), n % 4);
  };
  const unsigned both = unit.word(0);
  return {{}, from_half(both), -from_half(both >> 16), {int(number(0))}, number(1)};
}

// Those 16 bytes; four runs of 32 bytes, each with a nibble of two parts.
template <class Bytes> DECODER auto Q4_K(const Bytes& unit, int n) {
  Slice<1, 1> slice = with_six_bit_scales(unit, n);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    slice.codes[half] = unit.own(16 + n / 2 * 32 + 16 * half) >> n % 2 * 4 & LOW_NIBBLES;
  return slice;
}

// The same 16 bytes; 32 with a fifth bit of each part; nibbles as in Q4_K.
template <class Bytes> DECODER auto Q5_K(const Bytes& unit, int n) {
  Slice<1, 1> slice = with_six_bit_scales(unit, n);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    slice.codes[half] = masked_or(moved(unit.own(16 + 16 * half), n, 4), 0x10101010,
                                  unit.own(48 + n / 2 * 32 + 16 * half) >> n % 2 * 4 & LOW_NIBBLES);
  return slice;
}

// Two runs of 64 bytes, each with a nibble of four parts; two high bits as in Q2_K; 16 signed scales; d.
// Codes count from -32.
template <class Bytes> DECODER auto Q6_K(const Bytes& unit, int n) {
  Slice<2, 0, 4> slice{{}, unit.half(208)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned low = moved(unit.own(n / 4 * 64 + n % 2 * 32 + 16 * half), n / 2 % 2 * 4, 2);
    const unsigned high = moved(unit.own(128 + n / 4 * 32 + 16 * half), n % 4 * 2, 6);
    slice.codes[half] = masked_xor(high, 0xC0C0C0C0, masked_or(low, 0x3C3C3C3C, TOP_BITS));
    slice.scales[half] = signed_byte_of(unit.word(192 + n / 2 * 4), n % 2 * 2 + half);
  }
  return slice;
}
