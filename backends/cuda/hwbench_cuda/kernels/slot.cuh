// A warp's own room in shared memory for one chunk of a tile. Rows are fetched in aligned runs of
// 16 bytes, so each keeps the skew that it has in memory.
#include "staging.cuh"

constexpr int CHUNK_BYTES = CHUNK_UNITS * UNIT_BYTES;

__device__ inline int skew_of(const Byte* at) {
  return ALIGNMENT == 16 ? 0 : reinterpret_cast<unsigned long long>(at) % 16;
}
__device__ inline const Byte* rounded_down(const Byte* at) {
  return reinterpret_cast<const Byte*>(reinterpret_cast<unsigned long long>(at) & ~15ull);
}

// A chunk that is still to be asked for, with eight lanes a row and four rows at a time.
struct Request {
  static constexpr int STEPS = TILE_ROWS / 4, NOTHING = -16;
  const Byte* from;
  Byte* to;
  unsigned stride;
  int bytes;

  __device__ void send(int step) const {
    const Byte* row = from + step * 4 * stride;
    const int wanted = bytes - threadIdx.x % 8 * 16 + skew_of(row);
#pragma unroll
    for (int at = 0; at < 14 + CHUNK_BYTES; at += 128)
      if (at < wanted) fetch_16(to + step * 4 * PITCH + at, rounded_down(row) + at);
  }

  __device__ void send_all() const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) send(step);
  }
};

struct Slot {
  static constexpr int BYTES = TILE_ROWS * PITCH;
  static_assert(PITCH % 16 == 0 && PITCH >= 14 + CHUNK_BYTES + 2, "a skewed chunk must fit");
  Byte* rows;

  __device__ Request request(const Matrix& matrix, int tile, int chunk, bool exists) const {
    const int left = matrix.row_bytes() - chunk * CHUNK_BYTES, rows_left = matrix.rows - tile * TILE_ROWS;
    const unsigned row = threadIdx.x % 32 / 8, own = threadIdx.x % 8 * 16;
    const Byte* from = start(matrix, tile, chunk) + (row * matrix.stride + own);
    const int bytes = min(left, CHUNK_BYTES);
    // Only in the last row could a whole run reach past the matrix.
    const bool needs_care = rows_left < TILE_ROWS + !ends_on_16(matrix);
    if (exists && needs_care) fetch_last_rows(from, matrix.stride, bytes, left, rows_left);
    return {from, rows + row * PITCH + own, matrix.stride, exists && !needs_care ? bytes : Request::NOTHING};
  }

  // Where row g, or row g + 8, starts for lane 4g + t.
  __device__ const Byte* row(const Matrix& matrix, int tile, int chunk, int lower) const {
    const int row = threadIdx.x % 32 / 4 + 8 * lower;
    return rows + row * PITCH + skew_of(start(matrix, tile, chunk) + row * matrix.stride);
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

  // Fetches `count` rows at once. The last has `left` bytes to go, and nothing past those is touched.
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
