// quant_matvec. blockIdx.y counts groups of COLUMNS_A_PASS columns. The build also defines PER_COLUMN.
#include "per_column.cuh"
#include "tiled.cuh"

struct DenseColumns {
  const Byte* first_x;
  long long x_stride;
  float* first_y;
  long long y_stride;
  int count;

  __device__ const Byte* x(int column) const { return first_x + column * x_stride; }
  __device__ Target target(int column) const { return {first_y + column * y_stride, false}; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    quant_matvec(const Byte* weights, const Byte* x, float* y, const Byte* tables, long long weights_stride,
                 long long x_stride, long long rows, long long parts, long long cols, long long tiles,
                 long long run, long long longer) {
  const Sharing sharing{int(tiles), int(run), int(longer)};
  const Matrix matrix{weights, unsigned(weights_stride), int(rows), int(parts)};
  const int first = blockIdx.y * COLUMNS_A_PASS;
  const DenseColumns columns{x + first * x_stride, x_stride, y + first * rows, rows,
                             min(int(cols) - first, COLUMNS_A_PASS)};
#if PER_COLUMN
  multiply_per_column(matrix, tables, columns, sharing);
#else
  multiply_tiled<COLUMNS_A_PASS>(matrix, tables, columns, sharing);
#endif
}
