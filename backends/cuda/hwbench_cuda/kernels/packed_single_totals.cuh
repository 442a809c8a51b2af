// The totals of one column in a packed format, where scaling the sums would cost more than decoding.
//
// The mma's eight columns are here the halves of four parts, each zero outside its own values. After four
// instructions, lane 4g + t has the two sums of part t in rows g and g + 8, and it alone scales those.
#include "packed_totals.cuh"

template <> class Totals<1> {
 public:
  static constexpr int RESULTS = 1;
  __device__ static int row_of(int) { return threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8; }
  // Two lanes end with each result, and there is no column 1 to store.
  __device__ static int column_of(int) { return threadIdx.x % 4 / 2; }

  __device__ void add_chunk(const Byte* upper, const Byte* lower, const StagedColumns<1>::Group* groups, int parts) {
    const int t = threadIdx.x % 4, g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int u = 0; u < CHUNK_UNITS; ++u) {
      const SharedUnit<ALIGNMENT> units[] = {{upper, u * UNIT_BYTES, t}, {lower, u * UNIT_BYTES, t}};
#pragma unroll
      for (int first = 0; first < UNIT_PARTS; first += 4) {
        const unsigned own = reinterpret_cast<const unsigned*>(groups[0][first + g / 2].codes[u])[2 * t + g % 2];
        int sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const unsigned x[] = {g == 2 * i ? own : 0, g == 2 * i + 1 ? own : 0};
          add_products(sums, FORMAT(units[0], first + i).codes, FORMAT(units[1], first + i).codes, x);
        }
        const int n = first + t;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          int halves[SUMS] = {};
#pragma unroll
          for (int half = 0; half < 2; ++half) halves[half % SUMS] += sums[2 * row + half];
          totals[u][row].add(first == 0, first > 0, FORMAT(units[row], n), halves, groups[0][n].fields(u, 0),
                             counts(n, parts - u * UNIT_PARTS));
        }
      }
    }
  }

  __device__ Results<1> take() {
    float all[CHUNK_UNITS];
#pragma unroll
    for (int u = 0; u < CHUNK_UNITS; ++u) {
      // Each lane gives away one of its rows.
      const float upper = totals[u][0].all, lower = totals[u][1].all;
      const bool keeps_lower = threadIdx.x % 2;
      all[u] = __fadd_rn(keeps_lower ? lower : upper, __shfl_xor_sync(~0u, keeps_lower ? upper : lower, 1));
      all[u] = __fadd_rn(all[u], __shfl_xor_sync(~0u, all[u], 2));
      totals[u][0] = totals[u][1] = {};
    }
    return {{__fadd_rn(all[0], all[1])}};
  }

 private:
  Total totals[CHUNK_UNITS][2];
};
