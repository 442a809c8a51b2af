// A format's codebook and signs. The build defines the entries and copies of each, from formats.py.
#include "bytes.cuh"

// Words, each COPIES times in a row. With 32, every lane has a bank of shared memory to itself.
template <int COPIES> struct Table {
  static constexpr unsigned STRIDE = 4 * COPIES;
  const Byte* entries;

  __device__ static unsigned own() { return threadIdx.x % COPIES * 4; }
  __device__ unsigned at(unsigned offset) const {
    return *reinterpret_cast<const unsigned*>(entries + offset);
  }

  // The byte is `step` times the index.
  __device__ unsigned by_byte(unsigned indices, int i, unsigned step = 1) const {
    return at(byte_times(indices, i, STRIDE / step, own()));
  }
  __device__ unsigned by_half(unsigned indices, int i) const {
    return at(half_times(indices, i, STRIDE, own()));
  }
  // The index has eight bits in `low`. The others are in a byte of `high`, from `bit` up, and alone there.
  __device__ unsigned by_byte_and_bits(unsigned low, int i, unsigned high, int byte, int bit) const {
    return at(byte_times(low, i, STRIDE, byte_times_half(high, byte, 256 * STRIDE >> bit, own())));
  }
  __device__ unsigned by_seven_bits(unsigned indices, int i) const {
    const unsigned moved = i ? indices / ((1u << 7 * i) / STRIDE) : indices * STRIDE;
    return at(masked_or(moved, 127 * STRIDE, own()));
  }
};

struct Tables {
  static constexpr int CODEBOOK_BYTES = 4 * CODEBOOK_ENTRIES * CODEBOOK_COPIES;
  static constexpr int BYTES = CODEBOOK_BYTES + 4 * SIGN_ENTRIES * SIGN_COPIES;
  Table<CODEBOOK_COPIES> codebook;
  Table<SIGN_COPIES> signs;

  __device__ explicit Tables(const Byte* both) : codebook{both}, signs{both + CODEBOOK_BYTES} {}
};
