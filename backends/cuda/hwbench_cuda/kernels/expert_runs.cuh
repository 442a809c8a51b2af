// What an expert layer's kernels share. An entry is one of a token's choices: token · top_k + turn.

#include "fragments.cuh"

// Entries of one expert, by their places in sorted order. A list starts with a run that only counts the others.
struct alignas(16) Run {
  int expert, first, count;
};

__device__ inline float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// What an id that is no expert's adds to its token: nothing for −1, and NaN for others.
__device__ inline float part_of_no_expert(int id) { return id == -1 ? 0 : NOT_A_NUMBER; }
