// scaled_matmul, and w4a16_matmul in int4, for up to TOKENS rows of x a block.
//
// Each of GROUPS warpgroups has one band, and a step is 128 bytes of each weight row. The SPLIT blocks of a cluster
// have the same bands and share out the steps, so that a narrow product still fills the chip.

#include "weights_first.cuh"

// A step of int4 is two groups of 128 values, which take four panels of x.
constexpr int PANELS = IS_INT4 ? 4 : 1, PANEL_BYTES = TOKENS * ROW_BYTES;

struct Shared {
  char weights[STAGES][GROUPS][BAND_BYTES], x[STAGES][PANELS][PANEL_BYTES];
  float scales[STAGES][IS_INT4 ? 4 : TOKENS + 4];  // the tokens', and then the bands'
  float4 sent[SPLIT > 1 ? WARPS / SPLIT * (SPLIT - 1) * TOKENS * 4 : 1];
  Ring<STAGES> ring;
  Barrier received;
};

struct Piece {
  int top, left, first_step, end_step;
};

// TMA is slow to fill rows with zeros, so x's box has at most m. The other rows reach only columns that are not stored.
__device__ inline void load_operands(const TensorMap& x, const TensorMap& weights, int m, Piece piece, Shared& shared) {
  Cursor<STAGES> at;
#pragma unroll 1
  for (int step = piece.first_step; step < piece.end_step; ++step, at.advance()) {
    Barrier& filled = shared.ring.await_room(at);
    filled.arrive_expecting(GROUPS * BAND_BYTES + PANELS * min(m, TOKENS) * ROW_BYTES);
    load_box(shared.weights[at.stage], weights, filled, step * ROW_BYTES, piece.left);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) load_box(shared.x[at.stage][panel], x, filled, (step * PANELS + panel) * ROW_BYTES, piece.top);
  }
}

constexpr int SCALE_LOADERS = IS_INT4 ? 0 : 64;
static_assert(TOKENS <= 64);

__device__ inline void load_scales(Scales of_x, Scales of_weights, int m, int n, Piece piece, Shared& shared) {
  const int thread = threadIdx.x % 64;
  Cursor<STAGES> at;
#pragma unroll 1
  for (int step = piece.first_step; step < piece.end_step; ++step, at.advance()) {
    Barrier& filled = shared.ring.await_room(at);
    float* to = shared.scales[at.stage] + thread;
    if (thread < min(m - piece.top, TOKENS)) fetch_word(to, of_x.at(piece.top + thread, step));
    if (BY_BLOCK && thread < GROUPS) fetch_word(to + TOKENS, of_weights.at(min(piece.left + 64 * thread, n - 1) / SCALE_BLOCK, step));
    filled.arrive_after_fetches();
  }
  await_all();
}

#if IS_INT4

// wgmma reads x itself, so k must keep its order: a lane needs byte `place` of every word. With that byte in both
// halves of a register, one mask leaves its nibbles as subnormals, which one fma turns into (code − 8) / 64.
// In float16 that is (code − 8) / 512.
constexpr float LEVEL_UNIT = ELEMENT == F16 ? 512 : 64;

// Chunks of a row that are decoded together, while the last ones' products run.
constexpr int BATCH = 2;

struct Levels {
  // As plain constants, these would be made anew for each use.
  const unsigned selector = __shfl_sync(ALL_LANES, threadIdx.x % 32 * 0x101, threadIdx.x % 4) & 0x303;
  const unsigned factors = __shfl_sync(ALL_LANES, (ELEMENT == F16 ? 0x68007800 : 0x7d007f00) + threadIdx.x % 32, 0);

  __device__ unsigned operator()(unsigned word) const {
    return fused<ELEMENT>(__byte_perm(word, 0, selector) & 0x00f0000f, factors, ELEMENT == F16 ? 0xa400a400 : 0xbe00be00);
  }
};

__device__ inline void accumulate(Totals& totals, Scales scales, int n, int groups, Piece piece, int warp, Shared& shared) {
  const int lane = threadIdx.x % 32, row = warp % 4 * 16 + lane / 4, first_row = piece.left + 16 * warp + lane / 4;
  const Levels levels;
  const unsigned short* of_rows[2];
  unsigned short next[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) of_rows[i] = reinterpret_cast<const unsigned short*>(scales.first) + size_t(min(first_row + 8 * i, n - 1)) * groups + 2 * piece.first_step;
  const auto load_factors = [&](int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) next[i] = 2 * step + i / 2 < groups ? __ldg(of_rows[i % 2] + i / 2) : 0;
    of_rows[0] += 2, of_rows[1] += 2;
  };
  load_factors(piece.first_step);
  Cursor<STAGES> at;
  Totals sums[2];
#pragma unroll 1
  for (int step = piece.first_step; step < piece.end_step; ++step, at.advance()) {
    shared.ring.await_contents(at);
    const char* band = shared.weights[at.stage][warp / 4];
    const auto x = descriptor(shared.x[at.stage]);
    float factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = widened<ELEMENT>(next[i]);
    load_factors(step + 1);
#pragma unroll
    for (int first = 0; first < 8; first += BATCH) {
      uint4 operands[2 * BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const uint4* chunk = reinterpret_cast<const uint4*>(band + swizzled(row, first + i));
        const uint4 upper = chunk[0], lower = chunk[8 * ROW_BYTES / 16];
        operands[2 * i] = {levels(upper.x), levels(lower.x), levels(upper.y), levels(lower.y)};
        operands[2 * i + 1] = {levels(upper.z), levels(lower.z), levels(upper.w), levels(lower.w)};
      }
      pin(operands);
      start_products();
#pragma unroll
      for (int i = 0; i < 2 * BATCH; ++i) {
        const int slice = 2 * first + i;
        product(sums[slice / 8], operands[i], moved(x, slice / 4 * PANEL_BYTES + slice % 4 * 32), slice % 8 > 0);
      }
      commit_products();
    }
    await_products<0>();
    pin(sums[0]), pin(sums[1]);
    shared.ring.release(at);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) totals[i] = totals[i] + sums[0][i] * factors[i / 2 % 2] + sums[1][i] * factors[2 + i / 2 % 2];
  }
#pragma unroll
  for (float& total : totals) total *= LEVEL_UNIT;
}

#else

__device__ inline void accumulate(Totals& totals, Scales scales, int n, int, Piece piece, int warp, Shared& shared) {
  Cursor<STAGES> at;
  Totals sums;
#pragma unroll 1
  for (int step = piece.first_step; step < piece.end_step; ++step, at.advance()) {
    const auto weights = descriptor(shared.weights[at.stage][warp / 4]), x = descriptor(shared.x[at.stage]);
    shared.ring.await_contents(at);
    pin(sums);
    start_products();
#pragma unroll
    for (int i = 0; i < 4; ++i) product(sums, moved(weights, 32 * i), moved(x, 32 * i), i > 0);
    commit_products();
    await_products<0>();
    pin(sums);
    add_scaled(totals, sums, shared.scales[at.stage], BY_BLOCK ? shared.scales[at.stage][TOKENS + warp / 4] : 1);
    shared.ring.release(at);
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 2 * !BY_BLOCK; ++i)
    totals[i] *= __ldg(scales.at(min(piece.left + 16 * warp + int(threadIdx.x) % 32 / 4 + i / 2 % 2 * 8, n - 1), 0));
}

#endif

// The totals of warp w are added up by block w % SPLIT, in a fixed order. It tells whether they are now here.
// A block has received all that is sent to it before it ends, so none writes to a finished one.
__device__ inline bool gathered(Totals& totals, int warp, Shared& shared) {
  if constexpr (SPLIT > 1) {
    const int rank = blockIdx.x % SPLIT, owner = warp % SPLIT;
    float4* inbox = shared.sent + warp / SPLIT * (SPLIT - 1) * TOKENS * 4 + threadIdx.x % 32;
    await_cluster();
    if (rank != owner) {
#pragma unroll
      for (int i = 0; i < TOKENS / 8; ++i)
        send(owner, inbox + (rank - (rank > owner)) * TOKENS * 4 + 32 * i, {totals[4 * i], totals[4 * i + 1], totals[4 * i + 2], totals[4 * i + 3]}, shared.received);
      return false;
    }
    shared.received.wait(0);
#pragma unroll
    for (int i = 0; i < (SPLIT - 1) * TOKENS / 8; ++i) {
      const float4 part = inbox[32 * i];
      float* own = totals + 4 * (i % (TOKENS / 8));
      own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
    }
  }
  return true;
}

extern "C" __global__ void
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
__launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
some_rows(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights, Scales x_scales, Scales weight_scales,
          char* c, int m, int n, int row_bytes) {
  Shared& shared = shared_as<Shared>();
  const int warp = warp_index(), steps = ceil_div(row_bytes, ROW_BYTES), down = ceil_div(m, TOKENS);
  const int tile = blockIdx.x / SPLIT, rank = blockIdx.x % SPLIT;
  const Piece piece = {tile % down * TOKENS, tile / down * 64 * GROUPS, steps * rank / SPLIT, steps * (rank + 1) / SPLIT};
  if (threadIdx.x == 32 * WARPS) {
    prefetch(weights), prefetch(x);
    if (SPLIT > 1) shared.received.expect_arrivals(1);
    shared.ring.open(1 + SCALE_LOADERS, WARPS);
    if (SPLIT > 1) shared.received.arrive_expecting(sizeof(shared.sent));
  }
  __syncthreads();
  if (SPLIT > 1) join_cluster();
  if (warp >= WARPS) {
    keep_registers<GROUPS == 3 ? 32 : 40>();
    if (threadIdx.x == 32 * WARPS) load_operands(x, weights, m, piece, shared);
    if (!IS_INT4 && warp >= WARPS + 2) load_scales(x_scales, weight_scales, m, n, piece, shared);
  } else {
    take_registers<GROUPS == 3 ? 160 : 232>();
    Totals totals = {};
    accumulate(totals, weight_scales, n, row_bytes / 64, piece, warp, shared);
    if (gathered(totals, warp, shared))
      write_band<ELEMENT>(c, n, piece.left + 16 * warp, m - piece.top, [&](int token) { return piece.top + token; }, totals);
  }
}
