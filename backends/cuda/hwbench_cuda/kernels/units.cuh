// What a decoder in blocks.cuh reads and gives.
//
// Two lanes hold the same unit in registers, and a decoder turns each one's side of a part into 16
// signed bytes. The build defines FORMAT (the decoder) and LEVELS_0 to LEVELS_3, from formats.py.
#include "parts.cuh"

// The order of a part's codes, side 0 first.
struct OctetsInTurn {
  __device__ static constexpr int value_at(int byte) { return byte % 16 / 8 * 16 + byte / 16 * 8 + byte % 8; }
};

// One side of a part, with one scale or one for each octet. Two scales are whole numbers under 32,
// go with codes from -63 to 63, and leave the rest to `factor`, which the whole unit shares.
template <int COUNT, class CodeOrder = OctetsInTurn> struct Side {
  using Order = CodeOrder;
  static constexpr int SCALES = COUNT, TERMS = 1;
  // Whether codes and scale both have the other sign, which only shows in the signs of zeros.
  static constexpr bool NEGATED = false;
  unsigned codes[4];
  float scales[SCALES], factor = 1;

  __device__ const unsigned* term(int) const { return codes; }
};

// Offsets must be known at compile time, or the words would leave the registers.
class Unit {
 public:
  int side = 0;

  // BYTES from shared memory, STEP at a time. A STEP of 2 allows any even address, which is
  // `past_word` modulo 4, and touches one word past the end.
  template <int STEP, int BYTES = UNIT_BYTES>
  __device__ void read_shared(const Byte* at, unsigned past_word) {
    if constexpr (STEP == 2) {
      const unsigned over = past_word ^ HEAD;
      const unsigned* whole = reinterpret_cast<const unsigned*>(at + HEAD - over);
      head = *reinterpret_cast<const unsigned short*>(at);
      skew = HEAD ? over : 0;
#pragma unroll
      for (int i = 0; i < WORDS; ++i)
        words[i] = HEAD ? whole[i] : __funnelshift_r(whole[i], whole[i + 1], 8 * over);
      words[WORDS] = HEAD ? whole[WORDS] : 0;
    } else {
      read_words<STEP, BYTES / 4>(words, at);
      skew = words[WORDS] = 0;
    }
  }

  // From any even address, touching no more than `bytes`.
  __device__ void read(const Byte* at, int bytes) {
    const auto two = [&](int offset) -> unsigned {
      return offset < bytes ? *reinterpret_cast<const unsigned short*>(at + offset) : 0;
    };
    head = two(0);
    skew = words[WORDS] = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = two(HEAD + 4 * i) | two(HEAD + 4 * i + 2) << 16;
  }

  // From registers, with one word to spare.
  __device__ void take(const unsigned* held) {
    head = held[0];
    skew = words[WORDS] = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = __funnelshift_r(held[i], held[i + 1], 8 * HEAD);
  }

  // The 32 bits from `offset` on. On side 1 they start `later` bits after it, which is less than 16.
  __device__ unsigned word(int offset, int later = 0) const {
    const int at = offset - HEAD;
    return __funnelshift_r(words[at / 4], words[at / 4 + 1], 8 * (at % 4 + skew) + side * later);
  }

  // Of the four halves from `offset` on, the first and third, or on side 1 the second and fourth.
  __device__ unsigned halves(int offset) const {
    const int at = offset - HEAD;
    const unsigned first = at % 4 + skew + 2 * side;
    const unsigned both = pick(words[at / 4], words[at / 4 + 1], 0x5410 + 0x1111 * first);
    return HEAD || at % 4 ? pick(both, words[at / 4 + 2], first == 4 ? 0x5410 : 0x3210) : both;
  }

  __device__ float half(int offset) const {
    return from_half(offset < HEAD ? head : word(offset / 4 * 4) >> offset % 4 * 8);
  }

 private:
  // A block of 4n + 2 bytes starts with its scale, and its other fields lie in whole words after it.
  // Those stay `skew` bytes off, since the instruction that picks a side's share can also undo that.
  static constexpr int HEAD = UNIT_BYTES % 4, WORDS = UNIT_BYTES / 4;
  unsigned short head;
  unsigned words[WORDS + 1], skew;
};
