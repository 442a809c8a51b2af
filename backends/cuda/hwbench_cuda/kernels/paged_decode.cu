// paged_attention for sequences with few queries, in one launch that shares the work out by itself.
//
// A step is one tile of ROWS packed queries meeting KEYS keys. All steps are laid in a line, tile after tile and
// sequence after sequence, which is cut into equal shares. A block has one share of one kv head, and its warps
// take the steps in turns. Where a cut goes through a tile, each block stores its piece, and the last to
// finish joins them in their order, so the bits repeat.

#include "decode_stream.cuh"

constexpr int THREADS = 32 * WARPS, STRIDE = WARPS * KEYS, QUARTETS = DIM / 4;
// The gap before each tile stands for the cost of starting on it.
constexpr int GAP = 3 * WARPS;
// On the line. It has 32 bits wherever the shapes allow, since its divisions come before the first load.
using Place = PLACE;

__device__ inline unsigned sum_over_warp(unsigned value) { return __reduce_add_sync(ALL_LANES, value); }
__device__ inline size_t sum_over_warp(size_t value) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// A tile's softmax over some of its keys, not yet normalised.
struct Piece {
  float mixed[ROWS][DIM + 4];
  Statistics statistics[ROWS];
};

// Four columns of one of its rows.
struct Part {
  float4 mixed;
  Statistics statistics;
};

// The warps' pieces in shared memory, or the blocks' in global memory. One copy of the code joins both, since
// code that runs only once is as slow as its fetching.
struct Pieces {
  const Piece *first, *second;
  int stride, count;

  __device__ Part joined(int row, int quartet) const {
    Part sum = {{}, {LOWEST, 0}};
    const Piece *piece = first, *following = second;
#pragma unroll 1
    for (int left = count; left > 0; left -= WARPS) {
      Part parts[WARPS];
      float highest = sum.statistics.highest;
#pragma unroll
      for (int i = 0; i < WARPS; ++i, piece = following, following += stride) {
        parts[i] = {{}, {LOWEST, 0}};
        if (i < left) parts[i] = {reinterpret_cast<const float4*>(piece->mixed[row])[quartet], piece->statistics[row]};
      }
#pragma unroll
      for (const Part& part : parts) highest = fmaxf(highest, part.statistics.highest);
      Part next = {{}, {highest, 0}};
      const auto add = [&](Part part) {
        const float weight = power_of_two(part.statistics.highest - highest);
        const float4 a = next.mixed, b = part.mixed;
        next.mixed = {a.x + b.x * weight, a.y + b.y * weight, a.z + b.z * weight, a.w + b.w * weight};
        next.statistics.total += part.statistics.total * weight;
      };
      add(sum);
#pragma unroll
      for (const Part& part : parts) add(part);
      sum = next;
    }
    return sum;
  }
};

__device__ inline void write(const Batch& batch, size_t row, int quartet, Part part) {
  const auto [highest, total] = part.statistics;
  const float factor = __fdividef(batch.v_scale, total == 0 ? 1 : total);
  const float4 x = part.mixed;
  reinterpret_cast<uint2*>(batch.o)[row * QUARTETS + quartet] = {pair_of<ELEMENT>(x.x * factor, x.y * factor),
                                                                 pair_of<ELEMENT>(x.z * factor, x.w * factor)};
  if (quartet == 0) batch.lse[row] = (highest + __log2f(total * power_of_two(-HEADROOM))) * LN_2;
}

__device__ inline unsigned blocks() { return gridDim.x * gridDim.y; }
__device__ inline unsigned block_index() { return blockIdx.y * gridDim.x + blockIdx.x; }

// Rows of q that no sequence owns, as in a graph that was captured for a larger batch.
__device__ inline void clear_unowned_rows(const Batch& batch) {
  const int from = min(max(__ldg(batch.q_starts), 0), batch.tokens);
  const int owned = min(max(__ldg(batch.q_starts + batch.sequences), from), batch.tokens) - from;
  const int heads = batch.kv_heads * GROUP;
#pragma unroll 1
  for (int spare = block_index() * WARPS + threadIdx.x / 32; spare < (batch.tokens - owned) * heads; spare += blocks() * WARPS)
    if (threadIdx.x % 32 < QUARTETS) write(batch, spare + (spare < from * heads ? 0 : owned * heads), threadIdx.x % 32, {});
}

__device__ inline void prefetch(const void* tensor, size_t at = 0) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(tensor) + at));
}

// The lengths come first, then the table and the queries, and then the keys. This overlaps the first two waits.
__device__ inline void prefetch_start_of(const void* tensor, size_t bytes) {
  const size_t at = 128 * size_t(threadIdx.x * blocks() + block_index());
  if (at < bytes && threadIdx.x < 32) prefetch(tensor, at);
}

struct Tile {
  int sequence_index;
  Sequence sequence;
  int first_row, rows;
};

// This warp's part of the tile's steps from `first_step` to `end_step`.
__device__ inline void attend(const Batch& batch, Tile tile, int kv_head, int turn, int first_step, int end_step, Piece& piece) {
  Stream stream;
  const int cached = tile.sequence.length - tile.sequence.tokens;
  const int start = max(cached + tile.first_row / GROUP + 1 - batch.window, 0);
  const int end = min(cached + (tile.first_row + tile.rows - 1) / GROUP + 1, start + end_step * KEYS);
  int first = start + (first_step + turn) * KEYS, position[ROW_TILES];
  bool is_lost = false;
  const auto page_at = [&](int step_key) {
    const int key = step_key + stream.lane % KEYS;
    return key < end ? batch.entry(tile.sequence_index, tile.sequence.length, key) : 0;
  };
  const auto slot_in = [&](int page, int step_key) {
    const int key = step_key + stream.lane % KEYS;
    is_lost |= !batch.holds(page);
    return key < end && batch.holds(page) ? page * batch.page_stride + unsigned(key) % PAGE * batch.slot_stride : NO_SLOT;
  };

  const int first_page = page_at(first);
  int next_page = page_at(first + STRIDE);
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i) {
    // Spare rows repeat the last, and are not stored.
    const unsigned row = tile.first_row + min(8 * i + stream.quad, tile.rows - 1);
    position[i] = cached + row / GROUP;
    stream.load_queries(i, batch.q + 16 * (size_t(tile.sequence.first_token + row / GROUP) * batch.token_stride +
                                           size_t(kv_head * GROUP + row % GROUP) * batch.q_head_stride));
  }
  // Without it, the compiler loads the queries behind all the keys and values.
  __syncwarp();
  const size_t head_offset = 16ull * kv_head * batch.kv_head_stride;
  const char *keys = batch.k_cache + head_offset, *values = batch.v_cache + head_offset;
  unsigned slot = slot_in(first_page, first);
  stream.load_keys(keys, slot);
  stream.load_values(values, slot);
  stream.convert_queries(batch.scale * LOG2_E);
#pragma unroll 1
  for (; first < end; first += STRIDE) {
    slot = slot_in(next_page, first + STRIDE);
    next_page = page_at(first + 2 * STRIDE);
    float scores[ROW_TILES][KEYS / 4];
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) stream.score(i, scores[i]);
    stream.load_keys(keys, slot);
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) stream.weigh(i, scores[i], position[i] - first, batch.window, end - first);
    stream.mix(scores);
    stream.load_values(values, slot);
  }
  stream.store(piece.mixed, piece.statistics, tile.rows, __any_sync(ALL_LANES, is_lost));
}

// `pieces` is [shares, 2, kv_heads]: a share's piece of a tile that an earlier one started, and of one that it starts.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) paged_decode(const __grid_constant__ Batch batch, Piece* pieces) {
  extern __shared__ __align__(16) Piece of_warps[];
  const int warp = warp_index(), kv_head = blockIdx.x, share = blockIdx.y;
  const auto piece_of = [&](int owner, bool starts) { return pieces + (2 * owner + starts) * batch.kv_heads + kv_head; };
  prefetch_start_of(batch.q, 16 * (size_t(batch.tokens - 1) * batch.token_stride + size_t(batch.kv_heads * GROUP - 1) * batch.q_head_stride) + 2 * DIM);
  prefetch_start_of(batch.page_table, 4 * (size_t(batch.sequences - 1) * batch.table_stride + batch.capacity / PAGE));

  const auto tiles_of = [&](Sequence s) { return s.tokens <= batch.most_decode_tokens ? ceil_div<unsigned>(s.tokens * GROUP, ROWS) : 0; };
  const auto steps_of = [&](Sequence s) { return max(ceil_div<unsigned>(min(s.length, batch.window + s.tokens - 1), KEYS), 1); };
  const auto work_of = [&](Sequence s) { return Place(tiles_of(s)) * (GAP + steps_of(s)); };
  Place total = 0;
#pragma unroll 2
  for (int first = 0; first < batch.sequences; first += 32) total += work_of(batch[first + threadIdx.x % 32]);
  total = sum_over_warp(total);
  // Every block starts on a tile, so the line's first gap is not shared out.
  const Place shared_out = max(total, Place(GAP)) - GAP;
  // Smaller shares of a sequence would save less in reading than their pieces cost in joining.
  const Place least = max(int(__fdividef(0.5f, rsqrtf(__fdividef(shared_out, batch.sequences)))), 4);
  const Place size = max(ceil_div<Place>(shared_out, gridDim.y), least);
  const Place share_end = min(GAP + (share + 1) * size, total);
  clear_unowned_rows(batch);

  Locator<Place> locator;
#pragma unroll 1
  for (Place place = GAP + share * size; place < share_end;) {
    locator.seek(batch, place, work_of);
    const Sequence sequence = batch[locator.sequence];
    const unsigned steps = steps_of(sequence), index = tiles_of(sequence) == 1 ? 0 : (place - locator.before) / (GAP + steps);
    const Place tile_start = locator.before + Place(index) * (GAP + steps) + GAP;
    if (tile_start >= share_end) break;
    const int first_step = max(place, tile_start) - tile_start, end_step = min(share_end - tile_start, Place(steps));
    const Tile tile = {locator.sequence, sequence, int(index * ROWS), min(int(sequence.tokens * GROUP - index * ROWS), ROWS)};
    place = tile_start + steps + GAP;
    attend(batch, tile, kv_head, warp, first_step, end_step, of_warps[warp]);

    Piece* unfinished = end_step - first_step == steps ? nullptr : piece_of(share, first_step == 0);
    if (unfinished) {
      // A line that is not in L2 would be fetched from memory in the middle of the joining.
      if (128 * threadIdx.x < sizeof(Piece) + 128) prefetch(unfinished, min(128 * threadIdx.x, unsigned(sizeof(Piece) - 1)));
      if (threadIdx.x == THREADS - 1) prefetch(batch.counters + share * batch.kv_heads + kv_head);
    }
    const int first_share = (tile_start - GAP) / size, count = (tile_start - GAP + steps - 1) / size + 1 - first_share;
    Pieces from = {of_warps, of_warps + 1, 1, WARPS};
    __syncthreads();
    // First the warps' pieces, and then, in the last block to arrive, the blocks'.
#pragma unroll 1
    while (true) {
#pragma unroll 1
      for (unsigned item = threadIdx.x; item < tile.rows * QUARTETS; item += THREADS) {
        const int row = item / QUARTETS, quartet = item % QUARTETS;
        const Part part = from.joined(row, quartet);
        if (!unfinished) {
          write(batch, batch.output_row(sequence.first_token, kv_head, tile.first_row + row), quartet, part);
        } else {
          reinterpret_cast<float4*>(unfinished->mixed[row])[quartet] = part.mixed;
          if (quartet == 0) unfinished->statistics[row] = part.statistics;
        }
      }
      __syncthreads();
      unsigned* counter = batch.counters + first_share * batch.kv_heads + kv_head;
      if (!unfinished || !__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count))) break;
      from = {piece_of(first_share, true), piece_of(first_share + 1, false), 2 * batch.kv_heads, count};
      unfinished = nullptr;
    }
  }
}
