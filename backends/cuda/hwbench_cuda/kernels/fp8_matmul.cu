// scaled_matmul for many rows, on wgmma. A block stays on its SM and takes tile after tile of c.
//
// The tensor cores keep few bits of an FP8 sum, and the scales change along k. So the sum of each 128 products is
// scaled and added in float32, and while one warpgroup does that, another multiplies. In a CLUSTER of two, the blocks
// have the same rows of a, and each loads half of them for both.

#include "hopper.cuh"
#include "scales.cuh"

// A warpgroup has BANDS bands of 64 rows. c is stored in strips of 32 columns, each of which has one of b's scales.
constexpr int ROWS = 64 * BANDS * GROUPS, WARPS = 4 * GROUPS, STRIPS = COLUMNS / 32;
constexpr int B_SCALES = BY_BLOCK && COLUMNS != SCALE_BLOCK ? STRIPS : 1;
// Scales are loaded for this many steps at once, which are a row's 32-byte sector.
constexpr int SCALED_STEPS = 8;
// Tiles go in swathes of this many rows of them, so that a wave shares operands in L2.
constexpr int SWATHE = 16;

struct Shared {
  char a[STAGES][ROWS * ROW_BYTES], b[STAGES][COLUMNS * ROW_BYTES];
  uint4 c[WARPS][BANDS][STRIPS][16][4];
  float scales[2][ROWS + 8][SCALED_STEPS];  // a's, and then b's
  Ring<STAGES> ring;
  Ring<2> scale_ring;
};

// Calls visit(top, left) for this block's tiles.
template <class Visit> __device__ inline void for_each_tile(int m, int n, Visit visit) {
  const int down = ceil_div(m, ROWS), across = ceil_div(n, CLUSTER * COLUMNS);
#pragma unroll 1
  for (int turn = blockIdx.x / CLUSTER; turn < down * across; turn += gridDim.x / CLUSTER) {
    const int first = turn / (SWATHE * across) * SWATHE, within = turn - first * across, height = min(down - first, SWATHE);
    visit((first + within % height) * ROWS, (within / height * CLUSTER + blockIdx.x % CLUSTER) * COLUMNS);
  }
}

__device__ inline void load_operands(const TensorMap& a, const TensorMap& b, int m, int n, int steps, Shared& shared) {
  const int half = blockIdx.x % 2 * ROWS / 2;
  Cursor<STAGES> at;
  for_each_tile(m, n, [&](int top, int left) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      Barrier& filled = shared.ring.await_room(at);
      // TMA is slow to fill rows with zeros, so a's box has at most m.
      filled.arrive_expecting(((CLUSTER == 1 ? min(m, ROWS) : ROWS) + COLUMNS) * ROW_BYTES);
      if (CLUSTER == 1) load_box(shared.a[at.stage], a, filled, step * ROW_BYTES, top);
      else multicast_box(shared.a[at.stage] + half * ROW_BYTES, a, filled, step * ROW_BYTES, top + half);
      load_box(shared.b[at.stage], b, filled, step * ROW_BYTES, left);
    }
  });
  // The other block still arrives at these barriers, so this one must not end yet.
  for (int stage = 0; stage < STAGES && CLUSTER > 1; ++stage, at.advance()) shared.ring.await_room(at);
}

// a's scales keep their order, and come four at a time where they can: scattered words would take
// shared memory's time from wgmma.
__device__ inline void load_scales(Scales a, Scales b, int m, int n, int steps, Shared& shared) {
  const int lane = threadIdx.x % 32;
  const bool in_fours = a.step_stride == 1 && (steps | a.row_stride | reinterpret_cast<size_t>(a.first) / 4) % 4 == 0;
  Cursor<2> at;
  for_each_tile(m, n, [&](int top, int left) {
#pragma unroll 1
    for (int first = 0; first < steps; first += SCALED_STEPS, at.advance()) {
      Barrier& filled = shared.scale_ring.await_room(at);
      float* to = shared.scales[at.stage][0];
      const int width = in_fours ? 4 : 1;
#pragma unroll 1
      for (int i = width * lane; i < min(m - top, ROWS) * SCALED_STEPS; i += 32 * width) {
        const float* from = a.at(top + i / SCALED_STEPS, min(first + i % SCALED_STEPS, steps - width));
        if (in_fours) fetch_16(to + i, from);
        else fetch_word(to + i, from);
      }
#pragma unroll 1
      for (int i = lane; i < B_SCALES * SCALED_STEPS; i += 32)
        fetch_word(to + ROWS * SCALED_STEPS + i, b.at(min(left + i / SCALED_STEPS * 32, n - 1) / SCALE_BLOCK, min(first + i % SCALED_STEPS, steps - 1)));
      filled.arrive_after_fetches();
    }
  });
  await_all();
}

// TMA takes the tile away while the next is multiplied, and leaves out what lies outside c.
__device__ inline void write(const float (&totals)[BANDS][COLUMNS / 2], Scales a_scales, Scales b_scales, const TensorMap& c, int top, int left, int m, int n, int warp, Shared& shared) {
  const unsigned lane = threadIdx.x % 32;
  // Scales that do not change along k wait until here.
  float of_a[2 * BANDS];
#pragma unroll
  for (int i = 0; i < 2 * BANDS; ++i) of_a[i] = BY_BLOCK ? 1 : __ldg(a_scales.at(min(top + i / 2 * 64 + i % 2 * 8 + int(lane) / 4, m - 1), 0));
  if (lane == 0) await_stores();
  __syncwarp();
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
    float of_b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) of_b[i] = BY_BLOCK ? 1 : __ldg(b_scales.at(min(left + column + i / 2 * 8 + int(lane) % 4 * 2 + i % 2, n - 1), 0));
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const float* part = totals[band] + column / 2;
      const auto pair = [&](int i) {
        const float of_row = of_a[2 * band + i % 2];
        return pair_of<BF16>(part[2 * i] * of_row * of_b[i / 2 * 2], part[2 * i + 1] * of_row * of_b[i / 2 * 2 + 1]);
      };
      // Rows of 64 bytes are swizzled in pairs.
      store_matrices(&shared.c[warp][band][column / 32][lane % 16][(column / 8 % 4 + lane / 16) ^ lane / 2 % 4], {pair(0), pair(1), pair(2), pair(3)});
    }
  }
  fence_async_proxy();
  __syncwarp();
  if (lane) return;
#pragma unroll
  for (int i = 0; i < BANDS * STRIPS; ++i) store_box(shared.c[warp][i / STRIPS][i % STRIPS], c, left + i % STRIPS * 32, top + i / STRIPS * 64);
}

// Of a thread's rows, and of the tile's strips.
struct StepScales {
  float of_a[2 * BANDS], of_b[B_SCALES];
};

__device__ inline void multiply(Scales a_scales, Scales b_scales, const TensorMap& c, int m, int n, int steps, int warp, Shared& shared) {
  const int lane = threadIdx.x % 32, first_row = warp / 4 * 64 * BANDS + warp % 4 * 16;
  Cursor<STAGES> at;
  Cursor<2> scales_at;
  const unsigned first_a = descriptor(shared.a[0] + warp / 4 * 64 * BANDS * ROW_BYTES), first_b = descriptor(shared.b[0]);
  float sums[COLUMNS / 2];
  for_each_tile(m, n, [&](int top, int left) {
    float totals[BANDS][COLUMNS / 2] = {};
#pragma unroll 1
    for (int first = 0; first < steps; first += SCALED_STEPS, scales_at.advance()) {
      if (BY_BLOCK) shared.scale_ring.await_contents(scales_at);
      const auto scales_of = [&](int step) {
        StepScales found;
        const auto scale = [&](int row) { return BY_BLOCK ? shared.scales[scales_at.stage][row][step] : 1; };
#pragma unroll
        for (int i = 0; i < 2 * BANDS; ++i) found.of_a[i] = scale(first_row + i / 2 * 64 + i % 2 * 8 + lane / 4);
#pragma unroll
        for (int i = 0; i < B_SCALES; ++i) found.of_b[i] = scale(ROWS + i);
        return found;
      };
      StepScales scales = scales_of(0);
      const int count = min(steps - first, SCALED_STEPS);
#pragma unroll
      for (int step = 0; step < SCALED_STEPS; ++step, at.advance()) {
        if (step == count) break;
        const unsigned a = first_a + at.stage * (ROWS * ROW_BYTES / 16), b = first_b + at.stage * (COLUMNS * ROW_BYTES / 16);
        shared.ring.await_contents(at);
#pragma unroll
        for (int band = 0; band < BANDS; ++band) {
          pin(sums);
          start_products();
#pragma unroll
          for (int i = 0; i < 4; ++i) product(sums, descriptor_at(a + (64 * band * ROW_BYTES + 32 * i) / 16), descriptor_at(b + 2 * i), i > 0);
          commit_products();
          float factors[2 * B_SCALES];
#pragma unroll
          for (int i = 0; i < 2 * B_SCALES; ++i) factors[i] = scales.of_a[2 * band + i % 2] * scales.of_b[i / 2];
          if (BY_BLOCK) pin(factors);
          // A step ahead, since shared memory is slow to answer while wgmma reads it.
          if (band == BANDS - 1 && step + 1 < SCALED_STEPS) scales = scales_of(step + 1);
          await_products<0>();
          pin(sums);
          if (band == BANDS - 1 && CLUSTER == 1) shared.ring.release(at);
          if (band == BANDS - 1 && CLUSTER > 1 && lane < CLUSTER) shared.ring.emptied[at.stage].arrive_in(lane);
#pragma unroll
          for (int i = 0; i < COLUMNS / 2; ++i) totals[band][i] += sums[i] * factors[(B_SCALES > 1) * (i / 16) * 2 + i / 2 % 2];
        }
      }
      if (BY_BLOCK) shared.scale_ring.release(scales_at);
    }
    write(totals, a_scales, b_scales, c, top + first_row, left, m, n, warp, shared);
  });
  if (lane == 0) await_stores();
}

extern "C" __global__ void
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
__launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
fp8_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap c,
           Scales a_scales, Scales b_scales, int m, int n, int k) {
  Shared& shared = shared_as<Shared>();
  const int warp = warp_index(), steps = ceil_div(k, ROW_BYTES);
  if (threadIdx.x == 32 * WARPS) {
    prefetch(a), prefetch(b), prefetch(c);
    shared.ring.open(1, CLUSTER * WARPS);
    shared.scale_ring.open(32, WARPS);
  }
  __syncthreads();
  if (CLUSTER > 1) join_cluster(), await_cluster();
  if (warp >= WARPS) {
    keep_registers<40>();
    if (threadIdx.x == 32 * WARPS) load_operands(a, b, m, n, steps, shared);
    if (BY_BLOCK && warp == WARPS + 1) load_scales(a_scales, b_scales, m, n, steps, shared);
  } else {
    take_registers<232>();
    multiply(a_scales, b_scales, c, m, n, steps, warp, shared);
  }
}
