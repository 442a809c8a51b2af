// The totals for any format of blocks.cuh. Lane 4g + t decodes side t % 2 of unit t / 2, in the tile's rows g and g + 8.
//
// The int8 mma adds over t, which would mix the two units and their scales. So its eight
// columns are four columns of x for each unit, zero outside that unit's values. Each lane then gets
// back sums of its own unit, and no scale or code ever has to cross between lanes.
#include "totals.cuh"

__device__ inline void start_sums(int (&sums)[4]) {
  // The indices are 0. They keep the start in four registers, which would else be set for each product.
  const int y = threadIdx.y, z = threadIdx.z;
  sums[0] = SUM_START + y, sums[1] = SUM_START - y, sums[2] = SUM_START + z, sums[3] = SUM_START - z;
}

// One part of four columns, as the mma takes it. Only the lanes with g / 4 = t / 2 ever
// load, so the others keep their zeros at no cost.
struct Diagonal {
  unsigned codes[4] = {};

  __device__ void load(const uint4& from) {
    if (threadIdx.x % 32 / 16 != threadIdx.x % 4 / 2) return;
    const uint4 four = from;
    codes[0] = four.x, codes[1] = four.y, codes[2] = four.z, codes[3] = four.w;
  }
};

template <int COLUMNS> class DiagonalTotals {
  using Staged = StagedColumns<COLUMNS>;
  // Of a group's four places, each side gets two back. With two columns, it only uses the first.
  static constexpr int GROUPS = Staged::GROUPS, WIDTH = Staged::WIDTH, EACH = (WIDTH + 1) / 2;

 public:
  static constexpr int RESULTS = GROUPS * EACH;
  __device__ static int row_of(int) { return threadIdx.x % 32 / 4 + unit() * 8; }
  __device__ static int column_of(int i) { return i / EACH * WIDTH + side() * EACH + i % EACH; }

  __device__ void read(const Byte* upper, unsigned past_word) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      units[lower].side = side();
      units[lower].read_shared<ALIGNMENT>(upper + lower * 8 * PITCH, past_word);
    }
  }

  __device__ void add(int n, const Tables& tables, const typename Staged::Group* groups, int parts) {
    const Decoded rows[] = {FORMAT(units[0], n, tables), FORMAT(units[1], n, tables)};
    const bool is_real = counts(n, parts - unit() * UNIT_PARTS);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const Activations<WIDTH>& x = groups[group][n];
      Diagonal& diagonal = diagonals[(n * GROUPS + group) % DIAGONALS];
      diagonal.load(x.codes[unit()][side()][threadIdx.x / 4 % 4 * WIDTH / 4]);
      int sums[4][SCALES];
#pragma unroll
      for (int s = 0; s < SCALES; ++s) {
        int four[4];
        start_sums(four);
#pragma unroll
        for (int i = 2 * s; i < 2 * s + 4 / SCALES; i += 2) add_octet(four, rows, diagonal, i);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i][s] = four[i];
      }
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        const float d = *x.fields(unit(), side() * (WIDTH / 2) + i);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
          totals[group * EACH + i][lower].add(n, rows[lower], sums[2 * lower + i], d, is_real);
      }
    }
  }

  // Each unit's lanes give away one of their rows.
  __device__ Results<RESULTS> take() {
    Results<RESULTS> results;
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) {
      const float upper = totals[i][0].all, lower = totals[i][1].all;
      results.of[i] = __fadd_rn(unit() ? lower : upper, __shfl_xor_sync(~0u, unit() ? upper : lower, 2));
      totals[i][0] = totals[i][1] = {};
    }
    return results;
  }

 private:
  Unit units[2];
  Total totals[RESULTS][2];
  // They take turns, so that a load need not wait for the last product.
  static constexpr int DIAGONALS = 4;
  Diagonal diagonals[DIAGONALS];

  __device__ static int unit() { return threadIdx.x % 4 / 2; }
  __device__ static int side() { return threadIdx.x % 2; }

  // The octet that starts at word i. Terms double the products, which only pays with one group.
  __device__ static void add_octet(int (&sums)[4], const Decoded (&rows)[2], const Diagonal& x, int i) {
    if (GROUPS > 1) return add_products(sums, rows[0].codes + i, rows[1].codes + i, x.codes + i);
#pragma unroll
    for (int term = 0; term < Decoded::TERMS; ++term)
      add_products(sums, rows[0].term(term) + i, rows[1].term(term) + i, x.codes + i);
  }
};
