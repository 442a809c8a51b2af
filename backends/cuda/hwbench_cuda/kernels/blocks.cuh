// The formats that are decoded in registers: those with a codebook, and Q2_0.
// Each decoder gives the lane's side of part n of a unit.
// Unless it names another order, that is octets 0 and 2, or on side 1 octets 1 and 3.
#include "tables.cuh"
#include "units.cuh"

// One of a side's two octets, from eight nibbles that each pick one of the format's levels.
template <class S> __device__ inline void set_picked(S& side, int octet, unsigned picks) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    side.codes[2 * octet + i] = pick(in_register(LEVELS_0), LEVELS_1, half_of(picks, i));
}

// 2·field + 1, for the field at `bit`. The word's other bytes get the same, and share the work.
__device__ inline float odd_number(unsigned word, int bit, unsigned mask) {
  const unsigned doubled = bit % 8 ? word >> bit % 8 - 1 : word * 2;
  return from_byte(masked_or(doubled, mask * 0x02020202, 0x01010101), bit / 8);
}

// For a word of 4×7 signs and a 4-bit scale, read seven bits later on side 1. It is d·(2·scale + 1).
__device__ inline float scale_after_signs(const Unit& unit, unsigned word, float d) {
  const unsigned odd = masked_or(word, 0xF0000000u >> 7 * unit.side, 0x08000000u >> 7 * unit.side);
  return odd * (d * (unit.side ? 0x1p-20f : 0x1p-27f));
}

// d; then for each part, four indices, 4×7 signs and a 4-bit scale.
__device__ inline Side<1> IQ2_XXS(const Unit& unit, int n, const Tables& tables) {
  const unsigned indices = unit.word(2 + 8 * n, 8), signs = unit.word(6 + 8 * n, 7);
  Side<1> side{{}, {scale_after_signs(unit, signs, unit.half(0) / 8)}};
#pragma unroll
  for (int j = 0; j < 2; ++j)
    set_picked(side, j, tables.codebook.by_byte(indices, 2 * j) + tables.signs.by_seven_bits(signs, 2 * j));
  return side;
}

__device__ inline Side<2> with_nibble_scales(const Unit& unit, int offset, int n) {
  const unsigned nibbles = unit.word(offset + n / 4 * 4);
  return {{}, {odd_number(nibbles, n % 4 * 8, 15), odd_number(nibbles, n % 4 * 8 + 4, 15)}, unit.half(0) / 8};
}

// d; 32 halves of a 9-bit index and 7 signs; 16 scales.
__device__ inline Side<2> IQ2_XS(const Unit& unit, int n, const Tables& tables) {
  const unsigned two = unit.halves(2 + 8 * n), indices = two & 0x01FF01FF, signs = two & 0xFE00FE00;
  Side<2> side = with_nibble_scales(unit, 66, n);
#pragma unroll
  for (int j = 0; j < 2; ++j)
    set_picked(side, j, tables.codebook.by_half(indices, j) + tables.signs.by_byte(signs, 2 * j + 1, 2));
  return side;
}

// d; 32 low bytes of indices; 32 bytes of signs; the indices' two high bits; 16 scales.
__device__ inline Side<2> IQ2_S(const Unit& unit, int n, const Tables& tables) {
  const unsigned low = unit.word(2 + 4 * n, 8), signs = unit.word(34 + 4 * n, 8);
  Side<2> side = with_nibble_scales(unit, 74, n);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const unsigned high = unit.word(66 + n / 4 * 4, 2) & 0x03030303 << 4 * j;
    const unsigned entry = tables.codebook.by_byte_and_bits(low, 2 * j, high, n % 4, 4 * j);
    set_picked(side, j, entry + tables.signs.by_byte(signs, 2 * j));
  }
  return side;
}

// d; 64 indices; then for each part, 4×7 signs and a 4-bit scale.
__device__ inline Side<1> IQ3_XXS(const Unit& unit, int n, const Tables& tables) {
  const unsigned indices = unit.halves(2 + 8 * n), signs = unit.word(66 + 4 * n, 7);
  Side<1> side{{}, {scale_after_signs(unit, signs, unit.half(0) / 4)}};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned entry = tables.codebook.by_byte(indices, i);
    // No byte is zero, so one subtraction negates all four. The signs pick between the two.
    side.codes[i] =
        pick(entry, 0x01010100 - entry, half_of(tables.signs.by_seven_bits(signs, i / 2 * 2), i % 2));
  }
  return side;
}

// d; 64 low bytes of indices; their high bits; 32 bytes of signs; 8 scales.
__device__ inline Side<1> IQ3_S(const Unit& unit, int n, const Tables& tables) {
  const unsigned low = unit.halves(2 + 8 * n), signs = unit.word(74 + 4 * n, 8);
  const unsigned bits = byte_times(unit.word(66 + n / 4 * 4, 2) & 0x33333333, n % 4, 1, 0);
  // The product takes bits 0, 1, 4 and 5 to a byte each.
  const unsigned high = bits * 0x81081 & 0x01010101;
  Side<1> side{{}, {unit.half(0) * odd_number(unit.word(106), 4 * n, 15)}};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned entry = tables.codebook.by_half(zip(low, high, i / 2), i % 2);
    // Copies of the signs, nine bits apart, leave four of them in the bytes' top bits, backwards.
    const unsigned spread = byte_times(signs, i / 2 * 2, 1, 0) * (i % 2 ? 0x08040201 : 0x80402010);
    // Every entry is odd, so flipping its other bits negates it.
    side.codes[i] = masked_xor(pick(spread, 0, 0x89AB), 0xFEFEFEFE, entry);
  }
  return side;
}

// A side has every other word, and byte i has values i and i + 16.
struct Nibbles {
  __device__ static constexpr int value_at(int byte) {
    return OctetsInTurn::value_at(byte) / 2 + byte % 2 * 16;
  }
};

// Also gives the codes as a sum of two terms, which take fewer instructions to decode.
struct NibbleSide : Side<1, Nibbles> {
  static constexpr int TERMS = 2;
  unsigned terms[TERMS][4];

  __device__ const unsigned* term(int i) const { return terms[i]; }
};

constexpr unsigned ONES = 0x01010101, SIGNS = 0x80808080;
constexpr bool LEVELS_CHANGE_SIGN = (LEVELS_0 & LEVELS_1 & SIGNS) == SIGNS &&
                                    ((LEVELS_2 | LEVELS_3 | LEVELS_2 + ONES | LEVELS_3 + ONES) & SIGNS) == 0;

// 16 bytes, with values 0 to 15 in their low nibbles and 16 to 31 in their high ones.
__device__ inline NibbleSide from_nibbles(const Unit& unit, int offset, float scale) {
  NibbleSide side{{{}, {scale}}};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned nibbles = unit.side ? unit.word(offset + i / 2 * 8 + 4) : unit.word(offset + i / 2 * 8);
    // Three bits pick from the lower eight levels and from the upper, and the fourth between those.
    const unsigned within = half_of(nibbles & 0x77777777, i % 2);
    const unsigned between = half_of(masked_or(nibbles >> 1, 0x44444444, 0x32103210), i % 2);
    side.codes[i] = pick(pick(in_register(LEVELS_0), LEVELS_1, within),
                         pick(in_register(LEVELS_2), LEVELS_3, within), between);
    // Left in, the fourth bit turns a negative level into -1 and a positive one into 0. So each term
    // has the codes of its own eight levels, and the upper ones make up for the other's -1.
    side.terms[0][i] = pick(in_register(LEVELS_0), LEVELS_1, half_of(nibbles, i % 2));
    side.terms[1][i] =
        pick(in_register(LEVELS_2 + ONES), LEVELS_3 + ONES, half_of(nibbles ^ 0x88888888, i % 2));
  }
  return side;
}

// Eight blocks of d and 32 nibbles.
__device__ inline auto IQ4_NL(const Unit& unit, int n, const Tables&) {
  return from_nibbles(unit, 18 * n + 2, unit.half(18 * n));
}

// d; the 6-bit scales' two high bits; their low nibbles; 256 nibbles. A scale counts from -32.
__device__ inline auto IQ4_XS(const Unit& unit, int n, const Tables&) {
  // Four times the scales, as signed bytes: those of the even parts, or those of the odd.
  const unsigned high = zip(unit.word(2), unit.word(2) >> 4, 0), low = unit.word(4);
  const unsigned signed_low = masked_or(n % 2 ? low >> 2 : low << 2, 0x3C3C3C3C, 0x80808080);
  const unsigned scales = masked_xor(high << (n % 2 ? 4 : 6), 0xC0C0C0C0, signed_low);
  return from_nibbles(unit, 8 + 16 * n, unit.half(0) / 4 * from_byte(scales, n / 2));
}

// d; 32 low bytes of indices; for each part, a half of 4×3 high bits, a 3-bit scale and the sign of a
// small offset. Each sign has four levels, which have the offset added and count in eighths.
__device__ inline Side<1> IQ1_S(const Unit& unit, int n, const Tables& tables) {
  const unsigned low = unit.word(2 + 4 * n, 8), halves = unit.word(34 + n / 2 * 4);
  // For two parts at once: a byte for each of the side's octets, with its three bits.
  const unsigned own = halves >> 3 * unit.side, high = masked_or(own << 2, 0x07000700, own & 0x00070007);
  const unsigned levels = halves & 0x8000u << n % 2 * 16 ? LEVELS_1 : LEVELS_0;
  const unsigned indices = pick(low, high, n % 2 ? 0x7260 : 0x5240);
  Side<1> side{{}, {unit.half(0) / 8 * odd_number(halves, n % 2 * 16 + 12, 7)}};
#pragma unroll
  for (int i = 0; i < 4; ++i) side.codes[i] = pick(levels, 0, half_of(tables.codebook.by_half(indices, i / 2), i % 2));
  return side;
}

// 32 low bytes of indices; 32 nibbles of three high bits and the sign of a small offset; four halves
// of four 3-bit scales and a nibble of d. The levels have the offset added, and count in eighths.
__device__ inline Side<2> IQ1_M(const Unit& unit, int n, const Tables& tables) {
  const unsigned high = unit.word(32 + n / 2 * 4, 4) & 0x0F0F0F0F;
  const unsigned indices = pick(unit.word(4 * n), high, (n % 2 ? 0x7260 : 0x5240) + 0x0101 * unit.side);
  // The last byte of each half, and then their high nibbles side by side.
  const unsigned tops = pick(unit.word(48), unit.word(52), 0x7531) & 0xF0F0F0F0;
  Side<2> side{{}, {}, from_half(pick(tops >> 4 | tops >> 8, 0, 0x20)) / 8};
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    set_picked(side, j, tables.codebook.by_half(indices, j));
    // A byte from each half, with the two scales of an even part or of an odd one.
    const unsigned scales = pick(unit.word(48) >> n % 2 * 6, unit.word(52) >> n % 2 * 6, 0x6420);
    side.scales[j] = odd_number(scales, n / 2 * 8 + j * 3, 7);
  }
  return side;
}

// A side has two bytes of every four, and its word i has code i of each.
struct TwoBitCodes {
  __device__ static constexpr int value_at(int byte) {
    return OctetsInTurn::value_at(byte / 16 * 16 + byte % 4 * 4 + byte / 4 % 4);
  }
};

struct TwoBitSide : Side<1, TwoBitCodes> {
  static constexpr bool NEGATED = true;
};

// Four blocks of d and 64 two-bit codes, each for code - 1. At the top of a byte, and with its low
// bit flipped, a code reads as -64 times that.
__device__ inline TwoBitSide Q2_0(const Unit& unit, int n, const Tables&) {
  const unsigned block = n / 2 * 18, codes = unit.halves(block + 2 + n % 2 * 8);
  TwoBitSide side{{{}, {unit.half(block) / -64}}};
#pragma unroll
  for (int i = 0; i < 4; ++i) side.codes[i] = masked_xor(codes << 6 - 2 * i, 0xC0C0C0C0, 0x40404040);
  return side;
}

using Decoded = decltype(FORMAT(Unit{}, 0, Tables(nullptr)));
using Order = Decoded::Order;
static_assert(Decoded::TERMS == 1 || LEVELS_CHANGE_SIGN,
              "terms need eight levels under 0, and then eight from 0 to 126");
static_assert(Decoded::SCALES == 1 || BLOCK_PARTS == UNIT_PARTS, "two scales need one block to a unit");

// Both sides of a part, with the codes in the order of their values.
struct Part {
  Decoded side;
  unsigned codes[8];

  __device__ Part(Unit unit, int n, const Tables& tables) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      unit.side = which;
      side = FORMAT(unit, n, tables);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[4 * which + i] = side.codes[i];
    }
    shuffle<Order, true>(codes);
  }
};
