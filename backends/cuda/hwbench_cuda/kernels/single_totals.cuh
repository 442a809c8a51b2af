// The totals of one column, for which plain dot products take fewer cycles than an mma.
// Lane 4g + t decodes both sides of unit t / 2, in the tile's row g, or row g + 8 if t is odd.
#include "totals.cuh"

class SingleTotals {
 public:
  static constexpr int RESULTS = 1;
  __device__ static int row_of(int) { return threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8; }
  // Both units' lanes end with the result, and there is no column 1 to store.
  __device__ static int column_of(int) { return threadIdx.x % 4 / 2; }

  __device__ void read(const Byte* upper, unsigned past_word) {
    unit.read_shared<ALIGNMENT>(upper + threadIdx.x % 2 * 8 * PITCH, past_word);
  }

  __device__ void add(int n, const Tables& tables, const StagedColumns<1>::Group* groups, int parts) {
    const int u = threadIdx.x % 4 / 2;
    const Activations<1>& x = groups[0][n];
    Decoded decoded;
    int sums[SCALES];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      unit.side = side;
      decoded = FORMAT(unit, n, tables);
      const uint4 four = x.codes[u][side][0];
      const unsigned codes[] = {four.x, four.y, four.z, four.w};
      add_side(sums, decoded, side, codes);
    }
    total.add(n, decoded, sums, *x.fields(u, 0), counts(n, parts - u * UNIT_PARTS));
  }

  __device__ Results<1> take() {
    const float own = total.all;
    total = {};
    return {{__fadd_rn(own, __shfl_xor_sync(~0u, own, 2))}};
  }

 private:
  Unit unit;
  Total total;
};
