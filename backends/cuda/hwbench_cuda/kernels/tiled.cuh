// The fast product, which decodes each weight once for up to eight columns.
//
// A warp works through its run alone: it moves a chunk from its slot to registers, asks for the next,
// and decodes while that travels. The build also defines THREADS, PITCH and ALIGNMENT.
#include "totals.cuh"

// The tables, a target for each column, the activations, and a slot for each warp that has work.
extern __shared__ __align__(16) Byte room[];

template <int COLUMNS, class Columns>
__device__ void multiply_tiled(const Matrix& matrix, const Byte* table_bytes, const Columns& columns,
                               Sharing sharing) {
  constexpr int PAIRS = Totals<COLUMNS>::PAIRS;
  const int first_tile = blockIdx.x * sharing.tiles;
  const int rows = min(sharing.tiles * TILE_ROWS, matrix.rows - first_tile * TILE_ROWS);

  Target* targets = reinterpret_cast<Target*>(room + Tables::BYTES);
  Activations* activations = reinterpret_cast<Activations*>(targets + 8);
  const int chunks = matrix.chunks(), warp = warp_index();
  Byte* slots = reinterpret_cast<Byte*>(activations + chunks * (PAIRS * UNIT_PARTS));

  const StagedTable<CODEBOOK_ENTRIES, CODEBOOK_COPIES> codebook{room};
  const StagedTable<SIGN_ENTRIES, SIGN_COPIES> signs{room + Tables::CODEBOOK_BYTES};
  const StagedColumns<PAIRS> staged{activations, matrix.parts, chunks};
  const Slot slot{slots + warp * Slot::BYTES};

  const unsigned before = sharing.start_of(warp);
  const int run =
      min(sharing.start_of(warp + 1), int(unsigned(rows + TILE_ROWS - 1) / TILE_ROWS) * chunks) - int(before);

  // Loads come back in order, so those that every warp waits for go first.
  codebook.fetch(table_bytes);
  signs.fetch(table_bytes + 4 * CODEBOOK_ENTRIES);
  staged.fetch(columns);
  close_batch();
  int tile = first_tile + before / chunks, chunk = before % chunks, left = run;
  if (left > 0) slot.fetch(matrix, tile, chunk);
  close_batch();
  if (threadIdx.x >= THREADS - 2 * PAIRS) {
    const int column = THREADS - 1 - threadIdx.x;
    targets[column] = column < columns.count ? columns.target(column) : Target{};
  }
  await<1>();
  codebook.finish();
  signs.finish();
  staged.finish();
  __syncthreads();

  // A run may start in a tile that an earlier warp began, and end in one that later warps finish.
  Results<PAIRS> for_earlier{}, latest;
  bool began_it = false;
  Totals<COLUMNS> totals;
  while (left > 0) {
    began_it = chunk == 0;
    do {
      const int parts = matrix.parts - chunk * CHUNK_PARTS - threadIdx.x % CHUNK_UNITS * UNIT_PARTS;
      const Activations* x = activations + chunk * (PAIRS * UNIT_PARTS);
      Unit units[2];
      await<0>();
      __syncwarp();
      slot.read(units, matrix, tile, chunk);
      __syncwarp();
      if (++chunk == chunks) chunk = 0, ++tile;
      if (--left > 0) slot.fetch(matrix, tile, chunk);
      close_batch();
      totals.add(units, Tables(room), x, parts);
    } while (chunk > 0 && left > 0);
    latest = totals.take();
    if (!began_it) for_earlier = latest;
    else if (chunk == 0) latest.store(targets, tile - 1, matrix.rows);
  }

  const auto share_of = [&](int other) {
    return reinterpret_cast<Results<PAIRS>*>(slots + other * Slot::BYTES) + threadIdx.x % 32;
  };
  if (run > 0) *share_of(warp) = for_earlier;
  __syncthreads();
  if (!began_it || chunk == 0) return;
#pragma unroll 1
  for (int later = warp + 1; chunk < chunks; chunk += sharing.run + (later++ < sharing.longer)) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair)
      latest.of[pair] = __fadd_rn(latest.of[pair], share_of(later)->of[pair]);
  }
  latest.store(targets, tile, matrix.rows);
}
