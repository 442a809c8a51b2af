// quant_matvec for COLUMNS columns, which are one or two. In cuda-per-column, blockIdx.y counts the columns.
#include "streamed.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    streamed_matvec(const Byte* weights, const Byte* x, float* y, const Byte* tables, long long x_stride,
                    const __grid_constant__ Streaming plan) {
  const StreamedProduct product(weights, plan);
  const long long first = blockIdx.y * COLUMNS;
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) product.fetch_column(c, x + (first + c) * x_stride);
  product.start(tables);
  product.finish([&](int row, int c, float total) { y[(first + c) * plan.rows + row] = total; });
}
