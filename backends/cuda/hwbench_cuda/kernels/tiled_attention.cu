// Attention's forward pass on wgmma, for dense tensors and for the sequences of a paged batch that are prefilled.
//
// A block stays on its SM and takes tile after tile of 128 packed queries. Each of two warpgroups has 64 of them.
// In a step it starts this step's q·kᵀ and the last step's p·v, and takes the softmax while the second runs. The
// two take turns at the tensor cores, as in FlashAttention-3. The steps run on from one tile into the next, so a
// tile's output is written while the tensor cores work.

#include "attention_tiles.cuh"

// A row's shift is raised only when a score passes it by this much, in base 2. Most steps then rescale nothing.
constexpr float SLACK = 4;

// What a thread has of its two rows' softmax, in base 2.
struct Statistics {
  float shift[2] = {LOWEST, LOWEST}, total[2] = {};
};

struct Destination {
  int first_token, kv_head, rows;
};

struct Warpgroup {
  const Batch& batch;
  Shared& shared;
  const int warp, lane = threadIdx.x % 32;

  uint4 queries[DIM / 16], weights[KEYS / 16];
  float scores[KEYS / 2], mixed[DIM / 2], fades[2];
  bool fades_matter, has_mixed;
  Statistics statistics;
  Destination destination;
  int behind, steps;  // how far the step's first key is behind the tile's first query, and the steps left
  Cursor<STAGES> keys_at, values_at;
  Cursor<1> tile_at;

  __device__ int row_of(int half) const { return 16 * warp + lane / 4 + 8 * half; }
  __device__ void await_turn() const { sync_at(1 + warp / 4, 2 * WARPGROUP); }
  __device__ void pass_turn() const { arrive_at(2 - warp / 4, 2 * WARPGROUP); }

  __device__ __forceinline__ bool take_tile() {
    shared.tile_ring.await_contents(tile_at);
    const Tile& tile = shared.tile;
    steps = uniform(tile.steps);
    if (!steps) return false;
    destination = {tile.first_token + (PARTS > 1) * tile.part * batch.tokens, tile.kv_head, tile.tokens * GROUP};
    behind = uniform(tile.position - tile.first_key), statistics = {};
    const unsigned first = not_hoisted(shared_address(shared.queries[0] + swizzled(16 * warp + lane % 16, lane / 16)));
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(queries[i].x), "=r"(queries[i].y), "=r"(queries[i].z), "=r"(queries[i].w)
                   : "r"((first ^ i % 4 * 32) + i / 4 * ROWS * ROW_BYTES) : "memory");
    shared.tile_ring.release(tile_at);
    tile_at.advance();
    return true;
  }

  __device__ __forceinline__ void start_scores() {
    shared.key_ring.await_contents(keys_at);
    const auto keys = descriptor(shared.keys[keys_at.stage]);
    await_turn();
    start_products();
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) times_keys(scores, queries[i], moved(keys, i / 4 * PANEL_BYTES + i % 4 * 32), i > 0);
    commit_products();
  }

  __device__ __forceinline__ void start_mixing() {
    shared.value_ring.await_contents(values_at);
    const auto values = descriptor(shared.values[values_at.stage], PANEL_BYTES);
    pin(mixed);
    start_products();
#pragma unroll
    for (int i = 0; i < KEYS / 16; ++i) times_values(mixed, weights[i], moved(values, 16 * i * ROW_BYTES), i > 0 || has_mixed);
    commit_products();
  }

  __device__ __forceinline__ void finish_mixing() {
    await_products<0>();
    pin(mixed);
    shared.value_ring.release(values_at);
    values_at.advance();
  }

  __device__ __forceinline__ void mask() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int newest = behind + (CAUSAL ? row_of(half) / GROUP : 0) - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        const int key = i / 2 * 8 + i % 2;
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = (WINDOWED ? unsigned(newest - key) < unsigned(batch.window) : key <= newest) ? score : -INFINITE;
      }
    }
  }

  // Once the scores have come. It leaves their exponentials in their place.
  __device__ __forceinline__ void softmax() {
    pin(scores);
    shared.key_ring.release(keys_at);
    keys_at.advance();
    if (behind < KEYS - 1 || (WINDOWED && behind + TILE_TOKENS > batch.window)) mask();
    behind -= KEYS, --steps;

    const float scale = batch.scale * LOG2_E;
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < KEYS / 2; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
    const float own[2] = {fmaxf(highest[0], highest[1]) * scale, fmaxf(highest[2], highest[3]) * scale};
    fades_matter = __any_sync(ALL_LANES, own[0] > statistics.shift[0] + SLACK || own[1] > statistics.shift[1] + SLACK);
    if (fades_matter) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Each row decides for itself, or its bits would depend on its neighbours, which may be another sequence's.
        const float reached = max_over_lanes<1, 4>(own[half]), shift = reached > statistics.shift[half] + SLACK ? reached : statistics.shift[half];
        statistics.total[half] *= fades[half] = power_of_two(statistics.shift[half] - shift);
        statistics.shift[half] = shift;
      }
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      statistics.total[i / 2 % 2] += scores[i] = power_of_two(scores[i] * scale - statistics.shift[i / 2 % 2]);
    pin(scores);
  }

  // A result's registers are already laid out as those of a left operand.
  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int i = 0; i < KEYS / 16; ++i) {
      const auto pair = [&](int at) { return pair_of<ELEMENT>(scores[8 * i + at], scores[8 * i + at + 1]); };
      weights[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  __device__ __forceinline__ void step() {
    start_scores();
    start_mixing();
    pass_turn();
    await_products<1>();
    softmax();
    finish_mixing();
    round_weights();
  }

  __device__ __forceinline__ void write(Destination to, Statistics final) {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_over_lanes<1, 4>(final.total[half]);
      factor[half] = __fdividef(1, total == 0 ? 1 : total);
      if (PAGED && lane % 4 == 0 && row_of(half) < to.rows)
        batch.lse[batch.output_row(to.first_token, to.kv_head, row_of(half))] = (final.shift[half] + __log2f(total)) * LN_2;
    }
    // Through a scratch tile, so that the stores are runs of 128 bytes.
    char* scratch = shared.scratch[warp];
    uint4* o = reinterpret_cast<uint4*>(batch.o) + batch.output_row(to.first_token, to.kv_head, 0) * (DIM / 8);
    const unsigned own = not_hoisted(lane);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        unsigned pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int at = 32 * panel + 8 * i + 2 * j;
          pairs[j] = pair_of<ELEMENT>(mixed[at] * factor[j % 2], mixed[at + 1] * factor[j % 2]);
        }
        store_matrices(scratch + swizzled(own % 16, 2 * i + own / 16), {pairs[0], pairs[1], pairs[2], pairs[3]});
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < 16; first += 4) {
        const uint4 words = *reinterpret_cast<const uint4*>(scratch + swizzled(first + own / 8, own % 8));
        const unsigned row = 16 * warp + first + own / 8;
        if (row < to.rows) o[(row / GROUP * batch.kv_heads * GROUP + row % GROUP) * (DIM / 8) + 8 * panel + own % 8] = words;
      }
    }
  }

  __device__ __forceinline__ void run() {
    if (!take_tile()) return;
    if (warp >= 4) pass_turn();
    start_scores();
    pass_turn();
    await_products<0>();
    softmax();
    round_weights();
    while (true) {
#pragma unroll 1
      for (has_mixed = false; steps; has_mixed = true) {
        step();
        if (fades_matter) {
#pragma unroll
          for (int i = 0; i < DIM / 2; ++i) mixed[i] *= fades[i / 2 % 2];
        }
      }
      const Destination to = destination;
      const Statistics final = statistics;
      if (!take_tile()) break;
      step();
      write(to, final);
    }
    if (warp < 4) await_turn();
    start_mixing();
    finish_mixing();
    write(destination, statistics);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
tiled_attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                const __grid_constant__ Batch batch) {
  Shared& shared = shared_as<Shared>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch(q), prefetch(k), prefetch(v);
    shared.key_ring.open(1, MULTIPLYING_WARPS);
    shared.value_ring.open(1, MULTIPLYING_WARPS);
    shared.tile_ring.open(1, MULTIPLYING_WARPS + 2);
  }
  __syncthreads();
  if (warp >= MULTIPLYING_WARPS) {
    keep_registers<40>();
    if (warp == MULTIPLYING_WARPS) claim_tiles(batch, q, shared);
    if (warp == MULTIPLYING_WARPS + 1) load_tiles<true>(batch, k, shared);
    if (warp == MULTIPLYING_WARPS + 2) load_tiles<false>(batch, v, shared);
  } else {
    take_registers<232>();
    Warpgroup{batch, shared, warp}.run();
  }
}
