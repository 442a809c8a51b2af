// Brings the tables and the activations into shared memory, without waiting for them.
#include "product.cuh"

constexpr int WARPS = THREADS / 32;

// By way of a shuffle, from which the compiler learns that all the lanes agree.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
__device__ inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

__device__ inline void fetch_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void fetch_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

__device__ inline void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATER_BATCHES> __device__ inline void await() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATER_BATCHES) : "memory");
}

// Each entry comes from memory once, and the thread that fetched it makes its copies.
template <int ENTRIES, int COPIES> struct StagedTable {
  Byte* entries;

  __device__ void fetch(const Byte* from) const {
    if (COPIES == 1) share<ENTRIES / 4>([&](unsigned i) { fetch_16(entries + 16 * i, from + 16 * i); });
    else share<ENTRIES>([&](unsigned i) { fetch_word(quad(i, 0), from + 4 * i); });
  }

  __device__ void finish() const {
    if (COPIES == 1) return;
    share<ENTRIES>([&](unsigned i) {
      const unsigned entry = quad(i, 0)->x;
#pragma unroll
      for (int q = 0; q < QUADS; ++q) *quad(i, q) = {entry, entry, entry, entry};
    });
  }

 private:
  static constexpr int QUADS = (COPIES + 3) / 4;

  template <int COUNT, class Work> __device__ static void share(Work work) {
#pragma unroll
    for (int first = 0; first < COUNT; first += THREADS)
      if (first + int(threadIdx.x) < COUNT) work(first + threadIdx.x);
  }

  // Neighbouring threads start at different banks.
  __device__ uint4* quad(unsigned i, int q) const {
    return reinterpret_cast<uint4*>(entries) + i * QUADS + (q + i * QUADS / 8) % QUADS;
  }
};

// Part n of a chunk's four units, for two columns. Its size puts the next n in other banks.
struct alignas(16) Activations {
  unsigned codes[CHUNK_UNITS][2][8];
  float d[CHUNK_UNITS][2];
};

// One chunk of two columns. The padding puts the next pair in other banks.
struct Pair {
  Activations parts[UNIT_PARTS];
  unsigned padding[8];
};

// The columns, as [chunk][pair]. A warp fetches a Pair as it lies in memory, and then rearranges it
// in place, a part for each lane. Past the last part or column, bytes are stale.
template <int PAIRS> struct StagedColumns {
  static constexpr int CHUNK_BYTES = CHUNK_PARTS * Q8_1_BYTES;
  static_assert(sizeof(Pair::parts) == 2 * CHUNK_BYTES, "both layouts must be as large");
  Pair* all;
  int parts, chunks;

  template <class Columns> __device__ void fetch(const Columns& columns) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (unsigned i = warp_index(); i < chunks * PAIRS; i += WARPS) {
      const int before = i / PAIRS * CHUNK_BYTES, bytes = min(parts * Q8_1_BYTES - before, CHUNK_BYTES);
      const int first = i % PAIRS * 2;
      const Byte* const pair[] = {columns.x(min(first, columns.count - 1)),
                                  columns.x(min(first + 1, columns.count - 1))};
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        if (first + second >= columns.count) break;
        const Byte* from = pair[second] + before;
        Byte* to = as_fetched(i, second);
        if ((reinterpret_cast<unsigned long long>(from) | bytes) % 16 == 0) {
#pragma unroll
          for (int at = 0; at < CHUNK_BYTES; at += 512)
            if (at + 16 * lane < bytes) fetch_16(to + 16 * lane + at, from + 16 * lane + at);
        } else {
#pragma unroll 1
          for (int at = 4 * lane; at < bytes; at += 128) fetch_word(to + at, from + at);
        }
      }
    }
  }

  __device__ void finish() const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (unsigned i = warp_index(); i < chunks * PAIRS; i += WARPS) {
      unsigned codes[2][8];
      float d[2];
      __syncwarp();
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const auto* block = reinterpret_cast<const unsigned*>(as_fetched(i, second) + lane * Q8_1_BYTES);
        d[second] = from_half(block[0]);
#pragma unroll
        for (int word = 0; word < 8; ++word) codes[second][word] = block[1 + word];
        shuffle<Decoded::Order, false>(codes[second]);
      }
      __syncwarp();
      Activations& own = all[i].parts[lane % UNIT_PARTS];
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        own.d[lane / UNIT_PARTS][second] = d[second];
#pragma unroll
        for (int word = 0; word < 8; ++word) own.codes[lane / UNIT_PARTS][second][word] = codes[second][word];
      }
    }
  }

 private:
  __device__ Byte* as_fetched(unsigned i, int second) const {
    return reinterpret_cast<Byte*>(all + i) + second * CHUNK_BYTES;
  }
};
