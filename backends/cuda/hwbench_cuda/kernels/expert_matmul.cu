// Either product of an expert layer, on wgmma.
//
// A block stays on its SM and takes pieces: a run of one expert's entries by COLUMNS outputs. TMA brings the weights,
// and cp.async gathers the entries' rows. A warpgroup has BANDS bands of outputs, or the gate and up of one band.

#include "expert_runs.cuh"
#include "weights_first.cuh"

constexpr bool IS_FP8 = ELEMENT == E4M3;
constexpr int COLUMNS = 64 * GROUPS * (IS_DOWN ? BANDS : 1);
static_assert(IS_DOWN || (BANDS == 2 && COLUMNS == SCALE_BLOCK));

struct Shared {
  char weights[STAGES][GROUPS * BANDS][BAND_BYTES], x[STAGES][TOKENS * ROW_BYTES];
  float scales[STAGES][IS_FP8 ? TOKENS + 4 : 4];  // the tokens', and then the bands'
  float largest[IS_FP8 && !IS_DOWN ? TOKENS : 1][WARPS];
  Ring<STAGES> ring;
};

// The first product reads x by token and writes by place in `order`. The second reads by place and writes by entry.
struct Problem {
  const char* x;
  Scales x_scales, weight_scales;
  char* out;
  float* out_scales;
  const int* order;
  const Run* runs;
  int width, row_bytes, top_k;

  __device__ int steps() const { return ceil_div(row_bytes, ROW_BYTES); }

  // Calls visit(run, left).
  template <class Visit> __device__ void for_each_piece(Visit visit) const {
    const int across = ceil_div(width, COLUMNS), pieces = __ldg(&runs->count) * across;
#pragma unroll 1
    for (int piece = blockIdx.x; piece < pieces; piece += gridDim.x) visit(runs[1 + piece / across], piece % across * COLUMNS);
  }

  // In the matrices of all experts, one above another.
  __device__ int first_row(Run run, int left, int band) const {
    if (!IS_DOWN) return (2 * run.expert + band % 2) * width + left + 64 * (band / 2);
    return run.expert * width + left + 64 * band;
  }

  __device__ int source_row(int place) const { return IS_DOWN ? place : __ldg(order + place) / top_k; }
};

// Rows past the run's end are not loaded. What lies there reaches only columns that are not stored.
__device__ inline void load(const Problem& problem, const TensorMap& weights, Shared& shared) {
  constexpr int AT_ONCE = WARPGROUP / 8, COPIES = ceil_div(TOKENS, AT_ONCE);
  static_assert(!IS_FP8 || TOKENS <= WARPGROUP);
  const int thread = threadIdx.x % WARPGROUP, chunk = threadIdx.x % 8, own = thread / 8;
  // One lane of a warp brings each band, and its scale.
  const int band = thread / 32;
  const bool has_band = thread % 32 == 0 && band < GROUPS * BANDS;
  Cursor<STAGES> at;
  problem.for_each_piece([&](Run run, int left) {
    const auto row_at = [&](int i) { return problem.source_row(run.first + min(i, run.count - 1)); };
    const char* rows[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) rows[i] = problem.x + size_t(row_at(own + AT_ONCE * i)) * problem.row_bytes;
    const int first_row = problem.first_row(run, left, band), last_row = problem.first_row(run, problem.width - 1, !IS_DOWN);
    const float *x_scale = problem.x_scales.at(row_at(thread), 0), *weight_scale = problem.weight_scales.at(min(first_row, last_row) / SCALE_BLOCK, 0);
#pragma unroll 1
    for (int first = 0; first < problem.row_bytes; first += ROW_BYTES, at.advance()) {
      Barrier& filled = shared.ring.await_room(at);
      if (has_band) {
        filled.arrive_expecting(BAND_BYTES);
        load_box(shared.weights[at.stage][band], weights, filled, first, first_row);
      }
      const unsigned along = min(first + 16 * chunk, problem.row_bytes - 16);
      char* to = shared.x[at.stage] + swizzled(own, chunk);
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        if (own + AT_ONCE * i < run.count) fetch_16_or_zeros(to + AT_ONCE * i * ROW_BYTES, rows[i] + along, along == first + 16 * chunk);
      if constexpr (IS_FP8) {
        if (thread < TOKENS) fetch_word(&shared.scales[at.stage][thread], x_scale);
        if (has_band) fetch_word(&shared.scales[at.stage][TOKENS + band], weight_scale);
        x_scale += problem.x_scales.step_stride, weight_scale += problem.weight_scales.step_stride;
      }
      filled.arrive_after_fetches();
    }
  });
  await_all();
}

__device__ inline void accumulate(Totals (&totals)[BANDS], int steps, int group, Cursor<STAGES>& at, Shared& shared) {
  Totals sums[IS_FP8 ? BANDS : 1];
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    const auto weights = descriptor(shared.weights[at.stage][group * BANDS]), x = descriptor(shared.x[at.stage]);
    shared.ring.await_contents(at);
    fence_async_proxy();
    start_products();
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
      for (int band = 0; band < BANDS; ++band)
        product(IS_FP8 ? sums[band] : totals[band], moved(weights, band * BAND_BYTES + 32 * i), moved(x, 32 * i), !IS_FP8 || i > 0);
    commit_products();
    await_products<0>();
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      pin(IS_FP8 ? sums[band] : totals[band]);
      if constexpr (IS_FP8) add_scaled(totals[band], sums[band], shared.scales[at.stage], shared.scales[at.stage][TOKENS + group * BANDS + band]);
    }
    shared.ring.release(at);
  }
}

// The block's columns are one group of quantize_fp8.
__device__ inline void write_fp8(const Problem& problem, Run run, int left, int warp, const Totals& totals, Shared& shared) {
  const int lane = threadIdx.x % 32;
  sync_at(1, 32 * WARPS);
#pragma unroll
  for (int pair = 0; pair < TOKENS / 4; ++pair) {
    const int i = pair / 2 * 4 + pair % 2;
    const float largest = max_over_lanes<4, 32>(fmaxf(fabsf(totals[i]), fabsf(totals[i + 2])));
    if (lane < 4) shared.largest[token_of(i)][warp] = largest;
  }
  sync_at(1, 32 * WARPS);
#pragma unroll
  for (int pair = 0; pair < TOKENS / 4; ++pair) {
    const int i = pair / 2 * 4 + pair % 2;
    const float scale = max_over_lanes<4, 32>(shared.largest[token_of(i)][lane / 4]) * (1 / LARGEST_CODE);
    const float divisor = scale > 0 ? scale : 1;
    const unsigned codes = pair_of<E4M3>(__fdividef(totals[i], divisor), __fdividef(totals[i + 2], divisor));
    if (token_of(i) >= run.count) continue;
    const size_t first = size_t(run.first + token_of(i)) * problem.width + left;
    problem.out[first + 16 * warp + lane / 4] = codes, problem.out[first + 16 * warp + lane / 4 + 8] = codes >> 8;
    if (threadIdx.x < 4) problem.out_scales[first / SCALE_BLOCK] = scale;
  }
}

__device__ inline void multiply(const Problem& problem, int warp, Shared& shared) {
  Cursor<STAGES> at;
  problem.for_each_piece([&](Run run, int left) {
    Totals totals[BANDS] = {};
    accumulate(totals, problem.steps(), warp / 4, at, shared);
    if constexpr (IS_DOWN) {
      const auto entry_of = [&](int token) { return __ldg(problem.order + run.first + token); };
#pragma unroll
      for (int band = 0; band < BANDS; ++band)
        write_band<BF16>(problem.out, problem.width, left + 64 * (warp / 4 * BANDS + band) + warp % 4 * 16, run.count, entry_of, totals[band]);
    } else {
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) totals[0][i] = swiglu(totals[0][i], totals[BANDS - 1][i]);
      if constexpr (IS_FP8) write_fp8(problem, run, left, warp, totals[0], shared);
      else write_band<BF16>(problem.out, problem.width, left + 16 * warp, run.count, [&](int token) { return run.first + token; }, totals[0]);
    }
  });
}

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
expert_matmul(const __grid_constant__ TensorMap weights, const char* x, Scales x_scales, Scales weight_scales, char* out,
              float* out_scales, const int* order, const Run* runs, int width, int row_bytes, int top_k) {
  Shared& shared = shared_as<Shared>();
  const Problem problem = {x, x_scales, weight_scales, out, out_scales, order, runs, width, row_bytes, top_k};
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch(weights);
    shared.ring.open(WARPGROUP + GROUPS * BANDS, WARPS);
  }
  __syncthreads();
  if (warp >= WARPS) {
    keep_registers<72>();
    load(problem, weights, shared);
  } else {
    take_registers<216>();
    multiply(problem, warp, shared);
  }
}
