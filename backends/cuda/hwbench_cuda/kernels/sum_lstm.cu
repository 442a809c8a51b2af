// sum_lstm, fused. A row of states or z4 is the quarters f, i, o, g, each `dim` long.
// Inputs have any row stride; h and c are dense. A weight or bias that is absent is null.
#include "common.cuh"

enum Quarter { FORGET, INPUT, OUTPUT, CANDIDATE };

// Two SFU instructions, each good to about 1 ulp.
__device__ inline float sigmoid(float x, float slope = 1) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * (slope * -1.4426950408889634f)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

// One pack of a quarter, as loaded.
struct Gate {
  Pack state, z;
  __device__ float at(int i, float alpha) const { return state[i] + alpha * z[i]; }
};

// One pack of a norm's weight and bias. An absent one holds ones or zeros.
struct Affine {
  Pack weight, bias;

  __device__ float activated(int i, float normed) const {
    const float x = normed * weight[i] + bias[i];
    return x * sigmoid(x, 1.702f);
  }
};

__device__ inline Affine load_affine(const Element* weight, const Element* bias, long long at) {
  Affine affine{};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) affine.weight.set(i, 1);
  if (weight) affine.weight = load(weight + at);
  if (bias) affine.bias = load(bias + at);
  return affine;
}

// With two blocks on an SM, one loads while the other waits on a sum. The builds for
// very long rows would spill if they were held to that.
constexpr int RESIDENT_BLOCKS = PACKS == 1 && (CLUSTER == 1 || THREADS <= 256) ? 2 : 1;

ROW_KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS)
sum_lstm(const Element* __restrict__ states, const Element* __restrict__ z4,
         const Element* __restrict__ prev_cell, const Element* __restrict__ w_cell,
         const Element* __restrict__ b_cell, const Element* __restrict__ w_state,
         const Element* __restrict__ b_state, Element* __restrict__ h,
         Element* __restrict__ c, long long states_stride, long long z4_stride,
         long long prev_stride, long long dim, float inverse_dim, float alpha,
         float eps_cell, float eps_state) {
  __shared__ RowSums<2> sums;
  states += row_index() * states_stride;
  z4 += row_index() * z4_stride;
  prev_cell += row_index() * prev_stride;
  h += row_index() * dim;
  c += row_index() * dim;

  const auto load_gate = [&](Quarter quarter, long long at) {
    return Gate{load_once(states + quarter * dim + at), load_once(z4 + quarter * dim + at)};
  };
  const auto norm_scale = [&](int stage, float squares, float eps) {
    return rsqrtf(sums.total(stage, squares) * inverse_dim + eps);
  };

#if PACKS == 1
  // A thread past the row's end repeats column 0, adds nothing to the sums and stores nothing.
  // That spares every load a branch.
  const bool active = column_of(0) < dim;
  const int at = active ? column_of(0) : 0;

  // Every load is issued before anything waits, in the order of use: one trip to memory in all.
  const Gate g = load_gate(CANDIDATE, at);
  const Gate f = load_gate(FORGET, at), in = load_gate(INPUT, at);
  const Pack prev = load_once(prev_cell + at);
  const Affine cell_affine = load_affine(w_cell, b_cell, at);
  const Gate o = load_gate(OUTPUT, at);
  const Affine state_affine = load_affine(w_state, b_state, at);
  sums.open();
  sums.connect();

  float cell[VECTOR], squares = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    cell[i] = g.at(i, alpha);
    squares += cell[i] * cell[i];
  }
  const float g_scale = norm_scale(0, active ? squares : 0, eps_cell);

  Pack out;
  squares = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    cell[i] = prev[i] * sigmoid(f.at(i, alpha)) +
              cell_affine.activated(i, cell[i] * g_scale) * sigmoid(in.at(i, alpha));
    squares += cell[i] * cell[i];
    out.set(i, cell[i]);
  }
  if (active) store(c + at, out);
  const float c_scale = norm_scale(1, active ? squares : 0, eps_state);

#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    out.set(i, state_affine.activated(i, cell[i] * c_scale) * sigmoid(o.at(i, alpha)));
  if (active) store(h + at, out);

#else
  // Three passes. h needs c before it is rounded, so the third computes c again.
  constexpr int STEP = THREADS * VECTOR;
  float squares = 0;
  for (long long at = column_of(0); at < dim; at += STEP) {
    const Gate g = load_gate(CANDIDATE, at);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) squares += g.at(i, alpha) * g.at(i, alpha);
  }
  const float g_scale = norm_scale(0, squares, eps_cell);

  const auto compute_cell = [&](long long at, float (&cell)[VECTOR]) {
    const Gate g = load_gate(CANDIDATE, at), f = load_gate(FORGET, at), in = load_gate(INPUT, at);
    const Pack prev = load_once(prev_cell + at);
    const Affine affine = load_affine(w_cell, b_cell, at);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      cell[i] = prev[i] * sigmoid(f.at(i, alpha)) +
                affine.activated(i, g.at(i, alpha) * g_scale) * sigmoid(in.at(i, alpha));
  };

  float cell[VECTOR];
  Pack out;
  squares = 0;
  for (long long at = column_of(0); at < dim; at += STEP) {
    compute_cell(at, cell);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      squares += cell[i] * cell[i];
      out.set(i, cell[i]);
    }
    store(c + at, out);
  }
  const float c_scale = norm_scale(1, squares, eps_state);

  for (long long at = column_of(0); at < dim; at += STEP) {
    compute_cell(at, cell);
    const Gate o = load_gate(OUTPUT, at);
    const Affine affine = load_affine(w_state, b_state, at);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      out.set(i, affine.activated(i, cell[i] * c_scale) * sigmoid(o.at(i, alpha)));
    store(h + at, out);
  }
#endif
}
