// The loading side of tiled_attention: one warp claims tiles and brings their queries, one the keys, one the values.

#include "hopper.cuh"
#include "paged_batch.cuh"

constexpr int ROWS = 128, KEYS = 128, STAGES = 2, TILE_TOKENS = ROWS / GROUP, MULTIPLYING_WARPS = 8;
// A head is stored as panels of 64 dims, each a swizzled tile of its own.
constexpr int PANELS = DIM / 64, PANEL_BYTES = KEYS * ROW_BYTES;
// The next tile is claimed this many steps before the last load of this one: late, for an even finish, but in time.
constexpr int LEAD = 2;

struct Tile {
  int sequence, kv_head, first_token, tokens;
  int position;  // of the first query among the sequence's keys
  int first_key, steps;
  int held_from, length;  // the keys that the cache is sure to hold
  int part;

  __device__ bool exists() const { return tokens > 0; }
};

struct Shared {
  char keys[STAGES][PANELS][PANEL_BYTES], values[STAGES][PANELS][PANEL_BYTES], queries[PANELS][ROWS * ROW_BYTES];
  char scratch[MULTIPLYING_WARPS][16 * ROW_BYTES];
  Ring<STAGES> key_ring, value_ring;
  Ring<1> tile_ring;
  Tile tile;
};

// Within a sequence the last tiles see the most keys, so they go first. One without tokens comes after all.
// Where PARTS tiles share the keys of the same queries, each has outputs of its own, as for further tokens.
__device__ inline Tile tile_at(const Batch& batch, int claimed, Locator<long long>& locator) {
  const int index = claimed / PARTS, part = claimed % PARTS;
  const int place = index / batch.kv_heads;
  Sequence sequence;
  if constexpr (PAGED) {
    const auto tiles_of = [&](Sequence s) { return s.tokens > batch.most_decode_tokens ? ceil_div(s.tokens, TILE_TOKENS) : 0; };
    if (!locator.seek(batch, place, tiles_of)) return {};
    sequence = batch[locator.sequence];
  } else {
    const int tiles = ceil_div(batch.capacity, TILE_TOKENS);
    locator = {place / tiles, place / tiles * tiles};
    if (locator.sequence >= batch.sequences) return {};
    sequence = {locator.sequence * batch.capacity, batch.capacity, batch.capacity};
  }
  const int skipped = (ceil_div(sequence.tokens, TILE_TOKENS) - 1 - int(place - locator.before)) * TILE_TOKENS;
  const int tokens = min(sequence.tokens - skipped, TILE_TOKENS), cached = sequence.length - sequence.tokens;
  const int position = CAUSAL ? cached + skipped : sequence.length - 1;
  const int first_key = max(position + 1 - batch.window, 0) / KEYS * KEYS;
  const int steps = max(ceil_div(position + (CAUSAL ? tokens : 1) - first_key, KEYS), 1);
  // A part that is left over gets one step past the last key.
  const int own = ceil_div(steps, PARTS), earlier = min(part * own, steps);
  return {locator.sequence, index % batch.kv_heads, sequence.first_token + skipped, tokens, position, first_key + earlier * KEYS,
          PARTS == 1 ? steps : max(min(steps - earlier, own), 1), max(cached + 1 - batch.window, 0), sequence.length, part};
}

// counters[0] hands out the tiles. The last block to run out of them sets it back to 0.
__device__ inline void claim_tiles(const Batch& batch, const TensorMap& q, Shared& shared) {
  const bool leads = threadIdx.x % 32 == 0;
  Locator<long long> locator;
  Cursor<1> at;
  for (int index = blockIdx.x;;) {
    const Tile tile = tile_at(batch, index, locator);
    Barrier& filled = shared.tile_ring.filled[0];
    if (leads) {
      shared.tile = tile;
      filled.arrive_expecting(tile.exists() ? PANELS * TILE_TOKENS * GROUP * ROW_BYTES : 0);
      for (int panel = 0; panel < PANELS && tile.exists(); ++panel)
        load_box(shared.queries[panel], q, filled, 64 * panel, tile.kv_head * GROUP, tile.first_token, 0);
    }
    if (!tile.exists()) break;
    at.advance();
    shared.tile_ring.await_room(at);
    index = gridDim.x + __shfl_sync(ALL_LANES, leads ? atomicAdd(batch.counters, 1) : 0, 0);
  }
  if (leads && arrives_last(batch.counters + 1, gridDim.x)) batch.counters[0] = 0;
}

// TMA cannot leave out the unused slots of a page, which may hold NaN. So a box with some is copied by hand, with
// zeros for those. A page outside the cache becomes NaN.
__device__ inline void copy_box(const Batch& batch, const char* cache, const Tile& tile, int page, int key, int row, char* to) {
  const char* first = cache + 16 * (size_t(page) * batch.page_stride + size_t(tile.kv_head) * batch.kv_head_stride);
#pragma unroll 2
  for (int item = threadIdx.x % 32; item < BOX * DIM / 8; item += 32) {
    const int own = item / (DIM / 8), chunk = item % (DIM / 8);
    const bool is_held = key + own >= tile.held_from && key + own < tile.length;
    uint4 words = stream(first + 16 * (size_t((key + own) % PAGE) * batch.slot_stride + chunk), is_held && batch.holds(page));
    if (is_held && !batch.holds(page)) words.x = ~0u;
    *reinterpret_cast<uint4*>(to + chunk / 8 * PANEL_BYTES + swizzled(row + own, chunk % 8)) = words;
  }
}

// A lane loads one panel of one box, which is BOX keys of one page.
template <bool IS_KEYS> __device__ inline void load_tiles(const Batch& batch, const TensorMap& map, Shared& shared) {
  const int lane = threadIdx.x % 32, row = lane / PANELS * BOX, panel = lane % PANELS;
  Ring<STAGES>& ring = IS_KEYS ? shared.key_ring : shared.value_ring;
  Cursor<STAGES> at;
  for (Cursor<1> tile_at;; tile_at.advance()) {
    shared.tile_ring.await_contents(tile_at);
    const Tile tile = shared.tile;
    if (!tile.exists()) return;
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      if (step == (IS_KEYS ? max(tile.steps - 1 - LEAD, 0) : 0)) shared.tile_ring.release(tile_at);
      const int key = tile.first_key + step * KEYS + row;
      int page = tile.sequence;
      bool by_hand = false;
      if constexpr (PAGED) {
        // Page −1 is outside the tensor, so it gives zeros.
        const bool is_seen = row < KEYS && key + BOX > tile.position + 1 - batch.window && key < tile.position + tile.tokens;
        page = is_seen ? batch.entry(tile.sequence, tile.length, key) : -1;
        by_hand = is_seen && (key < tile.held_from || key + BOX > tile.length || !batch.holds(page));
      }
      Barrier& filled = ring.await_room(at);
      char* to = (IS_KEYS ? shared.keys : shared.values)[at.stage][0];
      const unsigned copied = __ballot_sync(ALL_LANES, by_hand && panel == 0);
      for (unsigned left = copied; left; left &= left - 1) {
        const int owner = __ffs(left) - 1, its_row = owner / PANELS * BOX;
        copy_box(batch, IS_KEYS ? batch.k_cache : batch.v_cache, tile, __shfl_sync(ALL_LANES, page, owner), key - row + its_row, its_row, to);
        fence_async_proxy();
      }
      __syncwarp();
      if (lane == 0) filled.arrive_expecting((KEYS - __popc(copied) * BOX) * PANELS * ROW_BYTES);
      if (row < KEYS && !by_hand)
        load_box(to + panel * PANEL_BYTES + row * ROW_BYTES, map, filled, 64 * panel, tile.kv_head, PAGED ? unsigned(key) % PAGE : key, page);
    }
  }
}
