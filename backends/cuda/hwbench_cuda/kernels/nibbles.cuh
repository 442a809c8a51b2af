// How few_rows turns 4-bit weights into operands of mma. A word of codes is an octet of values.
//
// Any order of k will do, if x has the same. One mask picks nibbles i and i + 4 out of a word, so x, which serves many
// rows, is paired likewise.

#include "fragments.cuh"

__device__ inline uint4 paired_like_nibbles(uint4 x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

// A scale covers a whole step, so it is applied to the step's sums.
struct Int4 {
  using Scale = unsigned short;
  static constexpr int GROUP_BYTES = 64;

  // A nibble in the last bits of 1024, or of 128, adds itself to that.
  __device__ static uint4 octet(unsigned word, Scale) {
    constexpr unsigned BASE = ELEMENT == F16 ? 0x64006400 : 0x43004300, ONE = ELEMENT == F16 ? 0x3c003c00 : 0x3f803f80;
    const auto pair = [](unsigned bits) {
      asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(bits) : "r"(BASE));
      return fused<ELEMENT>(bits, ONE, BASE | 0x80088008);
    };
    return {pair(word), pair(word >> 4), pair(word >> 8), pair(word >> 12)};
  }
};

// In bfloat16 alone, since float16 lacks its range. A scale covers one lane's chunk, so it is applied to the weights.
struct Mxfp4 {
  using Scale = unsigned char;
  static constexpr int GROUP_BYTES = 16;

  // With its sign and its other bits at the two ends of a bfloat16's exponent, a code is its value over 2^126.
  __device__ static uint4 octet(unsigned word, Scale scale) {
    constexpr unsigned TWO_TO_126 = 0x7e807e80, MINUS_ZERO = 0x80008000;
    // e8m0 is a float's exponent, but for its least value, which is a subnormal, and its NaN.
    const unsigned factors = (scale << 7 | (scale == 0 || scale == 255 ? 0x40 : 0)) * 0x10001u;
    const auto pair = [&](unsigned spread) { return fused<BF16>(fused<BF16>(spread & 0x81c081c0, TWO_TO_126, MINUS_ZERO), factors, MINUS_ZERO); };
    return {pair((word & 0x000f000f) * 0x1040), pair((word & 0x00f000f0) * 0x104), pair((word >> 8 & 0x000f000f) * 0x1040),
            pair((word >> 8 & 0x00f000f0) * 0x104)};
  }
};
