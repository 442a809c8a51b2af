// The totals for any format. Lane 4g + t decodes unit t of the tile's rows g and g + 8.
//
// The int8 matrix instruction adds over t, which would mix parts of different scales. So its eight
// columns are two columns of x for each t, zero outside that t's values. Each lane then gets back
// the sums of its own parts, and no scale or code ever has to cross between lanes.
#include "totals.cuh"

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

template <int COLUMNS> class DiagonalTotals {
 public:
  static constexpr int PAIRS = (COLUMNS + 1) / 2, RESULTS = PAIRS;
  __device__ static int row_of(int) { return threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8; }
  __device__ static int column_of(int result) { return 2 * result + threadIdx.x % 4 / 2; }

  __device__ void read(const Byte* row, int lower) {
    units[lower].read_shared<ALIGNMENT>(row + threadIdx.x % 4 * UNIT_BYTES);
  }

  __device__ void add(int n, const Tables& tables, const Pair* x, int parts) {
    const Decoded rows[] = {FORMAT(units[0], n, tables), FORMAT(units[1], n, tables)};
    const bool counts = n < parts - int(threadIdx.x % 4) * UNIT_PARTS;
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      if (COLUMNS == 1) add_one(rows, x[pair].parts[n], counts);
      else add_pair(rows, x[pair].parts[n], counts, pair, diagonals[(n * PAIRS + pair) % DIAGONALS]);
    }
  }

  // over_four_lanes, but each lane gives away what another will keep: three shuffles for four sums.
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
  Unit units[2];
  // The upper row's two columns, and then the lower row's.
  float totals[PAIRS][4] = {};
  // They take turns, so that a load need not wait for the last product.
  static constexpr int DIAGONALS = 4;
  Diagonal diagonals[DIAGONALS];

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
      int four[4];
      start_sums(four);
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
