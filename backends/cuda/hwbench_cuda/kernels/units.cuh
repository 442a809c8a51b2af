// What a decoder reads and gives.
//
// A thread holds a unit: the blocks of 256 neighbouring values, in registers. A decoder turns one of
// its eight parts into signed bytes. The build defines FORMAT (the decoder), UNIT_BYTES, LEVELS_0 to
// LEVELS_3, PLAIN_NIBBLES, and the entries and copies of the two tables, all from formats.py.
#include "bytes.cuh"

constexpr int UNIT_PARTS = 8, Q8_1_BYTES = 36;

// The order of a part's codes. It is cheaper to shuffle the activations once than every weight.
struct InOrder {
  static constexpr bool SHUFFLED = false;
  __device__ static constexpr int value_at(int byte) { return byte; }
};

// 32 values, with one scale or one for each half.
template <int COUNT, class CodeOrder = InOrder> struct Part {
  using Order = CodeOrder;
  static constexpr int SCALES = COUNT;
  unsigned codes[8];
  float scales[SCALES];
};

// Puts 32 bytes into that order, or back. Each word must draw on just two: its first and last byte's.
template <class Order, bool BACK> __device__ inline void shuffle(unsigned (&words)[8]) {
  if (!Order::SHUFFLED) return;
  int from[32];
#pragma unroll
  for (int byte = 0; byte < 32; ++byte)
    from[BACK ? Order::value_at(byte) : byte] = BACK ? byte : Order::value_at(byte);
  unsigned moved[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int first = from[4 * i] / 4, last = from[4 * i + 3] / 4;
    unsigned picks = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      picks |= (from[4 * i + j] % 4 + (from[4 * i + j] / 4 == first ? 0 : 4)) << 4 * j;
    moved[i] = pick(words[first], words[last], picks);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = moved[i];
}

// Offsets must be known at compile time, or the words would leave the registers.
struct Unit {
  // A block of 4n + 2 bytes starts with its scale, and its other fields lie in whole words after it.
  static constexpr int HEAD = UNIT_BYTES % 4, WORDS = UNIT_BYTES / 4;
  unsigned short head;
  unsigned words[WORDS];

  // From shared memory, STEP bytes at a time, or from any even address with a STEP of 2. Then it touches one word past the end.
  template <int STEP> __device__ void read_shared(const Byte* at) {
    if constexpr (STEP == 2) {
      const unsigned skew = __cvta_generic_to_shared(at + HEAD) % 4;
      const unsigned* whole = reinterpret_cast<const unsigned*>(at + HEAD - skew);
      head = *reinterpret_cast<const unsigned short*>(at);
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[i] = __funnelshift_r(whole[i], whole[i + 1], 8 * skew);
    } else {
      struct alignas(STEP) Several {
        unsigned words[STEP / 4];
      };
#pragma unroll
      for (int i = 0; i < WORDS; i += STEP / 4) {
        const Several several = *reinterpret_cast<const Several*>(at + 4 * i);
#pragma unroll
        for (int j = 0; j < STEP / 4; ++j) words[i + j] = several.words[j];
      }
    }
  }

  // From any even address, touching no more than `bytes`.
  __device__ void read(const Byte* at, int bytes) {
    const auto two = [&](int offset) -> unsigned {
      return offset < bytes ? *reinterpret_cast<const unsigned short*>(at + offset) : 0;
    };
    head = two(0);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = two(HEAD + 4 * i) | two(HEAD + 4 * i + 2) << 16;
  }

  __device__ unsigned word(int offset) const {
    const int at = offset - HEAD;
    return at % 4 ? __funnelshift_r(words[at / 4], words[at / 4 + 1], at % 4 * 8) : words[at / 4];
  }

  // Field `index` of a run of `bits`-bit fields. It must lie within one word.
  __device__ unsigned field(int offset, int index, int bits) const {
    const int first = 8 * (offset - HEAD) + index * bits;
    return words[first / 32] >> first % 32 & ((1u << bits) - 1);
  }

  __device__ float half(int offset) const { return from_half(offset < HEAD ? head : field(offset, 0, 16)); }
};

// Words, each COPIES times in a row. With 32, every lane has a bank of shared memory to itself.
template <int COPIES> struct Table {
  static constexpr unsigned STRIDE = 4 * COPIES;
  const Byte* entries;

  __device__ static unsigned own() { return threadIdx.x % COPIES * 4; }
  __device__ unsigned at(unsigned offset) const {
    return *reinterpret_cast<const unsigned*>(entries + offset);
  }

  __device__ unsigned by_byte(unsigned indices, int i) const {
    return at(byte_times(indices, i, STRIDE, own()));
  }
  __device__ unsigned by_half(unsigned indices, int i) const {
    return at(half_times(indices, i, STRIDE, own()));
  }
  __device__ unsigned by_two_bytes(unsigned low, unsigned high, int i) const {
    return by_half(zip(low, high, i / 2), i % 2);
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
