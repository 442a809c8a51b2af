// A batch of sequences over a paged cache. Whatever its indices hold, what comes out of here lies within q,
// and at most one key past the page table.
//
// A sequence's queries for one kv head are packed: row r is token r / GROUP, and head r % GROUP of that kv head.

#include "fragments.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
// Where a running maximum starts. From −∞, a first tile of masked keys would give ∞ − ∞.
constexpr float LOWEST = -3.0e38f;

struct Sequence {
  int first_token, tokens, length;
};

// It mirrors BATCH in tiled_attention.py. Strides are in units of 16 bytes.
struct Batch {
  const char *q, *k_cache, *v_cache;
  const int *page_table, *kv_lengths, *q_starts;
  char* o;
  float* lse;
  unsigned* counters;
  unsigned token_stride, q_head_stride, page_stride, slot_stride, kv_head_stride, table_stride;
  int sequences, tokens, kv_heads, pages, capacity, window;
  int most_decode_tokens;  // a sequence with more is prefilled
  float scale, v_scale;

  __device__ Sequence operator[](int index) const {
    if (index >= sequences) return {};
    const int first = min(max(__ldg(q_starts + index), 0), tokens);
    const int end = min(max(__ldg(q_starts + index + 1), first), tokens);
    return {first, end - first, min(max(__ldg(kv_lengths + index), 0), capacity + 1)};
  }

  // −1 stands for any page that is outside the cache, and for all pages of a sequence that overruns its table.
  __device__ int entry(int index, int length, int key) const {
    return length > capacity ? -1 : __ldg(page_table + size_t(index) * table_stride + unsigned(key) / PAGE);
  }
  __device__ bool holds(int page) const { return unsigned(page) < unsigned(pages); }

  __device__ size_t output_row(int first_token, int kv_head, unsigned row) const {
    return (size_t(first_token + row / GROUP) * kv_heads + kv_head) * GROUP + row % GROUP;
  }
};

// Lays the sequences' work in a line, and finds whose a place on it is. A whole warp moves it, only forwards.
template <class Place> struct Locator {
  int sequence = 0;
  Place before = 0;  // the work of the earlier sequences

  template <class Work> __device__ bool seek(const Batch& batch, Place place, Work work_of) {
    const int lane = threadIdx.x % 32;
    for (; sequence < batch.sequences; sequence += 32) {
      const Place own = work_of(batch[sequence + lane]);
      Place end = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const Place lower = __shfl_up_sync(ALL_LANES, end, distance);
        if (lane >= distance) end += lower;
      }
      const int passed = __popc(__ballot_sync(ALL_LANES, before + end <= place));
      if (passed < 32) {
        before += __shfl_sync(ALL_LANES, end - own, passed);
        sequence += passed;
        return true;
      }
      before += __shfl_sync(ALL_LANES, end, 31);
    }
    return false;
  }
};
