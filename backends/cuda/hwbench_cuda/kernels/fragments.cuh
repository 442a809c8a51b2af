// Operands of mma.sync: pairs of 16-bit values in a word, and the loads that stream them.
//
// In a fragment, a lane's `quad` (lane / 4) is its row of A and of the result, and its column of B.
// Its `place` in the quad (lane % 4) picks its part of k, and its two columns of the result.

enum Type { F16, BF16, E4M3 };

constexpr unsigned ALL_LANES = ~0u;
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

template <class T> __device__ constexpr T ceil_div(T dividend, T divisor) { return (dividend + divisor - 1) / divisor; }
// Through a shuffle, the compiler knows that it is the same in all lanes.
__device__ inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }
// What follows from this is worked out where it is used, and not kept in registers that a loop needs.
__device__ inline unsigned not_hoisted(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <Type TYPE> __device__ inline unsigned pair_of(float low, float high) {
  unsigned pair;
  if constexpr (TYPE == F16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  if constexpr (TYPE == BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  if constexpr (TYPE == E4M3)
    asm("{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, %2, %1; cvt.u32.u16 %0, h; }" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// a · b + c, for pairs.
template <Type TYPE> __device__ inline unsigned fused(unsigned a, unsigned b, unsigned c) {
  if constexpr (TYPE == F16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ inline float2 bf16_values(unsigned pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

template <Type TYPE> __device__ inline float widened(unsigned short bits) {
  float wide = __uint_as_float(unsigned(bits) << 16);
  if constexpr (TYPE == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

// Four e4m3 codes as two pairs of float16, which holds them exactly.
__device__ inline uint2 as_f16(unsigned codes) {
  uint2 pairs;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; }"
      : "=r"(pairs.x), "=r"(pairs.y) : "r"(codes));
  return pairs;
}

__device__ inline unsigned word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// total[16 × 8] += a[16 × 16] · b[16 × 8]. a.x and a.z are of row `quad`, and the others of row quad + 8.
template <Type TYPE> __device__ inline void mma(float (&total)[4], uint4 a, uint2 b) {
#define MMA(NAME)                                                                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "      \
      "{%0,%1,%2,%3};"                                                                                           \
      : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])                                           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (TYPE == F16) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// For data that is read once. Where it is not wanted, it gives `words`.
template <int BYTES = 16> __device__ inline uint4 stream(const void* from, bool wanted, uint4 words = {}) {
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(from), "r"(int(wanted)));
  else
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p ld.global.nc.L1::no_allocate.L2::128B.v2.b32 {%0,%1}, [%2]; }"
                 : "+r"(words.x), "+r"(words.y) : "l"(from), "r"(int(wanted)));
  return words;
}

__device__ inline float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Over the lanes whose numbers differ only in the bits from FIRST up to END.
template <int FIRST, int END> __device__ inline float max_over_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

template <int FIRST, int END> __device__ inline float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// Counts a block in, and tells the last of `expected`, which then sees what the others wrote. It leaves the
// counter at 0 for the next launch.
__device__ inline bool arrives_last(unsigned* counter, unsigned expected) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(expected - 1) : "memory");
  return earlier == expected - 1;
}
