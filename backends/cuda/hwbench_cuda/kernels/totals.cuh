// What the ways of multiplying a warp's chunk by the staged columns share.
//
// Each has take(), which gives a tile's results and starts again from zero; row_of() and column_of() say
// where those belong. A packed format's has add_chunk(). The others have read(), which moves the lane's
// rows from the slot to registers, and add(), which multiplies part n of both units. `parts` is how many
// the row has from this chunk on.
#include "staging.cuh"

template <int COUNT> struct Results {
  float of[COUNT];
};

__device__ inline void add_products(int (&sums)[4], const unsigned* upper, const unsigned* lower,
                                    const unsigned* x) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(x[0]), "r"(x[1]));
}
