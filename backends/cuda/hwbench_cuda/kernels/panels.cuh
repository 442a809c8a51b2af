// The activations of a prompt, as quant_matmul.cu reads them: [tile of columns][part][panel].
// The build defines PANELS (in a tile), and SCALES_A_PART and MINIMUMS_A_PART for the weights' format.
#include "bytes.cuh"

constexpr int PANEL_COLUMNS = 16, PANEL_FIELDS = 1 + MINIMUMS_A_PART;
// With two scales, sums are read as subnormal floats. These two factors undo their 2^-149.
constexpr float WEIGHTS_FACTOR = SCALES_A_PART == 2 ? 0x1p100f : 1, X_FACTOR = SCALES_A_PART == 2 ? 0x1p49f : 1;

// One part of 16 columns. Past the last part or column, it is zero.
struct Panel {
  // For lane 4g + t: words t and t + 4 of column g, and then of column g + 8.
  uint4 codes[32];
  // d, and then the sum of the values that each minimum serves. Lane 4g + t needs four columns' of each.
  struct alignas(16) {
    float of[4];
  } fields[PANEL_FIELDS][4];

  __device__ float& field(int which, int column) { return fields[which][column % 8 / 2].of[column / 8 * 2 + column % 2]; }
};
