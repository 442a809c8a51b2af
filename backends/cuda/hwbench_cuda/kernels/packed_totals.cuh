// The totals of a packed format. Lane 4g + t decodes slice t of every part of rows g and g + 8, straight
// from the slot, so one tensor-core instruction serves eight columns. Up to four columns take every
// other place in it, which leaves a lane two results to scale and not four.
#include "totals.cuh"

template <int COLUMNS> class Totals {
  using Staged = StagedColumns<COLUMNS>;
  // A lane has EACH columns of every eight.
  static constexpr int EIGHTS = (COLUMNS + 7) / 8, EACH = Staged::GROUPS / EIGHTS, WIDTH = Staged::WIDTH;

 public:
  static constexpr int RESULTS = EIGHTS * 2 * EACH;
  __device__ static int row_of(int result) { return threadIdx.x % 32 / 4 + result / EACH % 2 * 8; }
  __device__ static int column_of(int result) { return result / 4 * 8 + threadIdx.x % 4 * EACH + result % EACH; }

  __device__ void add_chunk(const Byte* upper, const Byte* lower, const typename Staged::Group* groups, int parts) {
    const int t = threadIdx.x % 4;
    const int given = threadIdx.x % 32 / 4 * EACH / 2 % COLUMNS, taken = column_of(0) % COLUMNS;
#pragma unroll
    for (int u = 0; u < CHUNK_UNITS; ++u) {
      if (u > 0 && parts <= u * UNIT_PARTS) break;
      const SharedUnit<ALIGNMENT> units[] = {{upper, u * UNIT_BYTES, t}, {lower, u * UNIT_BYTES, t}};
#pragma unroll
      for (int n = 0; n < UNIT_PARTS; ++n) {
        const Decoded rows[] = {FORMAT(units[0], n), FORMAT(units[1], n)};
#pragma unroll
        for (int eight = 0; eight < EIGHTS; ++eight) {
          const uint4& two_slices = groups[2 * eight + given / WIDTH][n].codes[u][t / 2][given % WIDTH];
          int sums[SUMS][4] = {};
          multiply(rows, reinterpret_cast<const uint2*>(&two_slices)[t % 2], sums);
          const Fields x = reinterpret_cast<const Fields&>(*groups[2 * eight + taken / WIDTH][n].fields(u, taken % WIDTH));
#pragma unroll
          for (int i = 0; i < 2 * EACH; ++i) {
            int own[SUMS];
#pragma unroll
            for (int s = 0; s < SUMS; ++s) own[s] = sums[s][i * 2 / EACH];
            totals[u][4 * eight + i].add(n, rows[i / EACH], own, x.of[i % EACH],
                                         BLOCKS_A_UNIT == 1 || counts(n, parts - u * UNIT_PARTS));
          }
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
  Total totals[CHUNK_UNITS][RESULTS];

  // Those of the lane's columns, in one load.
  struct alignas(4 * EACH * X_FIELDS) Fields {
    float of[EACH][X_FIELDS];
  };

  __device__ static void multiply(const Decoded (&rows)[2], uint2 slice, int (&sums)[SUMS][4]) {
    const unsigned x[] = {slice.x, slice.y};
    if constexpr (SUMS == 1) add_products(sums[0], rows[0].codes, rows[1].codes, x);
    else
#pragma unroll
    for (int s = 0; s < SUMS; ++s)
      asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+r"(sums[s][0]), "+r"(sums[s][1]), "+r"(sums[s][2]), "+r"(sums[s][3])
          : "r"(rows[0].codes[s]), "r"(rows[1].codes[s]), "r"(x[s]));
  }
};
