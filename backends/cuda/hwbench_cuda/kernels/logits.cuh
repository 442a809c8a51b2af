// A row of logits, spread pack by pack over the threads of a cluster, and the order of its tokens.
// PACKS is the number of loads that a thread has in flight.
#include "row_reduce.cuh"

// A radix key: integers in the order of the floats. 0 and -0 get the same.
__device__ inline unsigned key_of(float x) {
  const unsigned bits = __float_as_uint(x);
  return int(bits) < 0 ? 0 - bits : bits | 0x80000000u;
}

__device__ inline float value_of(unsigned key) {
  return __uint_as_float(int(key) < 0 ? key & 0x7FFFFFFFu : 0 - key);
}

// The build lets >= and fmaxf flush denormals. These two agree with the keys.
__device__ inline bool reaches(float a, float b) {
  unsigned result;
  asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }" : "=r"(result) : "f"(a), "f"(b));
  return result;
}

__device__ inline float larger(float a, float b) {
  asm("max.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float largest(const Pack& pack) {
  float peak = pack[0];
#pragma unroll
  for (int i = 1; i < VECTOR; ++i) peak = larger(peak, pack[i]);
  return peak;
}

// A key and a token's index in one integer, so that one max is an argmax: the higher key wins, and
// then the lower index. 0 means no token.
using KeyIndex = Bits64;

__device__ inline KeyIndex key_index_of(unsigned key, int index) {
  return KeyIndex(key) << 32 | ~unsigned(index);
}
__device__ inline int index_of(KeyIndex key_index) { return ~unsigned(key_index); }
__device__ inline float logit_of(KeyIndex key_index) { return value_of(key_index >> 32); }

__device__ inline int thread_in_row() { return block_in_cluster() * THREADS + threadIdx.x; }

struct Logits {
  const Element* __restrict__ first;
  int vocab;
  bool backwards = false;

  __device__ float operator[](int token) const { return widen(first[token]); }

  // The `nth` of the tokens that belong to a thread of the row. It may be past the vocabulary.
  __device__ static int token_of(int thread, int nth) {
    return (nth / VECTOR * ROW_THREADS + thread) * VECTOR + nth % VECTOR;
  }

  __device__ int packs_a_thread() const { return (vocab - 1) / (ROW_THREADS * VECTOR) + 1; }

  // Calls visit(pack, its first token) for this thread's packs. Each pass starts where the last
  // one ended, since that part is still in the cache.
  template <class Visit> __device__ void pass(Visit visit) {
    const int step = (backwards ? -ROW_THREADS : ROW_THREADS) * VECTOR;
    int at = column_of(backwards ? packs_a_thread() - 1 : 0);
#pragma unroll 1
    for (int left = packs_a_thread(); left > 0; left -= PACKS, at += PACKS * step) {
      Pack packs[PACKS];
#pragma unroll
      for (int i = 0; i < PACKS; ++i)
        packs[i] = holds(at + i * step) ? load(first + (at + i * step)) : Pack{};
#pragma unroll
      for (int i = 0; i < PACKS; ++i)
        if (holds(at + i * step)) visit(packs[i], at + i * step);
    }
    backwards = !backwards;
  }

  __device__ bool holds(int token) const { return unsigned(token) < unsigned(vocab); }
};
