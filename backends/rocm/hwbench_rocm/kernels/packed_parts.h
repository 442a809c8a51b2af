// The packed formats, through the decoders that the CUDA kernels use too.
#pragma once

#include "blocks.h"

#define DECODER INLINE

INLINE float from_half(unsigned short bits) { return __builtin_bit_cast(Half, bits); }
INLINE float from_bits(int bits) { return __builtin_bit_cast(float, bits); }
INLINE unsigned byte_of(unsigned word, int byte) { return field(word, byte, 8); }
INLINE int signed_byte_of(unsigned word, int byte) { return static_cast<signed char>(word >> 8 * byte); }
INLINE unsigned masked_or(unsigned word, unsigned mask, unsigned other) { return (word & mask) | other; }
INLINE unsigned masked_xor(unsigned word, unsigned mask, unsigned other) { return (word & mask) ^ other; }

// Four of the eight nibbles, as signed bytes.
INLINE unsigned e2m1_doubled(unsigned nibbles, int half) {
  unsigned bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned nibble = field(nibbles, 4 * half + i, 4), exponent = nibble >> 1 & 3, mantissa = nibble & 1;
    const unsigned size = exponent ? (2 + mantissa) << (exponent - 1) : mantissa;
    bytes |= ((nibble & 8 ? -size : size) & 255) << 8 * i;
  }
  return bytes;
}

#include "packed_blocks.h"

struct UnitBytes {
  const Byte* start;
  int t;

  INLINE unsigned byte(int offset) const { return start[offset]; }
  INLINE float half(int offset) const { return read<Half>(start + offset); }
  INLINE unsigned word(int offset) const { return read<unsigned>(start + offset); }
  INLINE unsigned own(int offset) const { return word(offset + 4 * t); }
};

// All four slices of part n. A block of one part is a unit's first.
INLINE Part packed_part(const Byte* block, int n) {
  Part part{};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const auto slice = FORMAT(UnitBytes{block, t}, n);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int value = 4 * t + slice.value_at(i);
      part.codes[value / 4] |= byte_of(slice.codes[i / 4], i % 4) << value % 4 * 8;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      part.scales[half] = slice.scale(half);
      part.minimums[half] = slice.minimum(half);
    }
  }
  return part;
}
