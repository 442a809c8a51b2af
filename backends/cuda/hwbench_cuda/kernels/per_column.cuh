// The plain product: two lanes a row, which decode it again for each column.
#include "product.cuh"

template <class Columns>
__device__ void multiply_per_column(const Matrix& matrix, const Byte* table_bytes, const Columns& columns,
                                    Sharing sharing) {
  const Tables tables(table_bytes);
  const int row = blockIdx.x * (THREADS / CHUNK_UNITS) + threadIdx.x / CHUNK_UNITS;
  const Byte* weights = matrix.bytes + (long long)min(row, matrix.rows - 1) * matrix.stride;
  // Rows are cut where the other kernel's runs end. A warp's rows are one tile.
  const int chunks = matrix.chunks(), before = row / TILE_ROWS % sharing.tiles * chunks;

  for (int column = 0; column < columns.count; ++column) {
    float all = 0;
    for (int start = 0, end, warp = 0; start < chunks; start = end) {
      while (sharing.start_of(warp) <= before + start) ++warp;
      end = min(sharing.start_of(warp) - before, chunks);
      PlainTotal total;
      for (int chunk = start; chunk < end; ++chunk) {
        const int index = chunk * CHUNK_UNITS + threadIdx.x % CHUNK_UNITS;
        total.add_unit(weights + index * UNIT_BYTES, matrix.parts - index * UNIT_PARTS,
                       columns.x(column) + index * UNIT_PARTS * Q8_1_BYTES, tables);
      }
      const float of_run = __fadd_rn(total.all(), __shfl_xor_sync(~0u, total.all(), 1));
      all = start ? __fadd_rn(all, of_run) : of_run;
    }
    if (row < matrix.rows && threadIdx.x % CHUNK_UNITS == 0) columns.target(column).store(row, all);
  }
}
