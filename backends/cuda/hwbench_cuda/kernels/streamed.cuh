// The product for one or two columns, which stay in registers while the weights stream past.
//
// A block takes neighbouring rows, which must lie back to back. In each step its threads take the units of as many
// rows as they can cover. So a thread always meets the same unit of x, and a warp's units are one run of bytes, which
// it fetches for itself. At the end a row's units are added up in order, however the rows were shared out.
// The build also defines COLUMNS, THREADS, SLOTS, and ALIGNMENT for what every unit starts on.
#include "staged_tables.cuh"
#include "held_columns.cuh"
#include "warp_stream.cuh"

// The tables, each warp's slots, the columns, and a result for each unit. streamed_plan.py mirrors it.
extern __shared__ __align__(16) Byte room[];

// From the host, since dividing here would hold up the first weights.
struct Streaming {
  int rows, parts, block_rows, step_rows;
  unsigned over_units;  // 2^20 over the units in a row, rounded up.

  __device__ int units() const { return unsigned(parts + UNIT_PARTS - 1) / UNIT_PARTS; }
  __device__ int row_bytes() const { return unsigned(parts) * UNIT_BYTES / UNIT_PARTS; }
  __device__ int row_of(unsigned thread) const { return thread * over_units >> 20; }
  __device__ int unit_of(int thread) const { return thread - row_of(thread) * units(); }
  // Within a step's bytes.
  __device__ int start_of(int thread) const {
    return min(row_of(thread) * row_bytes() + unit_of(thread) * UNIT_BYTES, step_rows * row_bytes());
  }
};

// Give it the columns, then start() it, and then finish() it.
class StreamedProduct {
 public:
  __device__ StreamedProduct(const Byte* weights, const Streaming& plan)
      : plan(plan), first_row(blockIdx.x * plan.block_rows), rows(min(plan.block_rows, plan.rows - first_row)),
        warp(warp_index()), before(plan.start_of(32 * warp)),
        stream(room + Tables::BYTES + warp * WarpStream::BYTES, weights + ((long long)first_row * plan.row_bytes() + before),
               plan.start_of(32 * warp + 32) - before, plan.step_rows * plan.row_bytes(), rows * plan.row_bytes() - before,
               min(rows + 16, plan.rows - first_row) * plan.row_bytes() - before) {}

  // Where byte `at` of a column's q8_1 blocks belongs.
  __device__ Byte* place_of(int column, unsigned at) const {
    constexpr int UNIT = UNIT_PARTS * Q8_1_BYTES;
    return columns() + column * plan.units() * HeldColumn::PITCH + at + at / UNIT * (HeldColumn::PITCH - UNIT);
  }

  __device__ void fetch_column(int column, const Byte* x) const {
    const unsigned bytes = plan.parts * Q8_1_BYTES;
    if ((reinterpret_cast<unsigned long long>(x) | bytes) % 16 == 0) {
#pragma unroll 1
      for (unsigned at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS) fetch_16(place_of(column, at), x + at);
    } else {
#pragma unroll 1
      for (unsigned at = 4 * threadIdx.x; at < bytes; at += 4 * THREADS) fetch_word(place_of(column, at), x + at);
    }
  }

  // Loads come back in order, so those that every warp waits for go first.
  __device__ void start(const Byte* table_bytes) const {
    StagedTables(room).fetch(table_bytes);
    close_batch();
    // Asking for more would keep the warp from the barrier.
    stream.request(0);
  }

  // Calls store(row, column, total).
  template <class Store> __device__ void finish(Store store) const {
    await<1>();
    StagedTables(room).finish();
    __syncthreads();
#pragma unroll 1
    for (int step = 1; step < SLOTS; ++step) stream.request(step);
    multiply_units();
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += THREADS) {
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) store(first_row + row, c, sum_of(results(row, c)));
    }
  }

 private:
  const Streaming& plan;
  int first_row, rows, warp, before;
  WarpStream stream;

  __device__ static Byte* columns() { return room + Tables::BYTES + THREADS / 32 * WarpStream::BYTES; }

  // Of each unit. An odd pitch puts neighbouring rows in other banks.
  __device__ float* results(int row, int column) const {
    return reinterpret_cast<float*>(columns() + COLUMNS * plan.units() * HeldColumn::PITCH) +
           row * (COLUMNS * plan.units() | 1) + column * plan.units();
  }

  __device__ void multiply_units() const {
    const int unit = plan.unit_of(threadIdx.x), start = plan.start_of(threadIdx.x) - before;
    HeldColumn x[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) x[c].load(columns() + (c * plan.units() + unit) * HeldColumn::PITCH);

    // A thread that is left over works along with its warp, and keeps nothing.
    int row = plan.row_of(threadIdx.x) < plan.step_rows ? plan.row_of(threadIdx.x) : rows;
#pragma unroll 1
    for (int step = 0; stream.has(step); ++step, row += plan.step_rows) {
      Total totals[COLUMNS];
      add_unit(totals, stream.arrived(step) + start, plan.parts - unit * UNIT_PARTS, x, Tables(room));
      __syncwarp();
      stream.request(step + SLOTS);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c)
        if (row < rows) results(row, c)[unit] = totals[c].all;
    }
  }

  __device__ float sum_of(const float* by_unit) const {
    float total = 0;
#pragma unroll 1
    for (int first = 0; first < plan.units(); first += 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) total += first + i < plan.units() ? by_unit[first + i] : 0;
    }
    return total;
  }
};
