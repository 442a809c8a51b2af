// ggml's block formats, as they lie in memory. Each decodes one part of a block: 32 values, as
// signed bytes, and a scale and a minimum for each half. `codebook` holds a format's entries as signed bytes.
#pragma once

#include "wave.h"

using Byte = unsigned char;

struct Part {
  int codes[8];
  float scales[2], minimums[2];
};

// Blocks are packed with no padding, and the chip loads from any address.
template <class T> INLINE T read(const Byte* at) {
  T value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

INLINE float block_scale(const Byte* block) { return read<Half>(block); }
INLINE unsigned field(unsigned long long word, int index, int bits) {
  return word >> index * bits & ((1u << bits) - 1);
}

// Negates byte i where bit i is set. No byte is zero, so the +1 never carries into the next.
INLINE int with_signs(unsigned bytes, unsigned bits) {
  const unsigned ones = (bits & 15) * 0x00204081 & 0x01010101;
  return (bytes ^ ones * 255) + ones;
}

// Some formats store seven signs of eight. The last makes the count of negatives even.
INLINE unsigned with_parity(unsigned seven) { return seven | (__popc(seven) & 1) << 7; }

// Group g of a part is its values 8g to 8g+7: two words, or one entry of a wide codebook.
INLINE void set_group(Part& part, int group, unsigned low, unsigned high, unsigned signs) {
  part.codes[2 * group] = with_signs(low, signs);
  part.codes[2 * group + 1] = with_signs(high, signs >> 4);
}

INLINE void set_wide_group(Part& part, int group, const unsigned* codebook, int entry, unsigned signs) {
  set_group(part, group, codebook[2 * entry], codebook[2 * entry + 1], signs);
}

INLINE Part looked_up_nibbles(const Byte* bytes, const unsigned* codebook, float scale) {
  const Byte* values = reinterpret_cast<const Byte*>(codebook);
  Part part{{}, {scale, scale}};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const unsigned nibbles = read<unsigned>(bytes + 4 * word);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      part.codes[word + i % 2 * 4] |= unsigned(values[field(nibbles, i, 4)]) << i / 2 * 8;
  }
  return part;
}

// d; then for each part, four indices, 4×7 signs and a 4-bit scale.
INLINE Part IQ2_XXS(const Byte* block, int n, const unsigned* codebook) {
  const unsigned indices = read<unsigned>(block + 2 + 8 * n), rest = read<unsigned>(block + 6 + 8 * n);
  const float scale = block_scale(block) * (0.5f + (rest >> 28)) / 4;
  Part part{{}, {scale, scale}};
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_wide_group(part, g, codebook, field(indices, g, 8), with_parity(field(rest, g, 7)));
  return part;
}

INLINE Part with_nibble_scales(const Byte* block, Byte scales) {
  const float d = block_scale(block) / 4;
  return {{}, {d * (0.5f + (scales & 15)), d * (0.5f + (scales >> 4))}};
}

// d; 32 words of a 9-bit index and 7 signs; 16 scales.
INLINE Part IQ2_XS(const Byte* block, int n, const unsigned* codebook) {
  const auto words = read<unsigned long long>(block + 2 + 8 * n);
  Part part = with_nibble_scales(block, block[66 + n]);
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_wide_group(part, g, codebook, field(words, g, 16) & 511, with_parity(field(words, g, 16) >> 9));
  return part;
}

// d; 32 low bytes of indices; 32 bytes of signs; the indices' two high bits; 16 scales.
INLINE Part IQ2_S(const Byte* block, int n, const unsigned* codebook) {
  const unsigned low = read<unsigned>(block + 2 + 4 * n), signs = read<unsigned>(block + 34 + 4 * n);
  const unsigned high = block[66 + n];
  Part part = with_nibble_scales(block, block[74 + n]);
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_wide_group(part, g, codebook, field(low, g, 8) | field(high, g, 2) << 8, field(signs, g, 8));
  return part;
}

// d; 64 indices; then for each part, 4×7 signs and a 4-bit scale.
INLINE Part IQ3_XXS(const Byte* block, int n, const unsigned* codebook) {
  const auto indices = read<unsigned long long>(block + 2 + 8 * n);
  const unsigned rest = read<unsigned>(block + 66 + 4 * n);
  const float scale = block_scale(block) * (0.5f + (rest >> 28)) / 2;
  const auto entry = [&](int i) { return codebook[field(indices, i, 8)]; };
  Part part{{}, {scale, scale}};
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_group(part, g, entry(2 * g), entry(2 * g + 1), with_parity(field(rest, g, 7)));
  return part;
}

// d; 64 low bytes of indices; their high bits; 32 bytes of signs; 8 scales.
INLINE Part IQ3_S(const Byte* block, int n, const unsigned* codebook) {
  const auto low = read<unsigned long long>(block + 2 + 8 * n);
  const unsigned high = block[66 + n], signs = read<unsigned>(block + 74 + 4 * n);
  const float scale = block_scale(block) * (1 + 2 * field(read<unsigned>(block + 106), n, 4));
  const auto entry = [&](int i) { return codebook[field(low, i, 8) | field(high, i, 1) << 8]; };
  Part part{{}, {scale, scale}};
#pragma unroll
  for (int g = 0; g < 4; ++g) set_group(part, g, entry(2 * g), entry(2 * g + 1), field(signs, g, 8));
  return part;
}

// d; 16 bytes, with values 0 to 15 in their low nibbles and 16 to 31 in their high ones.
INLINE Part IQ4_NL(const Byte* block, int, const unsigned* codebook) {
  return looked_up_nibbles(block + 2, codebook, block_scale(block));
}

// d; the 6-bit scales' two high bits; their low nibbles; then each part as in IQ4_NL.
INLINE Part IQ4_XS(const Byte* block, int n, const unsigned* codebook) {
  const int scale =
      field(read<unsigned short>(block + 2), n, 2) << 4 | field(read<unsigned>(block + 4), n, 4);
  return looked_up_nibbles(block + 8 + 16 * n, codebook, block_scale(block) * (scale - 32));
}

// d; 32 low bytes of indices; for each part, a word of 4×3 high bits, a 3-bit scale and the sign of a
// small offset. The codebook is IQ1_M's.
INLINE Part IQ1_S(const Byte* block, int n, const unsigned* codebook) {
  const unsigned low = read<unsigned>(block + 2 + 4 * n), rest = read<unsigned short>(block + 34 + 2 * n);
  const float scale = block_scale(block) / 8 * (1 + 2 * field(rest, 4, 3));
  Part part{{}, {scale, scale}};
#pragma unroll
  for (int g = 0; g < 4; ++g)
    set_wide_group(part, g, codebook, field(low, g, 8) | field(rest, g, 3) << 8 | rest >> 15 << 11, 0);
  return part;
}

// 32 low bytes of indices; 32 nibbles of three high bits and the sign of a small offset; four words
// of four 3-bit scales and a nibble of d. The codebook has both offsets added, and counts in eighths.
INLINE Part IQ1_M(const Byte* block, int n, const unsigned* codebook) {
  const unsigned low = read<unsigned>(block + 4 * n), high = read<unsigned short>(block + 32 + 2 * n);
  const auto words = read<unsigned long long>(block + 48);
  unsigned short d = 0;
  Part part{};
#pragma unroll
  for (int g = 0; g < 4; ++g) {
    d |= field(words, g, 16) >> 12 << 4 * g;
    set_wide_group(part, g, codebook, field(low, g, 8) | field(high, g, 4) << 8, 0);
  }
  const float eighth = float(__builtin_bit_cast(Half, d)) / 8;
#pragma unroll
  for (int half = 0; half < 2; ++half)
    part.scales[half] = eighth * (1 + 2 * field(field(words, n / 2, 16), n % 2 * 2 + half, 3));
  return part;
}

// d; 64 two-bit codes, each one more than its value.
INLINE Part Q2_0(const Byte* block, int n, const unsigned*) {
  const auto codes = read<unsigned long long>(block + 2 + 8 * n);
  Part part{{}, {block_scale(block), block_scale(block)}};
#pragma unroll
  for (int word = 0; word < 8; ++word) {
    const unsigned four = field(codes, word, 8);
    const unsigned bytes = (four | four << 6 | four << 12 | four << 18) & 0x03030303;
    // The top bit of each byte is lent, so that 0 − 1 does not borrow from the next.
    part.codes[word] = ((bytes | 0x80808080) - 0x01010101) ^ 0x80808080;
  }
  return part;
}
