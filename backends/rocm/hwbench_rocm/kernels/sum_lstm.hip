// sum_lstm, fused: one block a row. A row of states or z4 is the quarters f, i, o
// and g, each `dim` long. Inputs have any row stride; h and c are dense. An absent weight is null.
// The build defines ELEMENT, VECTOR (elements in one load) and THREADS.
#include "wave.h"

using Values = Pack<ELEMENT, VECTOR>;
using Floats = Pack<float, VECTOR>;
constexpr int STEP = THREADS * VECTOR;
// This many packs a thread stay in registers. The rest of a longer row is recomputed for
// each stage, because h needs c before it is rounded.
constexpr int HELD = 2;

enum Quarter { FORGET, INPUT, OUTPUT, CANDIDATE };

struct Norm {
  const ELEMENT *weight, *bias;
  float scale;

  INLINE Floats activated(Floats x, long long at) const {
    const Values w = weight ? Values::load(weight + at) : Values{};
    const Values b = bias ? Values::load(bias + at) : Values{};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float y = x[i] * scale * (weight ? w[i] : 1) + b[i];
      x.set(i, y * sigmoid(1.702f * y));
    }
    return x;
  }
};

struct Row {
  const ELEMENT *states, *z4, *prev_cell;
  long long dim;
  float alpha;

  INLINE Floats gate(Quarter quarter, long long at) const {
    const Values s = Values::load(states + quarter * dim + at), z = Values::load(z4 + quarter * dim + at);
    Floats sum;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sum.set(i, s[i] + alpha * z[i]);
    return sum;
  }

  INLINE Floats cell(Floats candidate, long long at) const {
    const Floats f = gate(FORGET, at), in = gate(INPUT, at);
    const Values prev = Values::load(prev_cell + at);
    Floats c;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) c.set(i, prev[i] * sigmoid(f[i]) + candidate[i] * sigmoid(in[i]));
    return c;
  }
};

// Calls `stage(pack, at)` for this thread's part of a row. `again(at)` gives a pack that is not held.
template <class Again, class Stage>
INLINE void each_pack(Floats (&held)[HELD], long long dim, Again again, Stage stage) {
  const int first = threadIdx.x * VECTOR;
#pragma unroll
  for (int p = 0; p < HELD; ++p)
    if (first + p * STEP < dim) stage(held[p], first + p * STEP);
  for (long long at = first + HELD * STEP; at < dim; at += STEP) {
    Floats pack = again(at);
    stage(pack, at);
  }
}

KERNEL(THREADS)
sum_lstm(const ELEMENT* __restrict__ states, const ELEMENT* __restrict__ z4,
         const ELEMENT* __restrict__ prev_cell, const ELEMENT* w_cell, const ELEMENT* b_cell,
         const ELEMENT* w_state, const ELEMENT* b_state, ELEMENT* __restrict__ h,
         ELEMENT* __restrict__ c, long long states_stride, long long z4_stride, long long prev_stride,
         long long dim, float alpha, float eps_cell, float eps_state) {
  __shared__ float g_parts[THREADS / LANES], c_parts[THREADS / LANES];
  const long long r = blockIdx.x;
  const Row row{states + r * states_stride, z4 + r * z4_stride, prev_cell + r * prev_stride, dim, alpha};
  Floats held[HELD] = {};
  Values out;

  // The candidate's norm.
  float squares = 0;
  each_pack(held, dim, [](long long) { return Floats{}; }, [&](Floats& g, long long at) {
    g = row.gate(CANDIDATE, at);
    squares += sum_of_squares(g);
  });
  const Norm g_norm{w_cell, b_cell, rsqrtf(block_sum(squares, g_parts) / dim + eps_cell)};

  // The cell, and its norm.
  const auto candidate = [&](long long at) { return row.gate(CANDIDATE, at); };
  squares = 0;
  each_pack(held, dim, candidate, [&](Floats& pack, long long at) {
    pack = row.cell(g_norm.activated(pack, at), at);
    squares += sum_of_squares(pack);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) out.set(i, pack[i]);
    out.store(c + r * dim + at);
  });
  const Norm c_norm{w_state, b_state, rsqrtf(block_sum(squares, c_parts) / dim + eps_state)};

  // The output.
  const auto cell = [&](long long at) { return row.cell(g_norm.activated(candidate(at), at), at); };
  each_pack(held, dim, cell, [&](Floats& pack, long long at) {
    const Floats state = c_norm.activated(pack, at), o = row.gate(OUTPUT, at);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) out.set(i, state[i] * sigmoid(o[i]));
    out.store(h + r * dim + at);
  });
}
