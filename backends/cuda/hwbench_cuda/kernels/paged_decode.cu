// paged_attention for sequences with few queries, in one launch that shares the work out by itself.
//
// A step is one tile of ROWS packed queries meeting KEYS keys. All steps are laid in a line, tile after tile and
// sequence after sequence, which is cut into equal shares. A block has one share of one kv head, and its warps
// take the steps in turns. Where a cut goes through a tile, each block stores its piece, and the last to
// finish joins them in their order, so the bits repeat.

#include "decode_stream.cuh"

constexpr int THREADS = 32 * WARPS, STRIDE = WARPS * KEYS, QUARTETS = DIM / 4;
// What starting on a tile costs, in steps, and the fewest steps that are worth a block.
constexpr int STARTING_STEPS = 3 * WARPS, LEAST_STEPS = WARPS;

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

template <int AT_ONCE, class Source> __device__ inline Part joined(int count, Source part_at) {
  Part sum = {{}, {LOWEST, 0}};
  const auto add = [&](Part part, float fade, float weight) {
    const float4 a = sum.mixed, b = part.mixed;
    sum.mixed = {a.x * fade + b.x * weight, a.y * fade + b.y * weight, a.z * fade + b.z * weight, a.w * fade + b.w * weight};
    sum.statistics.total = sum.statistics.total * fade + part.statistics.total * weight;
  };
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE) {
    Part parts[AT_ONCE];
    float highest = sum.statistics.highest;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) parts[i] = part_at(min(first + i, count - 1));
#pragma unroll
    for (const Part& part : parts) highest = fmaxf(highest, part.statistics.highest);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (first + i < count) add(parts[i], i ? 1 : power_of_two(sum.statistics.highest - highest), power_of_two(parts[i].statistics.highest - highest));
    sum.statistics.highest = highest;
  }
  return sum;
}

__device__ inline void write(const Batch& batch, size_t row, int quartet, Part part) {
  const auto [highest, total] = part.statistics;
  const float factor = __fdividef(batch.v_scale, total == 0 ? 1 : total);
  const float4 x = part.mixed;
  reinterpret_cast<uint2*>(batch.o)[row * QUARTETS + quartet] = {pair_of<ELEMENT>(x.x * factor, x.y * factor),
                                                                 pair_of<ELEMENT>(x.z * factor, x.w * factor)};
  if (quartet == 0) batch.lse[row] = (highest + __log2f(total * power_of_two(-HEADROOM))) * LN_2;
}

// Rows of q that no sequence owns, as in a graph that was captured for a larger batch.
__device__ inline void clear_unowned_rows(const Batch& batch) {
  const int from = min(max(__ldg(batch.q_starts), 0), batch.tokens);
  const int owned = min(max(__ldg(batch.q_starts + batch.sequences), from), batch.tokens) - from;
  const int heads = batch.kv_heads * GROUP;
#pragma unroll 1
  for (int spare = blockIdx.x * WARPS + threadIdx.x / 32; spare < (batch.tokens - owned) * heads; spare += gridDim.x * WARPS)
    if (threadIdx.x % 32 < QUARTETS) write(batch, spare + (spare < from * heads ? 0 : owned * heads), threadIdx.x % 32, {});
}

// The lengths, the table and the keys are read one after another. This overlaps the first two.
__device__ inline void prefetch_start_of(const void* tensor, size_t bytes) {
  const size_t at = 128 * size_t(threadIdx.x * gridDim.x + blockIdx.x);
  if (at < bytes && threadIdx.x < 32) asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(tensor) + at));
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
  const int warp = warp_index(), share = blockIdx.x / batch.kv_heads, kv_head = blockIdx.x % batch.kv_heads;
  prefetch_start_of(batch.page_table, 4 * (size_t(batch.sequences - 1) * batch.table_stride + batch.capacity / PAGE));

  const auto tiles_of = [&](Sequence s) { return s.tokens <= batch.most_decode_tokens ? ceil_div(s.tokens * GROUP, ROWS) : 0; };
  const auto steps_of = [&](Sequence s) { return ceil_div(min(s.length, batch.window + s.tokens - 1), KEYS) + STARTING_STEPS; };
  const auto work_of = [&](Sequence s) { return (long long)tiles_of(s) * steps_of(s); };
  long long total = 0;
#pragma unroll 2
  for (int first = 0; first < batch.sequences; first += 32) total += work_of(batch[first + threadIdx.x % 32]);
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) total += __shfl_xor_sync(ALL_LANES, total, bit);
  const long long size = max(ceil_div<long long>(total, gridDim.x / batch.kv_heads), (long long)LEAST_STEPS);
  const long long share_end = min((share + 1) * size, total);

  Locator locator;
#pragma unroll 1
  for (long long place = share * size; place < share_end;) {
    locator.seek(batch, place, work_of);
    const Sequence sequence = batch[locator.sequence];
    const int steps = steps_of(sequence), index = (place - locator.before) / steps;
    const long long tile_start = locator.before + (long long)index * steps;
    const int first_step = place - tile_start, end_step = min(share_end - tile_start, (long long)steps);
    const Tile tile = {locator.sequence, sequence, index * ROWS, min(sequence.tokens * GROUP - index * ROWS, ROWS)};
    place = tile_start + end_step;
    attend(batch, tile, kv_head, warp, first_step, end_step, of_warps[warp]);
    __syncthreads();

    const auto for_each_part = [&](auto visit) {
#pragma unroll 1
      for (int item = threadIdx.x; item < tile.rows * QUARTETS; item += THREADS) visit(item / QUARTETS, item % QUARTETS);
    };
    const auto piece_of = [&](int owner, bool starts) { return pieces + (2 * owner + starts) * batch.kv_heads + kv_head; };
    const auto finish = [&](int row, int quartet, Part part) {
      write(batch, batch.output_row(sequence.first_token, kv_head, tile.first_row + row), quartet, part);
    };
    const bool is_whole = end_step - first_step == steps;
    for_each_part([&](int row, int quartet) {
      const Part part = joined<WARPS>(WARPS, [&](int turn) {
        const Piece& piece = of_warps[turn];
        return Part{reinterpret_cast<const float4*>(piece.mixed[row])[quartet], piece.statistics[row]};
      });
      if (is_whole) return finish(row, quartet, part);
      Piece* piece = piece_of(share, first_step == 0);
      reinterpret_cast<float4*>(piece->mixed[row])[quartet] = part.mixed;
      if (quartet == 0) piece->statistics[row] = part.statistics;
    });
    __syncthreads();
    if (is_whole) continue;

    const int first_share = tile_start / size, count = (tile_start + steps - 1) / size + 1 - first_share;
    unsigned* counter = batch.counters + first_share * batch.kv_heads + kv_head;
    if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count))) continue;
    for_each_part([&](int row, int quartet) {
      finish(row, quartet, joined<16>(count, [&](int i) {
        const Piece* piece = piece_of(first_share + i, i == 0);
        const float2 statistics = __ldcg(reinterpret_cast<const float2*>(&piece->statistics[row]));
        return Part{__ldcg(reinterpret_cast<const float4*>(piece->mixed[row]) + quartet), {statistics.x, statistics.y}};
      }));
    });
  }
  clear_unowned_rows(batch);
}
