// A warp's own room in shared memory, with SLOTS places for a chunk of a tile. Rows are fetched in
// aligned runs of 16 bytes, so each keeps the skew that it has in memory.
#include "staging.cuh"

__device__ inline const Byte* rounded_down(const Byte* at) {
  return ALIGNMENT == 16 ? at : reinterpret_cast<const Byte*>(reinterpret_cast<unsigned long long>(at) & ~15ull);
}

// The lanes that share a row. The fewer instructions a row takes, the fewer cache lines are asked for
// twice. But their addresses cost registers and cycles, which the formats of blocks.cuh cannot spare.
constexpr int FETCH_LANES = PACKED ? (CHUNK_BYTES >= 288 ? 32 : 16) : CHUNK_BYTES > 256 && ALIGNMENT > 2 ? 16 : 8;

// A chunk that is still to be asked for, in steps.
struct Request {
  static constexpr int STEPS = FETCH_LANES / 4, ROWS = 32 / FETCH_LANES, NOTHING = -16;
  const Byte* from;
  Byte* to;
  unsigned stride;
  int bytes;

  __device__ void send(int step) const {
#pragma unroll
    for (int lower = 0; lower < TILE_ROWS; lower += 8) {
      // With an even stride, rows that are eight apart have the same skew.
      const int apart = ALIGNMENT > 1 ? lower : 0;
      const Byte* row = from + (step * ROWS + lower - apart) * stride;
      const int wanted = bytes - threadIdx.x % FETCH_LANES * 16 + skew_of(row);
#pragma unroll
      for (int at = 0; at < 16 - ALIGNMENT + CHUNK_BYTES; at += 16 * FETCH_LANES)
        fetch_16(to + (step * ROWS + lower) * PITCH + at, rounded_down(row) + apart * stride + at, at < wanted);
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
  static constexpr int PLACE_BYTES = TILE_ROWS * PITCH, BYTES = SLOTS * PLACE_BYTES;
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
    own_row = kept(lane / 4 * PITCH + (PACKED ? 0 : lane % 4 / 2 * UNIT_BYTES) + (rows - room));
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
    if (SLOTS > 1) place = place == BYTES - PLACE_BYTES ? 0 : place + PLACE_BYTES;
    skew = (skew + step) % 16;
  }

  __device__ Request request(bool exists) const {
    const int left = matrix.row_bytes() - chunk * CHUNK_BYTES, bytes = min(left, CHUNK_BYTES);
    if (exists && tile >= safe_tiles)
      fetch_last_rows(from, matrix.stride, bytes, left, min(matrix.rows - tile * TILE_ROWS, TILE_ROWS));
    return {from, room + (to + place), matrix.stride, exists && tile < safe_tiles ? bytes : Request::NOTHING};
  }

  // Where unit t / 2 of row g starts for lane 4g + t.
  __device__ const Byte* unit() const {
    return room + (own_row + (ALIGNMENT == 16 ? 0 : skew));
  }

  // For a packed format: where row g starts, or row g + 8.
  __device__ const Byte* row(int lower) const {
    const unsigned own_skew = ALIGNMENT == 1 ? (skew + 8 * lower * matrix.stride) % 16 : skew;
    return room + (own_row + place + 8 * lower * PITCH + (ALIGNMENT == 16 ? 0 : own_skew));
  }

 private:
  const Matrix& matrix;
  Byte* rows;
  const Byte* from;
  unsigned skew, to, own_row, place = 0;
  int safe_tiles;

  // Fetches `count` rows at once. The last has `left` bytes to go, and nothing past those is touched.
  __device__ void fetch_last_rows(const Byte* from, unsigned stride, int bytes, int left, int count) const {
#pragma unroll 1
    for (int row = threadIdx.x % 32 / FETCH_LANES; row < count;
         row += Request::ROWS, from += Request::ROWS * stride) {
      const int own = threadIdx.x % FETCH_LANES * 16, skew = reinterpret_cast<unsigned long long>(from) % 16;
      const Byte* run = from - skew - own;
      Byte* to = rows + place + row * PITCH;
#pragma unroll 1
      for (int at = own; at < skew + bytes; at += 16 * FETCH_LANES) {
        if (row < count - 1 || at + 16 <= skew + left) {
          fetch_16(to + at, run + at);
          continue;
        }
#pragma unroll 1
        for (int i = at; i < skew + left; ++i) to[i] = run[i];
      }
    }
  }
};
