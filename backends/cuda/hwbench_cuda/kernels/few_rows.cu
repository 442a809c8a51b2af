// w4a16_matmul for up to 32 rows of x, as cᵀ = weights · xᵀ on mma.sync.
//
// A block has TILES tiles of 16 weight rows, and its warps take the steps of 128 along k in turns. So a block reads x
// once, and its warps meet only to add up. Each warp fills a ring of DEPTH steps for itself. With the length of a row
// known, nearly all addresses are constant offsets from one. RAGGED says that the last block is not full.

#include "async_copies.cuh"
#include "nibbles.cuh"

using Scale = FORMAT::Scale;
constexpr int TOKEN_TILES = TOKENS / 8, COLUMNS = 16 * TILES, STEP_BYTES = 64, STEPS = ceil_div(ROW_BYTES, STEP_BYTES);
constexpr int ROW_SCALES = ROW_BYTES / FORMAT::GROUP_BYTES;
constexpr bool SCALES_SUMS = FORMAT::GROUP_BYTES == STEP_BYTES;

// A lane has chunk `place` of a weight row, and the four chunks of x that it meets.
struct Stage {
  uint4 x[TOKENS][16], weights[COLUMNS][4];
};

union OfWarp {
  Stage stages[DEPTH];
  float totals[TOKENS][COLUMNS + 4];
};

// Where a chunk of x lies, so that the eight lanes that read together have different banks.
__device__ inline int spread(unsigned token, unsigned chunk) { return chunk ^ (chunk / 8 + token % 2 * 2); }

// One step of the first `rows` rows. Past a row's end it gives zeros. The other rows reach only sums that are not stored.
template <int LENGTH, int ROWS, int CHUNKS> __device__ inline void fetch(uint4 (&to)[ROWS][CHUNKS], const char* from, int rows, int step) {
  const int own = threadIdx.x % 32 / CHUNKS, chunk = threadIdx.x % CHUNKS, byte = 16 * (step * CHUNKS + chunk);
  constexpr bool HAS_TAIL = LENGTH % (16 * CHUNKS);
  from += (HAS_TAIL ? min(byte, LENGTH - 16) : byte) + own * LENGTH;
  uint4* first = &to[own][CHUNKS == 16 ? spread(own, chunk) : chunk];
#pragma unroll
  for (int row = 0; row < ROWS; row += 32 / CHUNKS) {
    if (!HAS_TAIL) fetch_16(first + row * CHUNKS, from + row * LENGTH, row + own < rows);
    else if (row + own < rows) fetch_16_or_zeros(first + row * CHUNKS, from + row * LENGTH, byte < LENGTH);
  }
}

// Of rows `quad`, quad + 8 and so on.
struct StepScales {
  Scale of_rows[2 * TILES];
};

__device__ inline StepScales scales_of(const Scale* scales, int left, int n, int step) {
  const int row = left + threadIdx.x % 32 / 4, group = SCALES_SUMS ? step : 4 * step + threadIdx.x % 4;
  StepScales found = {};
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i)
    if (group < ROW_SCALES && (!RAGGED || row + 8 * i < n)) found.of_rows[i] = __ldg(scales + (size_t(row) * ROW_SCALES + group) + 8 * i * ROW_SCALES);
  return found;
}

__device__ inline void add_tile(float (&totals)[TOKEN_TILES][4], const uint4 (&rows)[2], const Scale* scales, const uint4 (&x)[TOKEN_TILES][4]) {
  float sums[TOKEN_TILES][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4 upper = FORMAT::octet(word_of(rows[0], i), scales[0]), lower = FORMAT::octet(word_of(rows[1], i), scales[1]);
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      float(&to)[4] = SCALES_SUMS ? sums[t] : totals[t];
      mma<ELEMENT>(to, {upper.x, lower.x, upper.y, lower.y}, {x[t][i].x, x[t][i].y});
      mma<ELEMENT>(to, {upper.z, lower.z, upper.w, lower.w}, {x[t][i].z, x[t][i].w});
    }
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 2 * SCALES_SUMS; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4] * widened<ELEMENT>(scales[i / 2 % 2]);
}

__device__ inline void add_up_warps(const OfWarp* of_warps, unsigned short* c, int m, int n, int left) {
#pragma unroll 1
  for (int item = threadIdx.x; item < m * (COLUMNS / 4); item += 32 * WARPS) {
    const int token = item / (COLUMNS / 4), column = item % (COLUMNS / 4) * 4;
    float total[4] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float4 part = *reinterpret_cast<const float4*>(&of_warps[warp].totals[token][column]);
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    unsigned short* to = c + size_t(token) * n + left + column;
    if (n % 4 == 0 && left + column < n) {
      *reinterpret_cast<uint2*>(to) = {pair_of<ELEMENT>(total[0], total[1]), pair_of<ELEMENT>(total[2], total[3])};
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (left + column + i < n) to[i] = pair_of<ELEMENT>(total[i], 0);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 8 / WARPS)
few_rows(const char* x, const char* weights, const Scale* all_scales, unsigned short* c, int m, int n) {
  extern __shared__ __align__(16) OfWarp of_warps[];
  static_assert(sizeof(OfWarp) * WARPS <= SHARED_BYTES);
  const int warp = warp_index(), quad = threadIdx.x % 32 / 4, place = threadIdx.x % 4, left = blockIdx.x * COLUMNS;
  OfWarp& own = of_warps[warp];
  const auto fill = [&](Stage& stage, int step) {
    if (step < STEPS) {
      fetch<ROW_BYTES>(stage.weights, weights + size_t(left) * ROW_BYTES, RAGGED ? n - left : 2 * COLUMNS, step);
      fetch<4 * ROW_BYTES>(stage.x, x, m, step);
    }
    close_batch();
  };
  fill(own.stages[0], warp);
  StepScales next = scales_of(all_scales, left, n, warp);
#pragma unroll 1
  for (int i = 1; i < DEPTH; ++i) fill(own.stages[i], warp + i * WARPS);

  float totals[TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = warp, at = 0; step < STEPS; step += WARPS, at = at + 1 == DEPTH ? 0 : at + 1) {
    Stage& stage = own.stages[at];
    await<DEPTH - 1>();
    __syncwarp();
    const StepScales scales = next;
    next = scales_of(all_scales, left, n, step + WARPS);
    uint4 octets[TOKEN_TILES][4], rows[TILES][2];
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) octets[i / 4][i % 4] = stage.x[i / 4 * 8 + quad][spread(quad, 4 * place + i % 4)];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) rows[i / 2][i % 2] = stage.weights[8 * i + quad][place];
    __syncwarp();
    fill(stage, step + DEPTH * WARPS);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) octets[i / 4][i % 4] = paired_like_nibbles(octets[i / 4][i % 4]);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) add_tile(totals[tile], rows[tile], scales.of_rows + 2 * tile, octets);
  }

#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i)
      own.totals[i / 4 * 8 + 2 * place + i % 2][16 * tile + quad + i / 2 % 2 * 8] = totals[tile][i / 4][i % 4];
  __syncthreads();
  add_up_warps(of_warps, c, m, n, left);
}
