// The packed formats' decoders on an NVIDIA GPU, and the ways in which they read a unit.
// The build defines FORMAT, UNIT_BYTES, and for MXFP4 LEVELS_0 and LEVELS_1, all from formats.py.
#include "parts.cuh"

#define DECODER __device__ inline

DECODER float from_bits(int bits) { return __int_as_float(bits); }
DECODER unsigned byte_of(unsigned word, int byte) { return byte_times(word, byte, 1, 0); }
DECODER int signed_byte_of(unsigned word, int byte) { return __dp4a(int(word), 1 << 8 * byte, 0); }

// Four of the eight nibbles, as signed bytes. A nibble's sign bit makes `pick` give 0, so the first
// look-up finds only the positive levels and the second only the negative. The top bits stop borrows.
DECODER unsigned e2m1_doubled(unsigned nibbles, int half) {
  const auto sizes = [&](unsigned picks) { return pick(in_register(LEVELS_0), LEVELS_1, half_of(picks, half)); };
  return 0x80808080 + sizes(nibbles) - sizes(nibbles ^ 0x88888888) ^ 0x80808080;
}

#include "hwbench_portable/packed_blocks.h"

// Touches only the bytes that are asked for, at any address that a block may have.
struct GlobalUnit {
  const Byte* start;
  int t;

  __device__ unsigned byte(int offset) const { return start[offset]; }
  __device__ float half(int offset) const { return from_half(two(offset)); }
  __device__ unsigned word(int offset) const { return two(offset) | two(offset + 2) << 16; }
  __device__ unsigned own(int offset) const { return word(offset + 4 * t); }

 private:
  __device__ unsigned two(int offset) const {
    if (UNIT_BYTES / BLOCKS_A_UNIT % 2) return byte(offset) | byte(offset + 1) << 8;
    return *reinterpret_cast<const unsigned short*>(start + offset);
  }
};

// A unit in shared memory, `first` bytes after a multiple of ALIGNED. It is read in whole words, and
// may touch one past its end. It is fastest where offsets are known at compile time.
template <int ALIGNED> struct SharedUnit {
  const Byte* chunk;
  int first, t;

  __device__ unsigned byte(int offset) const { return chunk[first + offset]; }
  __device__ float half(int offset) const {
    return from_half(*reinterpret_cast<const unsigned short*>(chunk + first + offset));
  }
  __device__ unsigned word(int offset) const { return word_at(first + offset, 0); }
  __device__ unsigned own(int offset) const { return word_at(first + offset, t); }

 private:
  __device__ unsigned word_at(unsigned offset, int later) const {
    const Byte* start = static_cast<const Byte*>(__builtin_assume_aligned(chunk, ALIGNED));
    const unsigned over = ((ALIGNED < 4 ? unsigned(__cvta_generic_to_shared(chunk)) : 0) + offset % 4) % 4;
    const unsigned* words = reinterpret_cast<const unsigned*>(start + offset % 4 - over) + later + offset / 4;
    return ALIGNED >= 4 && over == 0 ? words[0] : __funnelshift_r(words[0], words[1], 8 * over);
  }
};

// A unit in registers, and then one word of anything. Offsets must be known at compile time.
struct HeldUnit {
  const unsigned* words;
  int t;

  __device__ unsigned byte(int offset) const { return byte_of(words[offset / 4], offset % 4); }
  __device__ float half(int offset) const { return from_half(word(offset)); }
  __device__ unsigned word(int offset) const {
    return __funnelshift_r(words[offset / 4], words[offset / 4 + 1], offset % 4 * 8);
  }
  __device__ unsigned own(int offset) const { return word(offset + 4 * t); }
};

using Decoded = decltype(FORMAT(GlobalUnit{}, 0));

// A part's codes, slice after slice.
struct Order {
  __device__ static constexpr int value_at(int byte) { return byte / 8 * 4 + Decoded::value_at(byte % 8); }
};
