// Multiplies a warp's decoded chunk by the staged columns. Lane 4g + t holds unit t of the tile's
// rows g and g + 8.
//
// The int8 matrix instruction adds over t, which would mix parts of different scales. So its eight
// columns are two columns of x for each t, zero outside that t's values. Each lane then gets back
// the sums of its own parts, and no scale or code ever has to cross between lanes.
#include "staging.cuh"

__device__ inline void add_products(int (&sums)[4], const unsigned* upper, const unsigned* lower,
                                    const unsigned* x) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(x[0]), "r"(x[1]));
}

// One part of two columns, as the matrix instruction takes it. Only the lanes with g / 2 = t ever
// load, so the others keep their zeros for nothing.
struct Diagonal {
  unsigned codes[8] = {};

  __device__ void load(const unsigned* from) {
    if (threadIdx.x % 32 / 8 != threadIdx.x % 4) return;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(from + i);
      codes[i] = four.x, codes[i + 1] = four.y, codes[i + 2] = four.z, codes[i + 3] = four.w;
    }
  }
};

// A tile's results. Lane 4g + t has row g + 8(t % 2), of column t / 2 in each pair.
template <int PAIRS> struct Results {
  float of[PAIRS];

  __device__ void store(const Target* targets, int tile, int rows) const {
    const int row = tile * TILE_ROWS + threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8;
    if (row >= rows) return;
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) targets[2 * pair + threadIdx.x % 4 / 2].store(row, of[pair]);
  }
};

template <int COLUMNS> class Totals {
 public:
  static constexpr int PAIRS = (COLUMNS + 1) / 2;

  // `parts` counts those from this lane's unit to the end of the row. The rest hold stale bytes.
  __device__ void add(const Unit (&units)[2], const Tables& tables, const Activations* x, int parts) {
#pragma unroll
    for (int n = 0; n < UNIT_PARTS; ++n) {
      const Decoded rows[] = {FORMAT(units[0], n, tables), FORMAT(units[1], n, tables)};
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
        const Activations& own = x[pair * UNIT_PARTS + n];
        if (COLUMNS == 1) add_one(rows, own, n < parts);
        else add_pair(rows, own, n < parts, pair, diagonals[(n * PAIRS + pair) % DIAGONALS]);
      }
    }
  }

  // over_four_lanes, but each lane gives away what another will keep: three shuffles for four sums.
  // It leaves the totals at zero.
  __device__ Results<PAIRS> take() {
    const auto swapped = [](float even, float odd, int bit) {
      const bool is_odd = threadIdx.x & bit;
      return __fadd_rn(is_odd ? odd : even, __shfl_xor_sync(~0u, is_odd ? even : odd, bit));
    };
    Results<PAIRS> results;
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      float (&own)[4] = totals[pair];
      results.of[pair] = swapped(swapped(own[0], own[2], 1), swapped(own[1], own[3], 1), 2);
      own[0] = own[1] = own[2] = own[3] = 0;
    }
    return results;
  }

 private:
  // The upper row's two columns, and then the lower row's.
  float totals[PAIRS][4] = {};
  // They take turns, so that a load need not wait for the last product.
  static constexpr int DIAGONALS = 4;
  Diagonal diagonals[DIAGONALS];

  __device__ static void add_to(float& total, float sum, float d, bool counts) {
    const float more = __fmaf_rn(sum, d, total);
    total = counts ? more : total;
  }

  // For one column, plain dot products take fewer cycles.
  __device__ void add_one(const Decoded (&rows)[2], const Activations& x, bool counts) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) add_to(totals[0][2 * i], product(rows[i], x.codes[t][0]), x.d[t][0], counts);
  }

  __device__ void add_pair(const Decoded (&rows)[2], const Activations& x, bool counts, int pair,
                           Diagonal& diagonal) {
    const int t = threadIdx.x % 4;
    diagonal.load(x.codes[t][threadIdx.x / 4 % 2]);
    int sums[4][SCALES];
#pragma unroll
    for (int s = 0; s < SCALES; ++s) {
      int four[] = {SUM_START, SUM_START, SUM_START, SUM_START};
      // These are all 0, but keep the start in four registers instead of being set for each product.
      four[0] += threadIdx.y, four[1] -= threadIdx.y, four[2] += threadIdx.z, four[3] -= threadIdx.z;
#pragma unroll
      for (int i = s * 8 / SCALES; i < (s + 1) * 8 / SCALES; i += 2)
        add_products(four, rows[0].codes + i, rows[1].codes + i, diagonal.codes + i);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i][s] = four[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      add_to(totals[pair][i], scaled(sums[i], rows[i / 2].scales), x.d[t][i % 2], counts);
  }
};
