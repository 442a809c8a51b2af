// Two ways to find a row's top k tokens: a shortlist where k is small, and a radix select.
#include "logits.cuh"

constexpr unsigned LOWEST_FINITE_KEY = 0x00800001u;
constexpr int LONGEST_SHORTLIST = THREADS;
constexpr int MOST_K_SHORTLISTED = THREADS / 2 < 256 ? THREADS / 2 : 256;
constexpr int DIGITS = 256;
static_assert(THREADS >= DIGITS, "a thread looks after each digit");

// It lives in shared memory. Every thread of the cluster makes the same calls.
struct TopK {
  // The maxima of groups, or the counts of digits: of this block, and of the whole row.
  alignas(16) unsigned own[THREADS], merged[THREADS];
  unsigned flagged[THREADS], flagged_count, found_count;
  KeyIndex found[LONGEST_SHORTLIST];
  alignas(16) KeyIndex shortlist[LONGEST_SHORTLIST];

  // The block must synchronise before any other call.
  __device__ void clear() {
    own[threadIdx.x] = 0;
    if (threadIdx.x == 0) flagged_count = found_count = 0;
  }

  // Lists, in the first block and in no fixed order, finite tokens that include the top k.
  // Gives their number. If that is above LONGEST_SHORTLIST, as many ties make it, none are listed.
  __device__ int make_shortlist(const Logits& logits, RowReduce& reduce, unsigned peak, int k) {
    const unsigned least = max(lower_bound(reduce, peak, k), LOWEST_FINITE_KEY);
    if (peak >= least) flagged[atomicAdd(&flagged_count, 1)] = thread_in_row();
    __syncthreads();
    // Few threads have such a token, so a warp reads each one's packs again, all at once.
    for (int turn = threadIdx.x / 32; turn < flagged_count; turn += WARPS)
      for (int nth = threadIdx.x % 32; nth < logits.packs_a_thread(); nth += 32) {
        const int at = Logits::token_of(flagged[turn], nth * VECTOR);
        if (!logits.holds(at)) break;
        const Pack pack = load(logits.first + at);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          if (key_of(pack[i]) < least) continue;
          const unsigned slot = atomicAdd(&found_count, 1);
          if (slot < LONGEST_SHORTLIST) found[slot] = key_index_of(key_of(pack[i]), at + i);
        }
      }
    sync_cluster();
    unsigned count = 0, holder = 0, slot = threadIdx.x;
    const unsigned lane = threadIdx.x % 32;
    const unsigned counts = lane < CLUSTER ? read_from(lane, found_count) : 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) {
      count += __shfl_sync(~0u, counts, block);
      if (threadIdx.x >= count) holder = block + 1, slot = threadIdx.x - count;
    }
    if (block_in_cluster() == 0 && count <= LONGEST_SHORTLIST && threadIdx.x < count)
      shortlist[threadIdx.x] = read_from(holder, found[slot]);
    sync_cluster();
    return count;
  }

  // Exactly k tokens rank above what it gives. k must be below the vocabulary.
  __device__ KeyIndex radix_select(Logits& logits, RowReduce& reduce, unsigned k) {
    KeyIndex prefix = 0, decided = 0;
    for (int shift = 56;; shift -= 8) {
      own[threadIdx.x] = 0;
      __syncthreads();
      logits.pass([&](const Pack& pack, int at) {
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          const KeyIndex key_index = key_index_of(key_of(pack[i]), at + i);
          if ((key_index & decided) == prefix) atomicAdd(&own[(key_index >> shift) % DIGITS], 1);
        }
      });
      merge(DIGITS, [](unsigned a, unsigned b) { return a + b; });
      sync_cluster();
      Bits64 finding = 0;
      if (threadIdx.x < DIGITS) {
        unsigned above = 0;
#pragma unroll 16
        for (int digit = 0; digit < DIGITS; ++digit) above += digit > threadIdx.x ? merged[digit] : 0;
        if (above < k && k <= above + merged[threadIdx.x])
          finding = Bits64(k - above) << 32 | threadIdx.x;
      }
      finding = reduce.over_block({finding}).best;
      const unsigned digit = finding % DIGITS;
      k = finding >> 32;
      prefix |= KeyIndex(digit) << shift;
      decided |= KeyIndex(DIGITS - 1) << shift;
      // KeyIndex values are distinct, so this holds at the last digit if not before.
      if (merged[digit] == k || shift == 0) return prefix - 1;
    }
  }

 private:
  // A key that k tokens reach: the kth highest of the maxima of 2k or more groups of threads.
  // About 1.4k tokens reach it when they are spread evenly.
  __device__ unsigned lower_bound(RowReduce& reduce, unsigned peak, int k) {
    const int groups = max(1 << (32 - __clz(2 * k - 1)), 32);
    atomicMax(&own[threadIdx.x & (groups - 1)], peak);
    merge(groups, [](unsigned a, unsigned b) { return max(a, b); });
    __syncthreads();
    unsigned key = 0;
    if (threadIdx.x < groups) {
      key = merged[threadIdx.x];
      int reaching = 0;
      for (int group = 0; group < groups; group += 32) {
#pragma unroll
        for (int i = 0; i < 32; ++i) reaching += merged[group + i] >= key;
      }
      if (reaching < k) key = 0;
    }
    return reduce.over_block({key}).best;
  }

  template <class Combine> __device__ void merge(int count, Combine combine) {
    sync_cluster();
    if (threadIdx.x >= count) return;
    unsigned all = 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) all = combine(all, read_from(block, own[threadIdx.x]));
    merged[threadIdx.x] = all;
  }
};
