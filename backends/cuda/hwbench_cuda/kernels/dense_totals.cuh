// The totals of eight columns, for a format whose codes are plain nibbles: a word for each octet of
// values. Lane 4g + t decodes octet t of every part of rows g and g + 8, so one matrix instruction
// serves all the columns. With a total for each unit, the order of the sum is that of DiagonalTotals.
#include "totals.cuh"

class DenseTotals {
 public:
  static constexpr int PAIRS = 4, RESULTS = 4;
  __device__ static int row_of(int result) { return threadIdx.x % 32 / 4 + result / 2 * 8; }
  __device__ static int column_of(int result) { return 2 * pair_of(threadIdx.x % 4) + result % 2; }

  // A unit read t words late has octet t where the decoder looks for the first. Only that octet is
  // used, and only the scales of the lane's own unit, so the compiler drops the other loads.
  __device__ void read(const Byte* row, int lower) {
    const int t = threadIdx.x % 4;
    own[lower].read_shared<4>(row + t * UNIT_BYTES);
#pragma unroll
    for (int u = 0; u < CHUNK_UNITS; ++u) late[u][lower].read_shared<4>(row + u * UNIT_BYTES + t * 4);
  }

  __device__ void add(int n, const Tables& tables, const Pair* x, int parts) {
    const int t = threadIdx.x % 4, g = threadIdx.x % 32 / 4;
    const Activations& given = x[pair_of(g / 2)].parts[n];
    const Activations& taken = x[pair_of(t)].parts[n];
#pragma unroll
    for (int u = 0; u < CHUNK_UNITS; ++u) {
      const uint2 both = reinterpret_cast<const uint2*>(given.codes[u][g % 2])[t];
      const unsigned codes[] = {both.x, both.y};
      int sums[4];
      start_sums(sums);
      add_products(sums, FORMAT(late[u][0], n, tables).codes, FORMAT(late[u][1], n, tables).codes, codes);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float scales[SCALES] = {__shfl_sync(~0u, FORMAT(own[lower], n, tables).scales[0], u, 4)};
#pragma unroll
        for (int second = 0; second < 2; ++second) {
          const int i = 2 * lower + second, sum[SCALES] = {sums[i]};
          add_to(totals[u][i], scaled(sum, scales), taken.d[u][second], u * UNIT_PARTS + n < parts);
        }
      }
    }
  }

  __device__ Results<RESULTS> take() {
    Results<RESULTS> results;
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) {
      results.of[i] = __fadd_rn(__fadd_rn(totals[0][i], totals[1][i]), __fadd_rn(totals[2][i], totals[3][i]));
      totals[0][i] = totals[1][i] = totals[2][i] = totals[3][i] = 0;
    }
    return results;
  }

 private:
  Unit own[2], late[CHUNK_UNITS][2];
  float totals[CHUNK_UNITS][RESULTS] = {};

  // In this order, the pairs that half a warp reads lie in different banks.
  __device__ static int pair_of(int place) { return place % 2 * 2 + place / 2; }
};
