// What tiled.cuh and per_column.cuh share, so that they give the same bits.
//
// A tile is 16 rows, and is cut along k into chunks of two units. A block takes some tiles, and their
// chunks go to its warps in runs. Within a run, a row has a total for the chunks' first units and one
// for their second, and each adds up its parts in order. Those two are added, and then the runs.
// `Columns` gives count, x(column) and target(column).
#include "unit_sums.cuh"

constexpr int TILE_ROWS = 16, CHUNK_UNITS = 2;
constexpr int CHUNK_PARTS = CHUNK_UNITS * UNIT_PARTS, CHUNK_BYTES = CHUNK_UNITS * UNIT_BYTES;

struct Matrix {
  const Byte* bytes;
  unsigned stride;
  int rows, parts;

  __device__ int row_bytes() const { return unsigned(parts) * UNIT_BYTES / UNIT_PARTS; }
  __device__ int chunks() const { return unsigned(parts + CHUNK_PARTS - 1) / CHUNK_PARTS; }
};

// A block has `tiles` tiles. Each warp gets `run` of their chunks, and the first `longer` one more.
struct Sharing {
  int tiles, run, longer;

  __device__ int start_of(int warp) const { return warp * run + min(warp, longer); }
};
