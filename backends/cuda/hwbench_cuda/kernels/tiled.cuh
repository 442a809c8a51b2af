// The fast product, which decodes each weight once for all the columns of a pass.
//
// A warp works through its run alone. In a packed format it decodes one chunk where it lies in the slot,
// while the next ones travel. In the others it moves a chunk to registers, asks for the next, and decodes
// while that travels. The build also defines THREADS, SLOTS, PITCH and ALIGNMENT.
#include "slot.cuh"
#include "totals.cuh"

constexpr int MOST_COLUMNS = 16;

#if PACKED
#include "packed_totals.cuh"
#else
#include "dense_totals.cuh"
#include "diagonal_totals.cuh"
#include "single_totals.cuh"

// The formats with terms are those of plain nibbles. With fewer columns, the dense way measured slower.
template <int COLUMNS, bool IS_DENSE = (Decoded::TERMS > 1 && ALIGNMENT > 2 && COLUMNS == 8)>
struct Totals : DiagonalTotals<COLUMNS> {};
template <int COLUMNS> struct Totals<COLUMNS, true> : DenseTotals {};
template <> struct Totals<1, false> : SingleTotals {};
#endif

template <int COLUMNS, class Columns>
__device__ void multiply_tiled(const Matrix& matrix, const Byte* table_bytes, const Columns& columns,
                               Sharing sharing) {
  using Staged = StagedColumns<COLUMNS>;
  constexpr int RESULTS = Totals<COLUMNS>::RESULTS;
  const int chunks = matrix.chunks(), warp = warp_index();
  Target* targets = reinterpret_cast<Target*>(room + Tables::BYTES);
  const StagedTables tables(room);
  auto* groups = reinterpret_cast<typename Staged::Group*>(targets + MOST_COLUMNS);
  const Staged staged{groups, matrix.parts, chunks};
  Byte* slots = reinterpret_cast<Byte*>(groups + chunks * Staged::GROUPS);

  // Loads come back in order, so those that every warp waits for go first.
  tables.fetch(table_bytes);
  close_batch();
  staged.fetch(columns);
  close_batch();

  const int first_tile = blockIdx.x * sharing.tiles;
  const int tiles = min(sharing.tiles, int(unsigned(matrix.rows + TILE_ROWS - 1) / TILE_ROWS) - first_tile);
  const unsigned before = sharing.start_of(warp);
  const int run = min(sharing.start_of(warp + 1), tiles * chunks) - int(before);
  Slot slot(slots + warp * Slot::BYTES, matrix, first_tile + before / chunks, before % chunks);
  int &tile = slot.tile, &chunk = slot.chunk, left = run;
  Slot ahead = slot;
#pragma unroll 1
  for (int place = 0; place < SLOTS; ++place) {
    if (place) ahead.move_on();
    ahead.request(left > place).send_all();
    close_batch();
  }

  if (const int column = THREADS - 1 - threadIdx.x; column < MOST_COLUMNS)
    targets[column] = column < columns.count ? columns.target(column) : Target{};
  await<SLOTS + 1>();
  tables.finish();
  await<SLOTS>();
  staged.finish();
  __syncthreads();

  Totals<COLUMNS> totals;
  const auto store = [&](const Results<RESULTS>& results, int tile) {
#pragma unroll
    for (int i = 0; i < RESULTS; ++i)
      if (const int row = tile * TILE_ROWS + totals.row_of(i); row < matrix.rows)
        targets[totals.column_of(i)].store(row, results.of[i]);
  };

  // A run may start in a tile that an earlier warp began, and end in one that later warps finish.
  Results<RESULTS> for_earlier{}, latest;
  bool began_it = false;
  while (left > 0) {
    began_it = chunk == 0;
    do {
      const int parts = matrix.parts - chunk * CHUNK_PARTS;
      const auto* x = groups + chunk * Staged::GROUPS;
      await<SLOTS - 1>();
      __syncwarp();
#if PACKED
      totals.add_chunk(slot.row(0), slot.row(1), x, parts);
      __syncwarp();
      slot.move_on();
      ahead.move_on();
      ahead.request(--left >= SLOTS).send_all();
#else
      totals.read(slot.unit(), slot.past_word);
      __syncwarp();
      slot.move_on();
      const Request next = slot.request(--left > 0);
#pragma unroll
      for (int n = 0; n < UNIT_PARTS; ++n) {
        // Among the decoding, the addresses and the copies fill cycles that would else be idle.
        // Where the steps are few, starting a part later measured faster.
        const int step = n - (Request::STEPS < 4);
        if (step >= 0 && step < Request::STEPS) next.send(step);
        if (BLOCKS_A_UNIT > 1 && n == UNIT_PARTS / 2 && parts <= n) break;
        totals.add(n, Tables(room), x, parts);
      }
#endif
      close_batch();
    } while (chunk > 0 && left > 0);
    latest = totals.take();
    if (!began_it) for_earlier = latest;
    else if (chunk == 0) store(latest, tile - 1);
  }

  const auto share_of = [&](int other) {
    return reinterpret_cast<Results<RESULTS>*>(slots + other * Slot::BYTES) + threadIdx.x % 32;
  };
  if (run > 0) *share_of(warp) = for_earlier;
  __syncthreads();
  if (!began_it || chunk == 0) return;
#pragma unroll 1
  for (int later = warp + 1; chunk < chunks; chunk += sharing.run + (later++ < sharing.longer)) {
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) latest.of[i] = __fadd_rn(latest.of[i], share_of(later)->of[i]);
  }
  store(latest, tile);
}
