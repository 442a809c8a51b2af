// Single instructions on packed bytes and halves.

using Byte = unsigned char;

// threadIdx.y is 0. A known constant would be moved into a register again before every use.
__device__ inline unsigned in_register(unsigned constant) { return constant ^ threadIdx.y; }

// Nibble i of `picks` chooses byte i of the result from the eight of `low` and `high`.
// A nibble with its top bit set gives that byte's top bit eight times instead.
__device__ inline unsigned pick(unsigned low, unsigned high, unsigned picks) {
  unsigned bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
  return bytes;
}

// The bytes of `even` and `odd` in turn: the first four of those eight, or the last four.
__device__ inline unsigned zip(unsigned even, unsigned odd, int half) {
  return pick(even, odd, half ? 0x7362 : 0x5140);
}

// The compiler would otherwise spend two instructions on each of these two.
__device__ inline unsigned masked_or(unsigned word, unsigned mask, unsigned other) {
  unsigned bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(word), "r"(mask), "r"(other));
  return bits;
}

__device__ inline unsigned masked_xor(unsigned word, unsigned mask, unsigned other) {
  unsigned bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(bits) : "r"(word), "r"(mask), "r"(other));
  return bits;
}

// Each of these three is one dot product, so it spares the pipe that shifts and masks.
__device__ inline unsigned byte_times(unsigned word, int byte, unsigned factor, unsigned plus) {
  unsigned sum;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(word), "r"(factor << 8 * byte), "r"(plus));
  return sum;
}

__device__ inline unsigned half_times(unsigned word, int half, unsigned factor, unsigned plus) {
  unsigned sum;
  asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(word), "r"(factor << 8 * half), "r"(plus));
  return sum;
}

// For a factor of up to 16 bits.
__device__ inline unsigned byte_times_half(unsigned word, int byte, unsigned factor, unsigned plus) {
  const unsigned factors = factor << byte % 2 * 16;
  return byte < 2 ? __dp2a_lo(factors, word, plus) : __dp2a_hi(factors, word, plus);
}

// A half where `pick` looks for it.
__device__ inline unsigned half_of(unsigned word, int half) {
  return half ? half_times(word, 1, 1, 0) : word;
}

// Only in this form does the conversion itself pick the byte.
__device__ inline float from_byte(unsigned word, int byte) {
  int whole;
  asm("bfe.s32 %0, %1, %2, 8;" : "=r"(whole) : "r"(word), "r"(8 * byte));
  return whole;
}

// CuPy's options make every other float operation flush subnormal numbers to zero.
__device__ inline float unflushed_fma(float a, float b, float c) {
  float result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

// The compiler would select after adding, with one more instruction.
__device__ inline void add_product_if(bool wanted, float a, float b, float& total) {
  asm("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(total)
      : "f"(a), "f"(b), "r"(int(wanted)));
}

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
