// quant_matvec for a prompt, whose columns are too many to stay in shared memory.
//
// A block takes THREADS rows and a tile of PANELS × 16 columns, and walks along k a unit at a time. Each
// lane holds its own row's unit in registers, and decodes it part by part into shared memory. From there
// its warp loads the 32 rows as the int8 tensor cores take them. Scaling their sums takes most of the time.
// Where such blocks are too few to fill the GPU, k is cut into slices, which blockIdx.y counts.
// The build also defines PER_COLUMN, and ALIGNMENT for what every unit starts on.
#include "async_copies.cuh"
#include "whole_parts.cuh"

// A slice of k.
struct Problem {
  const Byte* weights;
  unsigned stride;
  int rows, row_bytes, units, cols;
  float* y;

  __device__ void store(int row, int column, float total) const {
    if (row < rows && column < cols) y[(long long)column * rows + row] = total;
  }
};

#if PER_COLUMN
// The plain product: a thread decodes its row again for each column.
__device__ void multiply(const Problem& problem, int first_row, int first_column, Panel* panels, const Tables& tables) {
  const int row = min(first_row + int(threadIdx.x), problem.rows - 1);
  const Byte* weights = problem.weights + (long long)row * problem.stride;
#pragma unroll 1
  for (int column = 0; column < min(PANELS * PANEL_COLUMNS, problem.cols - first_column); ++column) {
    float total = 0;
#pragma unroll 1
    for (int unit = 0; unit < problem.units; ++unit) {
      unsigned words[UNIT_WORDS] = {};
#pragma unroll
      for (int i = 0; i < UNIT_BYTES; ++i)
        if (unit * UNIT_BYTES + i < problem.row_bytes) words[i / 4] |= weights[unit * UNIT_BYTES + i] << i % 4 * 8;
#pragma unroll
      for (int n = 0; n < UNIT_PARTS; ++n) {
        const WholePart part = whole_part(words, n, tables);
        Panel& panel = panels[(unit * UNIT_PARTS + n) * PANELS + column / PANEL_COLUMNS];
        const unsigned* x = &panel.codes[column % 8 * 4].x + column % PANEL_COLUMNS / 8 * 2;
        int sums[SCALES_A_PART];
        float fields[PANEL_FIELDS];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          int& sum = sums[i * SCALES_A_PART / 8];
          sum = __dp4a(int(part.codes[i]), int(x[i % 4 * 4 + i / 4]), i % (8 / SCALES_A_PART) ? sum : SUM_START);
        }
#pragma unroll
        for (int f = 0; f < PANEL_FIELDS; ++f) fields[f] = panel.field(f, column % PANEL_COLUMNS);
        add_part(total, sums, part.factors, less_start(part.factors), fields);
      }
    }
    problem.store(first_row + threadIdx.x, first_column + column, total);
  }
}
#else
// Rows are fetched in aligned runs of 16 bytes, and keep their skew. An odd pitch spreads them over the banks.
constexpr int RUNS = (UNIT_BYTES + 16 - ALIGNMENT + 15) / 16, PITCH = RUNS | 1;

struct DecodedRows {
  uint4 codes[2][32];
  Factors factors[32];
};

// quant_matmul.py mirrors its size. Panels and decoded parts each take turns in two places.
struct Shared {
  Panel panels[2][UNIT_PARTS][PANELS];
  uint4 units[THREADS][PITCH];
  DecodedRows decoded[THREADS / 32][2];
};
extern __shared__ __align__(16) Byte room[];

__device__ inline int skew_of(const Byte* at) {
  return ALIGNMENT == 16 ? 0 : reinterpret_cast<unsigned long long>(at) % 16;
}

// A unit of the warp's rows, with eight lanes to a row. Past a row's end, it is zeros.
__device__ inline void fetch_units(uint4 (*to)[PITCH], const Byte* from, unsigned stride, int rows, int bytes_left) {
  const int first_row = threadIdx.x % 32 / 8, first_run = threadIdx.x % 8;
  if (rows >= 32 && bytes_left >= 16 * RUNS) {
#pragma unroll
    for (int step = 0; step < 32; step += 4) {
      const Byte* row = from + (first_row + step) * stride;
#pragma unroll
      for (int run = 0; run < RUNS; run += 8)
        fetch_16(to[first_row + step] + first_run + run, row - skew_of(row) + 16 * (first_run + run),
                 first_run + run < RUNS);
    }
    return;
  }
#pragma unroll 1
  for (int own = first_row; own < min(rows, 32); own += 4) {
    const Byte* row = from + own * stride;
    for (int run = first_run; run < RUNS; run += 8) {
      const int bytes = min(max(bytes_left + skew_of(row) - 16 * run, 0), 16);
      fetch_padded(to[own] + run, row - skew_of(row) + (bytes ? 16 * run : 0), bytes, own == rows - 1);
    }
  }
}

__device__ inline void fetch_panels(Panel (&to)[UNIT_PARTS][PANELS], const Panel* from) {
  constexpr int COUNT = sizeof to / 16;
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS)
    fetch_16(reinterpret_cast<uint4*>(to) + first + threadIdx.x,
             reinterpret_cast<const uint4*>(from) + first + threadIdx.x,
             first + THREADS <= COUNT || first + threadIdx.x < COUNT);
}

// A lane's unit, without its skew.
struct Words {
  static constexpr int COUNT = 4 * RUNS + 4;
  unsigned of[COUNT] = {};

  __device__ Words(const uint4* runs, int skew) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const uint4 four = runs[run];
      of[4 * run] = four.x, of[4 * run + 1] = four.y, of[4 * run + 2] = four.z, of[4 * run + 3] = four.w;
    }
#pragma unroll
    for (int words = 2; words > 0 && 4 * words >= ALIGNMENT; --words)
#pragma unroll
      for (int i = 0; i + words < COUNT; ++i) of[i] = skew & 4 * words ? of[i + words] : of[i];
    if (ALIGNMENT >= 4) return;
#pragma unroll
    for (int i = 0; i + 1 < COUNT; ++i) of[i] = __funnelshift_r(of[i], of[i + 1], 8 * skew);
  }
};

// Sixteen rows of a part. Lane 4g + t gets word t of rows g and g + 8, and then word t + 4 of both.
__device__ inline void load_fragment(unsigned (&words)[4], const DecodedRows& rows, int first) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(&rows.codes[threadIdx.x % 32 / 16][first + threadIdx.x % 16]))
               : "memory");
}

// Of rows g and g + 8 with columns 2t and 2t + 1, for each scale.
__device__ inline void integer_sums(int (&sums)[4][SCALES_A_PART], const unsigned (&a)[4], const unsigned* x) {
  // The indices are 0. They keep the start in four registers, which would else be set for each product.
  const int y = threadIdx.y, z = threadIdx.z, start[] = {SUM_START + y, SUM_START - y, SUM_START + z, SUM_START - z};
  if constexpr (SCALES_A_PART == 1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%10, %11, %12, %13};"
        : "=r"(sums[0][0]), "=r"(sums[1][0]), "=r"(sums[2][0]), "=r"(sums[3][0])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(x[0]), "r"(x[1]), "r"(start[0]), "r"(start[1]),
          "r"(start[2]), "r"(start[3]));
  } else {
#pragma unroll
    for (int s = 0; s < SCALES_A_PART; ++s)
      asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
          : "=r"(sums[0][s]), "=r"(sums[1][s]), "=r"(sums[2][s]), "=r"(sums[3][s])
          : "r"(a[2 * s]), "r"(a[2 * s + 1]), "r"(x[s]), "r"(start[0]), "r"(start[1]), "r"(start[2]), "r"(start[3]));
  }
}

// Lane 4g + t has rows g + 8i, and in each panel the four columns whose fields it reads.
using Totals = float[4][PANELS][4];

__device__ inline void add_products(Totals& totals, const DecodedRows& rows, const Panel* panels) {
  const int lane = threadIdx.x % 32;
  unsigned fragments[2][4];
  Factors factors[4];
  float less[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i % 2 == 0) load_fragment(fragments[i / 2], rows, 8 * i);
    factors[i] = rows.factors[lane / 4 + 8 * i], less[i] = less_start(factors[i]);
  }
#pragma unroll
  for (int p = 0; p < PANELS; ++p) {
    const uint4 four = panels[p].codes[lane];
    const unsigned codes[] = {four.x, four.y, four.z, four.w};
    float fields[4][PANEL_FIELDS];
#pragma unroll
    for (int f = 0; f < PANEL_FIELDS; ++f) {
      const auto loaded = panels[p].fields[f][lane % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) fields[j][f] = loaded.of[j];
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      int sums[4][SCALES_A_PART];
      integer_sums(sums, fragments[quarter % 2], codes + quarter / 2 * 2);
#pragma unroll
      for (int result = 0; result < 4; ++result) {
        const int i = quarter % 2 * 2 + result / 2, j = quarter / 2 * 2 + result % 2;
        add_part(totals[i][p][j], sums[result], factors[i], less[i], fields[j]);
      }
    }
  }
}

__device__ void multiply(const Problem& problem, int first_row, int first_column, Panel* panels, const Tables& tables) {
  Shared& shared = *reinterpret_cast<Shared*>(room);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  first_row += 32 * warp;
  const Byte* weights = problem.weights + (long long)first_row * problem.stride;
  const auto fetch = [&](int unit) {
    fetch_units(shared.units + 32 * warp, weights + unit * UNIT_BYTES, problem.stride, problem.rows - first_row,
                problem.row_bytes - unit * UNIT_BYTES);
    fetch_panels(shared.panels[unit % 2], panels + unit * UNIT_PARTS * PANELS);
    close_batch();
  };

  Totals totals = {};
  fetch(0);
#pragma unroll 1
  for (int unit = 0; unit < problem.units; ++unit) {
    await<0>();
    __syncthreads();
    const Words words(shared.units[threadIdx.x], skew_of(weights + (lane * problem.stride + unit * UNIT_BYTES)));
    const auto decode = [&](int n) {
      const WholePart part = whole_part(words.of, n, tables);
      DecodedRows& rows = shared.decoded[warp][n % 2];
#pragma unroll
      for (int i = 0; i < 8; i += 4)
        rows.codes[i / 4][lane] = {part.codes[i], part.codes[i + 1], part.codes[i + 2], part.codes[i + 3]};
      rows.factors[lane] = part.factors;
    };
    decode(0);
    __syncwarp();
    if (unit + 1 < problem.units) fetch(unit + 1);
#pragma unroll
    for (int n = 0; n < UNIT_PARTS; ++n) {
      add_products(totals, shared.decoded[warp][n % 2], shared.panels[unit % 2][n]);
      if (n + 1 < UNIT_PARTS) decode(n + 1);
      __syncwarp();
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int j = 0; j < 4 * PANELS; ++j)
      problem.store(first_row + lane / 4 + 8 * i, first_column + j / 2 * 8 + lane % 4 * 2 + j % 2,
                    totals[i][j / 4][j % 4]);
}
#endif

// The last block of a tile to finish adds up its slices, in order. Each thread takes a row.
__device__ void add_slices(const float* slices, float* y, unsigned* finished, int rows, int first_row, int cols,
                           int first_column) {
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicAdd(finished, 1) == gridDim.y - 1;
  if (!__syncthreads_or(is_last) || first_row + threadIdx.x >= rows) return;
  __threadfence();
#pragma unroll 1
  for (int first = first_column; first < min(first_column + PANELS * PANEL_COLUMNS, cols); first += PANEL_COLUMNS) {
    const long long at = (long long)first * rows + first_row + threadIdx.x;
    const float* slice = slices + at;
    float totals[PANEL_COLUMNS] = {};
    // Four slices at once would take so many registers that an SM held one block fewer.
#pragma unroll 2
    for (int left = gridDim.y; left > 0; --left, slice += (long long)cols * rows)
#pragma unroll
      for (int i = 0; i < PANEL_COLUMNS; ++i) totals[i] += __ldcg(slice + min(i, cols - 1 - first) * rows);
#pragma unroll
    for (int i = 0; i < PANEL_COLUMNS; ++i)
      if (first + i < cols) y[at + i * rows] = totals[i];
  }
}

// Neighbouring blocks take the same rows, which all but the first then find in the L2.
// `slices` is y itself if there is only one. `finished` has a zero for each blockIdx.x.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    quant_matmul(const Byte* weights, Panel* panels, float* slices, float* y, unsigned* finished, const Byte* tables,
                 long long stride, long long rows, long long row_bytes, long long cols, long long tiles,
                 long long slice_units) {
  const int units = unsigned(row_bytes + UNIT_BYTES - 1) / UNIT_BYTES, before = blockIdx.y * slice_units;
  const int tile = blockIdx.x % unsigned(tiles), first_column = tile * PANELS * PANEL_COLUMNS;
  const int first_row = blockIdx.x / unsigned(tiles) * THREADS;
  const Problem problem{weights + before * UNIT_BYTES, unsigned(stride), int(rows), int(row_bytes) - before * UNIT_BYTES,
                        min(int(slice_units), units - before), int(cols), slices + blockIdx.y * cols * rows};
  multiply(problem, first_row, first_column, panels + ((long long)tile * units + before) * UNIT_PARTS * PANELS,
           Tables(tables));
  if (gridDim.y > 1) add_slices(slices, y, finished + blockIdx.x, rows, first_row, cols, first_column);
}
