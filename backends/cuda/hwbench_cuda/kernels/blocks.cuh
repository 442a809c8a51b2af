// ggml's block formats, as they lie in memory. Each decoder gives part n of a unit.
#include "units.cuh"

// threadIdx.y is 0. A known constant would be moved into a register again before every use.
__device__ inline unsigned in_register(unsigned constant) { return constant ^ threadIdx.y; }

// Values 8g to 8g+7, from eight nibbles that each pick one of the format's levels.
template <class P> __device__ inline void set_picked(P& part, int g, unsigned picks) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    part.codes[2 * g + i] = pick(in_register(LEVELS_0), LEVELS_1, half_of(picks, i));
}

// Negates the bytes where `mask` is all ones. None is zero, so one subtraction serves all four.
__device__ inline unsigned negated_where(unsigned bytes, unsigned mask) {
  return (bytes & ~mask) | ((0x01010100 - bytes) & mask);
}

// d·(2·step + 1), in one exact operation.
__device__ inline float odd_multiple(float d, unsigned step) { return fmaf(step, 2 * d, d); }

// d; then for each part, four indices, 4×7 signs and a 4-bit scale.
__device__ inline Part<1> IQ2_XXS(const Unit& unit, int n, const Tables& tables) {
  const unsigned indices = unit.word(2 + 8 * n), rest = unit.word(6 + 8 * n);
  Part<1> part{{}, {odd_multiple(unit.half(0) / 8, rest >> 28)}};
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_picked(part, g, tables.codebook.by_byte(indices, g) + tables.signs.by_seven_bits(rest, g));
  return part;
}

__device__ inline Part<2> with_nibble_scales(const Unit& unit, int offset, int n) {
  const float d = unit.half(0) / 8;
  return {{},
          {odd_multiple(d, unit.field(offset, 2 * n, 4)), odd_multiple(d, unit.field(offset, 2 * n + 1, 4))}};
}

// d; 32 halves of a 9-bit index and 7 signs; 16 scales.
__device__ inline Part<2> IQ2_XS(const Unit& unit, int n, const Tables& tables) {
  Part<2> part = with_nibble_scales(unit, 66, n);
#pragma unroll
  for (int g = 0; g < 4; ++g) {
    const unsigned two = unit.word(2 + 8 * n + g / 2 * 4);
    const unsigned indices = two & 0x01FF01FF, signs = two >> 9 & 0x007F007F;
    set_picked(part, g, tables.codebook.by_half(indices, g % 2) + tables.signs.by_half(signs, g % 2));
  }
  return part;
}

// d; 32 low bytes of indices; 32 bytes of signs; the indices' two high bits; 16 scales.
__device__ inline Part<2> IQ2_S(const Unit& unit, int n, const Tables& tables) {
  const unsigned low = unit.word(2 + 4 * n), signs = unit.word(34 + 4 * n);
  const unsigned high = (unit.field(66, n, 8) * 0x1001 & 0x000F000F) * 0x41 & 0x03030303;
  Part<2> part = with_nibble_scales(unit, 74, n);
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_picked(part, g, tables.codebook.by_two_bytes(low, high, g) + tables.signs.by_byte(signs, g));
  return part;
}

// d; 64 indices; then for each part, 4×7 signs and a 4-bit scale.
__device__ inline Part<1> IQ3_XXS(const Unit& unit, int n, const Tables& tables) {
  const unsigned rest = unit.word(66 + 4 * n);
  Part<1> part{{}, {odd_multiple(unit.half(0) / 4, rest >> 28)}};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned entry = tables.codebook.by_byte(unit.word(2 + 8 * n + i / 4 * 4), i % 4);
    // The first four signs of eight are the bytes' top bits, and the others lie just under them.
    const unsigned signs = tables.signs.by_seven_bits(rest, i / 2) << i % 2;
    part.codes[i] = negated_where(entry, pick(signs, 0, 0xBA98));
  }
  return part;
}

// d; 64 low bytes of indices; their high bits; 32 bytes of signs; 8 scales.
__device__ inline Part<1> IQ3_S(const Unit& unit, int n, const Tables& tables) {
  Part<1> part{{}, {odd_multiple(unit.half(0), unit.field(106, n, 4))}};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned high = unit.field(66, 2 * n + i / 4, 4) * 0x00204081 & 0x01010101;
    const unsigned entry = tables.codebook.by_two_bytes(unit.word(2 + 8 * n + i / 4 * 4), high, i % 4);
    // Copies of the signs, nine bits apart, leave four of them in the bytes' top bits, backwards.
    const unsigned signs = byte_times(unit.word(74 + 4 * n), i / 2, 1, 0) * (i % 2 ? 0x08040201 : 0x80402010);
    // Every entry is odd, so flipping its other bits negates it.
    part.codes[i] = entry ^ (pick(signs, 0, 0x89AB) & 0xFEFEFEFE);
  }
  return part;
}

struct HalvesInTurn {
  static constexpr bool SHUFFLED = true;
  __device__ static constexpr int value_at(int byte) { return byte / 2 + byte % 2 * 16; }
};

// 16 bytes, with values 0 to 15 in their low nibbles and 16 to 31 in their high ones.
__device__ inline Part<1, HalvesInTurn> from_nibbles(const Unit& unit, int offset, float scale) {
  Part<1, HalvesInTurn> part{{}, {scale}};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned nibbles = unit.word(offset + i / 2 * 4);
    // Three bits pick from the lower eight levels and from the upper, and the fourth between those.
    const unsigned within = half_of(nibbles & 0x77777777, i % 2);
    const unsigned between = half_of(masked_or(nibbles >> 1, 0x44444444, 0x32103210), i % 2);
    part.codes[i] = pick(pick(in_register(LEVELS_0), LEVELS_1, within),
                         pick(in_register(LEVELS_2), LEVELS_3, within), between);
  }
  return part;
}

// Eight blocks of d and 32 nibbles.
__device__ inline auto IQ4_NL(const Unit& unit, int n, const Tables&) {
  return from_nibbles(unit, 18 * n + 2, unit.half(18 * n));
}

// d; the 6-bit scales' two high bits; their low nibbles; 256 nibbles.
__device__ inline auto IQ4_XS(const Unit& unit, int n, const Tables&) {
  const int scale = unit.field(2, n, 2) << 4 | unit.field(4, n, 4);
  return from_nibbles(unit, 8 + 16 * n, unit.half(0) * (scale - 32));
}

// 32 low bytes of indices; 32 nibbles of three high bits and the sign of a small offset; four halves
// of four 3-bit scales and a nibble of d. The levels have the offset added, and count in eighths.
__device__ inline Part<2> IQ1_M(const Unit& unit, int n, const Tables& tables) {
  const unsigned nibbles = unit.word(32 + n / 2 * 4);
  const unsigned high = zip(nibbles & 0x0F0F0F0F, nibbles >> 4 & 0x0F0F0F0F, n % 2);
  unsigned d = 0;
  Part<2> part;
#pragma unroll
  for (int g = 0; g < 4; ++g) {
    d |= unit.field(48, 4 * g + 3, 4) << 4 * g;
    set_picked(part, g, tables.codebook.by_two_bytes(unit.word(4 * n), high, g));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half)
    part.scales[half] = odd_multiple(from_half(d) / 8, unit.field(48 + n / 2 * 2, n % 2 * 2 + half, 3));
  return part;
}

struct EvensFirstInEachEight {
  static constexpr bool SHUFFLED = true;
  __device__ static constexpr int value_at(int byte) { return byte / 8 * 8 + byte % 4 * 2 + byte / 4 % 2; }
};

// Four blocks of d and 64 two-bit codes.
__device__ inline auto Q2_0(const Unit& unit, int n, const Tables&) {
  const int block = n / 2 * 18;
  Part<1, EvensFirstInEachEight> part{{}, {unit.half(block)}};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned codes = unit.word(block + 2 + n % 2 * 8 + i / 4 * 4) >> i % 2 * 2 & 0x33333333;
    part.codes[i] = pick(in_register(LEVELS_0), 0, half_of(codes, i / 2 % 2));
  }
  return part;
}

using Decoded = decltype(FORMAT(Unit{}, 0, Tables(nullptr)));

__device__ inline Decoded decoded_in_order(const Unit& unit, int n, const Tables& tables) {
  Decoded part = FORMAT(unit, n, tables);
  shuffle<Decoded::Order, true>(part.codes);
  return part;
}
