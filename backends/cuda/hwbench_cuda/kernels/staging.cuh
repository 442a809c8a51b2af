// Brings the tables, the activations and the weights into shared memory, without waiting for them.
#include "product.cuh"

constexpr int WARPS = THREADS / 32;

// By way of a shuffle, from which the compiler learns that all the lanes agree.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
__device__ inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }
__device__ inline int skew_of(const Byte* at) {
  return ALIGNMENT == 16 ? 0 : reinterpret_cast<unsigned long long>(at) % 16;
}
__device__ inline const Byte* rounded_down(const Byte* at) {
  return ALIGNMENT == 16 ? at
                         : reinterpret_cast<const Byte*>(reinterpret_cast<unsigned long long>(at) & ~15ull);
}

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

// The columns, as [chunk][pair][n]. A warp fetches a chunk of a pair as it lies in memory, and
// then rearranges it in place, a part for each lane. Past the last part or column, bytes are stale.
template <int PAIRS> struct StagedColumns {
  static constexpr int CHUNK_BYTES = CHUNK_PARTS * Q8_1_BYTES;
  static_assert(UNIT_PARTS * sizeof(Activations) == 2 * CHUNK_BYTES, "both layouts must be as large");
  Activations* all;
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
      Activations& own = all[i * UNIT_PARTS + lane % UNIT_PARTS];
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
    return reinterpret_cast<Byte*>(all + i * UNIT_PARTS) + second * CHUNK_BYTES;
  }
};

// A warp's own room for one chunk of a tile. Rows are fetched in aligned runs of 16 bytes, so each
// keeps the skew that it has in memory.
struct Slot {
  static constexpr int CHUNK_BYTES = CHUNK_UNITS * UNIT_BYTES, BYTES = TILE_ROWS * PITCH;
  static_assert(PITCH % 16 == 0 && PITCH >= 14 + CHUNK_BYTES + 2, "a skewed chunk must fit");
  Byte* rows;

  __device__ void fetch(const Matrix& matrix, int tile, int chunk) const {
    const int left = matrix.row_bytes() - chunk * CHUNK_BYTES, rows_left = matrix.rows - tile * TILE_ROWS;
    const Byte* first =
        start(matrix, tile, chunk) + (threadIdx.x % 32 / 8 * matrix.stride + threadIdx.x % 8 * 16);
    const int bytes = min(left, CHUNK_BYTES);
    // Only in the last row could a whole run reach past the matrix.
    if (rows_left > TILE_ROWS || (rows_left == TILE_ROWS && ends_on_16(matrix)))
      fetch_rows(first, matrix.stride, bytes);
    else fetch_last_rows(first, matrix.stride, bytes, left, rows_left);
  }

  __device__ void read(Unit (&units)[2], const Matrix& matrix, int tile, int chunk) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x % 32 / 4 + 8 * i,
                skew = skew_of(start(matrix, tile, chunk) + row * matrix.stride);
      units[i].read_shared<ALIGNMENT>(rows + row * PITCH + skew + threadIdx.x % CHUNK_UNITS * UNIT_BYTES);
    }
  }

 private:
  __device__ static const Byte* start(const Matrix& matrix, int tile, int chunk) {
    return matrix.bytes + (unsigned long long)unsigned(tile * TILE_ROWS) * matrix.stride +
           unsigned(chunk * CHUNK_BYTES);
  }

  __device__ static bool ends_on_16(const Matrix& matrix) {
    const unsigned first = reinterpret_cast<unsigned long long>(matrix.bytes);
    return (first + (matrix.rows - 1) * matrix.stride + matrix.row_bytes()) % 16 == 0;
  }

  // Eight lanes a row, and four rows at a time.
  __device__ void fetch_rows(const Byte* from, unsigned stride, int bytes) const {
    const int own = threadIdx.x % 8 * 16;
    Byte* to = rows + threadIdx.x % 32 / 8 * PITCH + own;
#pragma unroll
    for (int four = 0; four < TILE_ROWS; four += 4, from += 4 * stride, to += 4 * PITCH) {
      const int wanted = bytes - own + skew_of(from);
      const Byte* run = rounded_down(from);
#pragma unroll
      for (int at = 0; at < 14 + CHUNK_BYTES; at += 128)
        if (at < wanted) fetch_16(to + at, run + at);
    }
  }

  // The same for `count` rows. The last has `left` bytes to go, and nothing past those is touched.
  __device__ void fetch_last_rows(const Byte* from, unsigned stride, int bytes, int left, int count) const {
#pragma unroll 1
    for (int row = threadIdx.x % 32 / 8; row < count; row += 4, from += 4 * stride) {
      const int own = threadIdx.x % 8 * 16, skew = reinterpret_cast<unsigned long long>(from) % 16;
      const Byte* run = from - skew - own;
      Byte* to = rows + row * PITCH;
#pragma unroll 1
      for (int at = own; at < skew + bytes; at += 128) {
        if (row < count - 1 || at + 16 <= skew + left) {
          fetch_16(to + at, run + at);
          continue;
        }
#pragma unroll 1
        for (int i = at; i < skew + left; i += 2)
          *reinterpret_cast<short*>(to + i) = *reinterpret_cast<const short*>(run + i);
      }
    }
  }
};
