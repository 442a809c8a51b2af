// A warp's own room in shared memory for one chunk of a tile. Rows are fetched in aligned runs of
// 16 bytes, so each keeps the skew that it has in memory.
#include "staging.cuh"

__device__ inline int skew_of(const Byte* at) {
  return ALIGNMENT == 16 ? 0 : reinterpret_cast<unsigned long long>(at) % 16;
}
__device__ inline const Byte* rounded_down(const Byte* at) {
  return reinterpret_cast<const Byte*>(reinterpret_cast<unsigned long long>(at) & ~15ull);
}

// The lanes that share a row. Long rows measured faster with more, but skewed reads need those registers.
constexpr int FETCH_LANES = CHUNK_BYTES > 256 && ALIGNMENT > 2 ? 16 : 8;

// A chunk that is still to be asked for, in steps.
struct Request {
  static constexpr int STEPS = FETCH_LANES / 4, ROWS = 32 / FETCH_LANES, NOTHING = -16;
  const Byte* from;
  Byte* to;
  unsigned stride;
  int bytes;

  // The stride is even, so rows that are eight apart have the same skew.
  __device__ void send(int step) const {
    const Byte* row = from + step * ROWS * stride;
    const int wanted = bytes - threadIdx.x % FETCH_LANES * 16 + skew_of(row);
#pragma unroll
    for (int lower = 0; lower < TILE_ROWS; lower += 8) {
#pragma unroll
      for (int at = 0; at < 16 - ALIGNMENT + CHUNK_BYTES; at += 16 * FETCH_LANES)
        fetch_16(to + (step * ROWS + lower) * PITCH + at, rounded_down(row) + lower * stride + at,
                 at < wanted);
    }
  }

  __device__ void send_all() const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) send(step);
  }
};

// It walks along the matrix's chunks, tile after tile.
class Slot {
 public:
  static constexpr int BYTES = TILE_ROWS * PITCH;
  static_assert(PITCH % 16 == 0 && PITCH >= 14 + CHUNK_BYTES + 2, "a skewed chunk must fit");
  int tile, chunk;
  // What unit() gives, modulo 4. It never changes.
  unsigned past_word;

  __device__ Slot(Byte* rows, const Matrix& matrix, int tile, int chunk)
      : tile(tile), chunk(chunk), matrix(matrix), rows(rows) {
    const Byte* start = matrix.bytes + (unsigned long long)unsigned(tile * TILE_ROWS) * matrix.stride +
                        unsigned(chunk * CHUNK_BYTES);
    const unsigned lane = threadIdx.x % 32;
    from = start + (lane / FETCH_LANES * matrix.stride + lane % FETCH_LANES * 16);
    skew = skew_of(start + lane / 4 * matrix.stride);
    to = kept(lane / FETCH_LANES * PITCH + lane % FETCH_LANES * 16 + (rows - room));
    own_row = kept(lane / 4 * PITCH + lane % 4 / 2 * UNIT_BYTES + (rows - room));
    past_word = kept((own_row + skew) % 4);
    // Only in the last row could a whole run reach past the matrix.
    const Byte* end = matrix.bytes + ((matrix.rows - 1) * matrix.stride + matrix.row_bytes());
    safe_tiles = unsigned(matrix.rows - (reinterpret_cast<unsigned long long>(end) % 16 > 0)) / TILE_ROWS;
  }

  __device__ void move_on() {
    unsigned step = CHUNK_BYTES;
    if (++chunk == matrix.chunks())
      step += TILE_ROWS * matrix.stride - chunk * CHUNK_BYTES, chunk = 0, ++tile;
    from += step;
    skew = (skew + step) % 16;
  }

  __device__ Request request(bool exists) const {
    const int left = matrix.row_bytes() - chunk * CHUNK_BYTES, bytes = min(left, CHUNK_BYTES);
    if (exists && tile >= safe_tiles)
      fetch_last_rows(from, matrix.stride, bytes, left, min(matrix.rows - tile * TILE_ROWS, TILE_ROWS));
    return {from, room + to, matrix.stride, exists && tile < safe_tiles ? bytes : Request::NOTHING};
  }

  // Where unit t / 2 of row g starts for lane 4g + t.
  __device__ const Byte* unit() const {
    return room + (own_row + (ALIGNMENT == 16 ? 0 : skew));
  }

 private:
  const Matrix& matrix;
  Byte* rows;
  const Byte* from;
  unsigned skew, to, own_row;
  int safe_tiles;

  // Fetches `count` rows at once. The last has `left` bytes to go, and nothing past those is touched.
  __device__ void fetch_last_rows(const Byte* from, unsigned stride, int bytes, int left, int count) const {
#pragma unroll 1
    for (int row = threadIdx.x % 32 / FETCH_LANES; row < count;
         row += Request::ROWS, from += Request::ROWS * stride) {
      const int own = threadIdx.x % FETCH_LANES * 16, skew = reinterpret_cast<unsigned long long>(from) % 16;
      const Byte* run = from - skew - own;
      Byte* to = rows + row * PITCH;
#pragma unroll 1
      for (int at = own; at < skew + bytes; at += 16 * FETCH_LANES) {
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
