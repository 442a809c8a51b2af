// One warp's online softmax over a run of keys, which go from the cache straight into registers.
//
// A step is KEYS keys. The order of head_dim is free in q·k, and so is that of the output's columns until they are
// stored. So every lane loads whole 16-byte chunks, and nothing passes through shared memory:
//   scores[rows × keys] = q · kᵀ      a lane has the chunks `place`, place + 4, ... of key `quad`
//   mixedᵀ[dims × rows] = vᵀ · pᵀ     a lane has the chunks `quad`, quad + 8, ... of the four keys that it has scores of
// As soon as a step's keys or values are used, the next step's are loaded into the same registers.

#include "paged_batch.cuh"

// Hopper turns two FP8 values into float16 with one instruction, and into bfloat16 with several.
constexpr Type OPERAND = CACHE == E4M3 ? F16 : ELEMENT;
constexpr int ITEM_BYTES = CACHE == E4M3 ? 1 : 2, HEAD_BYTES = DIM * ITEM_BYTES, ROW_TILES = ROWS / 8;
constexpr int KEY_CHUNKS = HEAD_BYTES / 64, CHUNK_OCTETS = 2 / ITEM_BYTES;
constexpr int VALUE_BYTES = HEAD_BYTES < 128 ? 8 : 16, VALUE_CHUNKS = HEAD_BYTES / 8 / VALUE_BYTES;
constexpr int CHUNK_PAIRS = VALUE_BYTES / ITEM_BYTES / 2;
// float16 has little range, so probabilities are moved to its top by this power of two.
constexpr float HEADROOM = OPERAND == F16 ? 14 : 0;
constexpr unsigned NO_SLOT = ~0u;

// A row's softmax so far, in base 2.
struct alignas(8) Statistics {
  float highest, total;
};

struct Stream {
  const int lane = threadIdx.x % 32, quad = lane / 4, place = lane % 4;
  uint4 queries[ROW_TILES][DIM / 32], keys[KEYS / 8][KEY_CHUNKS] = {}, values[KEYS / 4][VALUE_CHUNKS];
  float factor[ROW_TILES], mixed[ROW_TILES][DIM / 16][4] = {};
  Statistics statistics[ROW_TILES];

  __device__ void load_queries(int tile, const char* row) {
#pragma unroll
    for (int i = 0; i < DIM / 32; ++i)
      queries[tile][i] = reinterpret_cast<const uint4*>(row)[(i / CHUNK_OCTETS * 4 + place) * CHUNK_OCTETS + i % CHUNK_OCTETS];
    statistics[tile] = {LOWEST, 0};
  }

  // bfloat16 queries become float16 in a unit of their row's own, a power of two, so that they are not rounded.
  __device__ void convert_queries(float scale) {
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      factor[tile] = scale;
      if constexpr (OPERAND != ELEMENT) {
        unsigned all = 0;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) all = __vmaxu2(all, word_of(queries[tile][i / 4], i % 4) & 0x7f807f80);
        const float power = max_over_lanes<1, 4>(fmaxf(fmaxf(bf16_values(all).x, bf16_values(all).y), 0x1p-100f));
        const float inverse = __fdividef(0x1p12f, power * 0.25f);
        const auto convert = [&](unsigned pair) { return pair_of<F16>(bf16_values(pair).x * inverse, bf16_values(pair).y * inverse); };
#pragma unroll
        for (uint4& octet : queries[tile]) octet = {convert(octet.x), convert(octet.y), convert(octet.z), convert(octet.w)};
        factor[tile] *= power * 0x1p-14f;
      }
    }
  }

  // Lane i has the `slot` of the step's key i. An unused slot may hold NaN, so it is not read.
  __device__ void load_keys(const char* head, unsigned slot) {
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) {
      const unsigned at = __shfl_sync(ALL_LANES, slot, 8 * i + quad);
#pragma unroll
      for (int chunk = 0; chunk < KEY_CHUNKS; ++chunk)
        keys[i][chunk] = stream(head + 16 * place + 16ull * at + 64 * chunk, at != NO_SLOT, keys[i][chunk]);
    }
  }

  __device__ void load_values(const char* head, unsigned slot) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const unsigned at = __shfl_sync(ALL_LANES, slot, key_of(i));
#pragma unroll
      for (int chunk = 0; chunk < VALUE_CHUNKS; ++chunk)
        values[i][chunk] = stream<VALUE_BYTES>(head + VALUE_BYTES * quad + 16ull * at + 8 * VALUE_BYTES * chunk, at != NO_SLOT);
    }
  }

  // Of a lane's score i, within the step.
  __device__ int key_of(int i) const { return i / 2 * 8 + 2 * place + i % 2; }

  // An mma has 16 rows and a tile only 8. The spare ones hold the same queries' next four dims, so a product is
  // right in one half of its rows, and the queries take half the registers.
  __device__ void score(int tile, float (&scores)[KEYS / 4]) const {
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) {
      float upper[4] = {}, lower[4] = {};
#pragma unroll
      for (int octet = 0; octet < DIM / 32; ++octet) {
        const uint4 chunk = keys[i][octet / CHUNK_OCTETS], q = queries[tile][octet];
        uint2 first = {chunk.x, chunk.y}, second = {chunk.z, chunk.w};
        if constexpr (CACHE == E4M3) first = as_f16(word_of(chunk, octet % 2 * 2)), second = as_f16(word_of(chunk, octet % 2 * 2 + 1));
        mma<OPERAND>(upper, {q.x, q.z, q.y, q.w}, first);
        mma<OPERAND>(lower, {q.x, q.z, q.y, q.w}, second);
      }
      scores[2 * i] = (upper[0] + lower[2]) * factor[tile], scores[2 * i + 1] = (upper[1] + lower[3]) * factor[tile];
    }
  }

  // `behind` is how far the step's first key is behind this lane's query.
  __device__ void weigh(int tile, float (&scores)[KEYS / 4], int behind, int window, int keys_left) {
    float highest = statistics[tile].highest;
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      if (unsigned(behind - key_of(i)) >= unsigned(window) || key_of(i) >= keys_left) scores[i] = -INFINITE;
      highest = fmaxf(highest, scores[i]);
    }
    if (__any_sync(ALL_LANES, highest > statistics[tile].highest)) {
      highest = max_over_lanes<1, 4>(highest);
      const float fade = power_of_two(statistics[tile].highest - highest);
      statistics[tile] = {highest, statistics[tile].total * fade};
      const float fades[2] = {__shfl_sync(ALL_LANES, fade, 8 * place), __shfl_sync(ALL_LANES, fade, 8 * place + 4)};
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) mixed[tile][i / 4][i % 4] *= fades[i % 2];
    }
#pragma unroll
    for (float& score : scores) statistics[tile].total += score = power_of_two(score - highest + HEADROOM);
  }

  __device__ void mix(const float (&weights)[ROW_TILES][KEYS / 4]) {
#pragma unroll
    for (int first = 0; first < KEYS / 4; first += 4)
#pragma unroll
      for (int pair = 0; pair < DIM / 16; ++pair) {
        const uint2 early = by_dim(first, pair), late = by_dim(first + 2, pair);
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile) {
          const float* p = weights[tile] + first;
          mma<OPERAND>(mixed[tile][pair], {early.x, early.y, late.x, late.y}, {pair_of<OPERAND>(p[0], p[1]), pair_of<OPERAND>(p[2], p[3])});
        }
      }
  }

  // Two dims of this lane's keys i and i + 1, as a word for each dim.
  __device__ uint2 by_dim(int i, int pair) const {
    const int chunk = pair / CHUNK_PAIRS, word = pair % CHUNK_PAIRS * ITEM_BYTES / 2;
    const unsigned one = word_of(values[i][chunk], word), other = word_of(values[i + 1][chunk], word);
    if constexpr (CACHE == E4M3) return as_f16(__byte_perm(one, other, pair % 2 ? 0x7362 : 0x5140));
    return {__byte_perm(one, other, 0x5410), __byte_perm(one, other, 0x7632)};
  }

  template <int PITCH> __device__ void store(float (*rows)[PITCH], Statistics* of_rows, int count, bool is_lost) const {
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      const float total = sum_over_lanes<1, 4>(statistics[tile].total);
      if (place == 0) of_rows[8 * tile + quad] = {statistics[tile].highest, is_lost ? NOT_A_NUMBER : total};
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int row = 8 * tile + 2 * place + odd;
        if (row >= count) continue;
#pragma unroll
        for (int pair = 0; pair < DIM / 16; pair += 2) {
          const float *a = mixed[tile][pair] + odd, *b = mixed[tile][pair + 1] + odd;
          const int dim = 2 * ((pair / CHUNK_PAIRS * 8 + quad) * CHUNK_PAIRS + pair % CHUNK_PAIRS);
          *reinterpret_cast<float4*>(&rows[row][dim]) = {a[0], a[2], b[0], b[2]};
        }
      }
    }
  }
};
