// Brings the activations into shared memory, without waiting for them.
#include "product.cuh"
#include "staged_tables.cuh"

constexpr int WARPS = THREADS / 32;

// The tables, a target for each column, the activations, and slots for each warp that has work.
extern __shared__ __align__(16) Byte room[];

// The compiler cannot see through a shuffle, so it keeps the value rather than work it out again.
__device__ inline unsigned kept(unsigned value) { return __shfl_xor_sync(~0u, value, 0); }

// Part n of a chunk's two units, for WIDTH columns. Its size is an odd multiple of 16, so that the
// next n lies in other banks.
template <int WIDTH> struct alignas(16) Activations {
  uint4 codes[CHUNK_UNITS][2][WIDTH];
  float all_fields[4 * ((CHUNK_UNITS * WIDTH * X_FIELDS + 3) / 4 | 1)];

  __device__ float* fields(int unit, int column) { return all_fields + (unit * WIDTH + column) * X_FIELDS; }
  __device__ const float* fields(int unit, int column) const {
    return all_fields + (unit * WIDTH + column) * X_FIELDS;
  }
};

// The columns, in groups of up to four, as [chunk][group][part]. A warp fetches a chunk of a group as it
// lies in memory, and then rearranges it in place. Past the last part or column, bytes are stale.
template <int COLUMNS> struct StagedColumns {
  static constexpr int GROUPS = (COLUMNS + 3) / 4, WIDTH = COLUMNS / GROUPS;
  static constexpr int COLUMN_BYTES = CHUNK_PARTS * Q8_1_BYTES;
  using Group = Activations<WIDTH>[UNIT_PARTS];
  static_assert(sizeof(Group) >= WIDTH * COLUMN_BYTES, "the columns as fetched must fit in their place");
  Group* all;
  int parts, chunks;

  template <class Columns> __device__ void fetch(const Columns& columns) const {
    // Eight lanes a column, where there are four.
    constexpr int LANES = 32 / WIDTH;
    const int lane = threadIdx.x % LANES, within = threadIdx.x % 32 / LANES;
    const int warp = warp_index(), column = warp % GROUPS * WIDTH + within;
    static_assert(WARPS % GROUPS == 0, "a warp keeps to one group");
    if (column >= columns.count) return;
    const Byte* x = columns.x(column);
#pragma unroll 1
    for (unsigned i = warp; i < chunks * GROUPS; i += WARPS) {
      const int before = i / GROUPS * COLUMN_BYTES, bytes = min(parts * Q8_1_BYTES - before, COLUMN_BYTES);
      const Byte* from = x + before;
      Byte* to = as_fetched(i, within);
      if ((reinterpret_cast<unsigned long long>(from) | bytes) % 16 == 0) {
#pragma unroll
        for (int at = 0; at < COLUMN_BYTES; at += 16 * LANES)
          fetch_16(to + 16 * lane + at, from + 16 * lane + at, at + 16 * lane < bytes);
      } else {
#pragma unroll 1
        for (int at = 4 * lane; at < bytes; at += 4 * LANES) fetch_word(to + at, from + at);
      }
    }
  }

  // A lane takes one part, of every other column.
  __device__ void finish() const {
    constexpr int EACH = (WIDTH + 1) / 2;
    const int part = threadIdx.x % CHUNK_PARTS, first = threadIdx.x % 32 / CHUNK_PARTS;
#pragma unroll 1
    for (unsigned i = warp_index(); i < chunks * GROUPS; i += WARPS) {
      unsigned codes[EACH][8];
      float fields[EACH][X_FIELDS];
      __syncwarp();
#pragma unroll
      for (int j = 0; j < EACH; ++j) {
        const auto* block =
            reinterpret_cast<const unsigned*>(as_fetched(i, (first + 2 * j) % WIDTH) + part * Q8_1_BYTES);
#pragma unroll
        for (int word = 0; word < 8; ++word) codes[j][word] = block[1 + word];
        find_x_fields(block[0], codes[j], fields[j]);
        shuffle<Order, false>(codes[j]);
      }
      __syncwarp();
      if (first >= WIDTH) continue;
      Activations<WIDTH>& own = all[i][part % UNIT_PARTS];
#pragma unroll
      for (int j = 0; j < EACH; ++j) {
#pragma unroll
        for (int f = 0; f < X_FIELDS; ++f) own.fields(part / UNIT_PARTS, first + 2 * j)[f] = fields[j][f];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const unsigned* four = codes[j] + 4 * side;
          own.codes[part / UNIT_PARTS][side][first + 2 * j] = {four[0], four[1], four[2], four[3]};
        }
      }
    }
  }

 private:
  __device__ Byte* as_fetched(unsigned i, int within) const {
    return reinterpret_cast<Byte*>(all + i) + within * COLUMN_BYTES;
  }
};
