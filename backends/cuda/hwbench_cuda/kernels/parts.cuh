// What all the formats share. A unit is the blocks of 256 neighbouring values, and has eight parts of 32.
// The build defines UNIT_BYTES and BLOCK_PARTS, from formats.py.
#include "bytes.cuh"

constexpr int UNIT_PARTS = 8, BLOCKS_A_UNIT = UNIT_PARTS / BLOCK_PARTS, Q8_1_BYTES = 36;

// Puts 32 bytes into the order of a decoder's codes, or back. It is cheaper to shuffle the
// activations once than every weight.
template <class Order, bool BACK> __device__ inline void shuffle(unsigned (&words)[8]) {
  int from[32];
#pragma unroll
  for (int byte = 0; byte < 32; ++byte)
    from[BACK ? Order::value_at(byte) : byte] = BACK ? byte : Order::value_at(byte);
  unsigned moved[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int* four = from + 4 * i;
    // Right for those of the four bytes that lie in the same words as bytes a and b.
    const auto gathered = [&](int a, int b) {
      unsigned picks = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) picks |= (four[j] % 4 + (four[j] / 4 == four[a] / 4 ? 0 : 4)) << 4 * j;
      return picks == 0x3210 ? words[four[a] / 4] : pick(words[four[a] / 4], words[four[b] / 4], picks);
    };
    const auto in_outer = [&](int j) { return four[j] / 4 == four[0] / 4 || four[j] / 4 == four[3] / 4; };
    moved[i] = in_outer(1) && in_outer(2) ? gathered(0, 3) : pick(gathered(0, 3), gathered(1, 2), 0x3650);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = moved[i];
}

// From shared memory at a multiple of ALIGNED, in the widest loads that this allows. Under 4, it touches one word more.
template <int ALIGNED, int COUNT> __device__ inline void read_words(unsigned* words, const Byte* at) {
  if constexpr (ALIGNED < 4) {
    const unsigned over = __cvta_generic_to_shared(at) % 4;
    const unsigned* whole = reinterpret_cast<const unsigned*>(at - over);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) words[i] = __funnelshift_r(whole[i], whole[i + 1], 8 * over);
  } else {
    struct alignas(ALIGNED) Several {
      unsigned words[ALIGNED / 4];
    };
#pragma unroll
    for (int i = 0; i < COUNT; i += ALIGNED / 4) {
      const Several several = *reinterpret_cast<const Several*>(at + 4 * i);
#pragma unroll
      for (int j = 0; j < ALIGNED / 4; ++j) words[i + j] = several.words[j];
    }
  }
}
