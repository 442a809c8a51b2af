// The totals of eight columns, for a format whose codes are plain nibbles: a word for each octet of
// values. Lane 4g + t decodes octet t of every part of rows g and g + 8, so one mma
// serves all the columns. With a total for each unit, the order of the sum is that of DiagonalTotals.
#include "diagonal_totals.cuh"

class DenseTotals {
 public:
  static constexpr int RESULTS = 4;
  __device__ static int row_of(int result) { return threadIdx.x % 32 / 4 + result / 2 * 8; }
  __device__ static int column_of(int result) { return threadIdx.x % 4 * 2 + result % 2; }

  // A unit read t words late has octet t where the decoder looks for the first. Only that octet is
  // used, and only the scales of the lane's own unit, so the compiler drops the other loads.
  __device__ void read(const Byte* upper, unsigned) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const Byte* at = upper + lower * 8 * PITCH;
      own[lower].read_shared<4>(at, 0);
#pragma unroll
      for (int u = 0; u < CHUNK_UNITS; ++u)
        late[u][lower].read_shared<4, UNIT_BYTES - 12>(at + (u - t / 2) * UNIT_BYTES + t * 4, 0);
    }
  }

  __device__ void add(int n, const Tables& tables, const StagedColumns<8>::Group* groups, int parts) {
    const int t = threadIdx.x % 4, g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int u = 0; u < CHUNK_UNITS; ++u) {
      const uint2 octet = reinterpret_cast<const uint2*>(&groups[g / 4][n].codes[u][t % 2][g % 4])[t / 2];
      const unsigned codes[] = {octet.x, octet.y};
      Decoded rows[] = {FORMAT(late[u][0], n, tables), FORMAT(late[u][1], n, tables)};
      int sums[4];
      start_sums(sums);
#pragma unroll
      for (int i = 0; i < Decoded::TERMS; ++i) add_products(sums, rows[0].term(i), rows[1].term(i), codes);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        rows[lower].scales[0] = __shfl_sync(~0u, FORMAT(own[lower], n, tables).scales[0], 2 * u, 4);
#pragma unroll
        for (int second = 0; second < 2; ++second) {
          const int i = 2 * lower + second, sum[SCALES] = {sums[i]};
          const float d = *groups[t / 2][n].fields(u, t % 2 * 2 + second);
          totals[u][i].add(n, rows[lower], sum, d, counts(n, parts - u * UNIT_PARTS));
        }
      }
    }
  }

  __device__ Results<RESULTS> take() {
    Results<RESULTS> results;
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) {
      results.of[i] = __fadd_rn(totals[0][i].all, totals[1][i].all);
      totals[0][i] = totals[1][i] = {};
    }
    return results;
  }

 private:
  Unit own[2], late[CHUNK_UNITS][2] = {};
  Total totals[CHUNK_UNITS][RESULTS];
};
