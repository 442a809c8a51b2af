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
      Total total;
      for (int chunk = start; chunk < end; ++chunk) {
        const int index = chunk * CHUNK_UNITS + threadIdx.x % CHUNK_UNITS;
        Unit unit;
        unit.read(weights + index * UNIT_BYTES, matrix.row_bytes() - index * UNIT_BYTES);
#pragma unroll
        for (int n = 0; n < UNIT_PARTS; ++n) {
          if (index * UNIT_PARTS + n >= matrix.parts) break;
          const auto* x =
              reinterpret_cast<const unsigned*>(columns.x(column) + (index * UNIT_PARTS + n) * Q8_1_BYTES);
          const Part part(unit, n, tables);
          int sums[SCALES];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            int& sum = sums[i * SCALES / 8];
            sum = __dp4a(int(part.codes[i]), int(x[1 + i]), i % (8 / SCALES) ? sum : SUM_START);
          }
          total.add(n, part.side, sums, x_scale(x[0]), true);
        }
      }
      const float of_run = __fadd_rn(total.all, __shfl_xor_sync(~0u, total.all, 1));
      all = start ? __fadd_rn(all, of_run) : of_run;
    }
    if (row < matrix.rows && threadIdx.x % CHUNK_UNITS == 0) columns.target(column).store(row, all);
  }
}
