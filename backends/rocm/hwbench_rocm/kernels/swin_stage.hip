// swin_stage, fused: one block of four waves for each 8×8 window. All tensors are dense.
// LDS holds only what waves share: weights, keys, values and 2×2 groups. swin_stage.h says how
// tokens lie in registers.
#include "swin_stage.h"

constexpr int KEYS = 96, KEY_TILES = KEYS / 16, HIDDEN = 256, MERGED = 96, FILTER = 12;
constexpr float LOG2_E = 1.4426950408889634f, SCALE = 0.17677669529663687f;  // 1/√32

// The steps reuse the same 27 KB of LDS, with a barrier between one's reads and the next's writes.
union Shared {
  Matrix<64, 64> weights[2];  // Each [out][in].
  struct {
    Matrix<KEYS, CHANNELS> keys;
    Matrix<CHANNELS, KEYS> values;
  } attention;
  struct {
    Matrix<MERGED, 64> weights;
    Matrix<16, 4 * CHANNELS> groups;
    float logits[64][16 + 1];
  } heads;
};

// Places

struct Place {
  int row, column;
};

struct Image {
  int height, width;

  INLINE bool holds(Place at) const {
    return at.row >= 0 && at.row < height && at.column >= 0 && at.column < width;
  }

  // The flat index of the pixel that a read there gets.
  INLINE int pixel(Place at) const { return mirrored(at.row, height) * width + mirrored(at.column, width); }

  INLINE static int mirrored(int at, int size) {
    if (at >= 0 && at < size) return at;
    const int folded = (at < 0 ? -at : at) % (2 * size - 2);
    return folded < size ? folded : 2 * size - 2 - folded;
  }
};

// Keys come in lines of 8: the window's rows, then the strips above, below, left and right.
INLINE Place place_of(int key, Place corner) {
  const int line = key / 8, along = key % 8, across = line < 8 ? line : line % 2 * 9 - 1;
  return line < 10 ? Place{corner.row + across, corner.column + along}
                   : Place{corner.row + along, corner.column + across};
}

INLINE int own_token() { return 16 * wave() + tile_column(); }

// The steps

// Values are summed over keys, so they are kept as [channel][key].
INLINE void store_value(Matrix<CHANNELS, KEYS>& values, int key, const Token& value) {
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < TILE_VALUES; ++i) values.rows[16 * t + tile_row(i)][key] = Half(value.tiles[t][i]);
}

// Each wave projects its own tokens. Of the two tiles of strips, waves 0 and 1 make the keys, and
// waves 2 and 3 the values.
INLINE void share_keys_and_values(Shared& shared, const Half* x, const Half* gain, const Half* w_qk,
                                  const Half* w_v, Image image, Place corner) {
  const auto normed_key = [&](int key) {
    return normed(load_token(x + image.pixel(place_of(key, corner)) * CHANNELS), gain);
  };
  const int strip_key = 64 + own_token() % 32;
  stage<64>(shared.weights[0], w_qk, CHANNELS);
  stage<64>(shared.weights[1], w_v, CHANNELS);
  const Operands strip = normed_key(strip_key);
  barrier();

  const Token of_strip = project(strip, shared.weights[wave() / 2]);
  // Normed only now, so that it does not hold registers beside the strip.
  const Operands own = normed_key(own_token());
  const Token key = project(own, shared.weights[0]), value = project(own, shared.weights[1]);
  barrier();

  store_token(shared.attention.keys.rows[own_token()], key);
  store_value(shared.attention.values, own_token(), value);
  if (wave() < 2) store_token(shared.attention.keys.rows[strip_key], of_strip);
  else store_value(shared.attention.values, strip_key, of_strip);
  barrier();
}

// Both heads' softmax(scores)·values. A head is two tiles of channels, and a query is its own key.
INLINE Operands attend(const Shared& shared, const Half* bias) {
  const auto& keys = shared.attention.keys;
  Operands heads{};
  // Unrolled, the two heads overlap, and gfx11 runs out of registers.
#pragma unroll 1
  for (int head = 0; head < 2; ++head) {
    const Operand query[2] = {keys.operand(wave(), 2 * head), keys.operand(wave(), 2 * head + 1)};
    Tile scores[KEY_TILES];
    float highest = -__builtin_inff();
#pragma unroll
    for (int t = 0; t < KEY_TILES; ++t) {
      Tile dots{};
#pragma unroll
      for (int k = 0; k < 2; ++k) dots = multiply_add(keys.operand(t, 2 * head + k), query[k], dots);
      scores[t] = dots * SCALE + load_tile(bias + (head * 64 + own_token()) * KEYS + 16 * t);
#pragma unroll
      for (int i = 0; i < TILE_VALUES; ++i) highest = fmaxf(highest, scores[t][i]);
    }
    highest = token_max(highest);

    Tile mixed[2] = {};
    float total = 0;
#pragma unroll
    for (int t = 0; t < KEY_TILES; ++t) {
#pragma unroll
      for (int i = 0; i < TILE_VALUES; ++i) {
        scores[t][i] = __builtin_amdgcn_exp2f((scores[t][i] - highest) * LOG2_E);
        total += scores[t][i];
      }
      const Operand powers = as_operand(scores[t]);
#pragma unroll
      for (int k = 0; k < 2; ++k)
        mixed[k] = multiply_add(shared.attention.values.operand(2 * head + k, t), powers, mixed[k]);
    }
    const float share = __builtin_amdgcn_rcpf(token_sum(total));
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      // Registers cannot be indexed by `head`, so the results move down a queue.
      heads.tiles[k] = heads.tiles[2 + k];
      heads.tiles[2 + k] = as_operand(mixed[k] * share);
    }
  }
  return heads;
}

// The tanh form, written with one sigmoid.
INLINE float gelu(float x) { return x * sigmoid(1.5957691216057308f * x * (1 + 0.044715f * x * x)); }

// 64 hidden channels at a time, which are used up as soon as they are made.
INLINE Token feed_forward(Shared& shared, Token token, const Half* gain, const Half* w1, const Half* w2) {
  const Operands input = normed(token, gain);
#pragma unroll 1
  for (int first = 0; first < HIDDEN; first += 64) {
    barrier();
    stage<64>(shared.weights[0], w1 + first, HIDDEN);
    stage<64>(shared.weights[1], w2 + first * CHANNELS, CHANNELS);
    barrier();
    Token hidden = project(input, shared.weights[0]);
#pragma unroll
    for (int t = 0; t < TILES; ++t)
#pragma unroll
      for (int i = 0; i < TILE_VALUES; ++i) hidden.tiles[t][i] = gelu(hidden.tiles[t][i]);
    token = project(as_operands(hidden), shared.weights[1], token);
  }
  return token;
}

using Colour = Pack<Half, 4>;

// Nine logits weigh the colours around `at`, and three more gate the result. Every lane of a token
// works it out, and the first one writes.
INLINE void filter(const float* logits, const Half* colour, Half* passed, Half* rest, Half* halved,
                   Image image, Place at) {
  float highest = logits[0], total = 0, filtered[3] = {};
#pragma unroll
  for (int tap = 1; tap < 9; ++tap) highest = fmaxf(highest, logits[tap]);
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const Colour near = Colour::load(colour + image.pixel({at.row + tap / 3 - 1, at.column + tap % 3 - 1}) * 4);
    const float weight = __builtin_amdgcn_exp2f((logits[tap] - highest) * LOG2_E);
    total += weight;
#pragma unroll
    for (int c = 0; c < 3; ++c) filtered[c] += weight * near[c];
  }

  const int pixel = image.pixel(at);
  const Colour own = Colour::load(colour + pixel * 4);
  Colour kept{}, remainder{}, mean{};
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float gated = sigmoid(logits[9 + c]) * filtered[c] * __builtin_amdgcn_rcpf(total);
    const float left = own[c] - gated;
    // The rest of the 2×2 group is one lane across, and eight down.
    const float pair = left + __shfl_xor(left, 1);
    kept.set(c, gated);
    remainder.set(c, left);
    mean.set(c, (pair + __shfl_xor(pair, 8)) / 4);
  }
  if (lane() >= 16 || !image.holds(at)) return;
  kept.store(passed + pixel * 4);
  remainder.store(rest + pixel * 4);
  if (at.row % 2 == 0 && at.column % 2 == 0) mean.store(halved + (at.row / 2 * (image.width / 2) + at.column / 2) * 4);
}

// The window's 16 groups make one tile, so here the waves share out channels: 32 each for three.
INLINE void merge(Shared& shared, const Half* w_merge, Half* merged, Image halved, Place corner) {
  const bool works = wave() < MERGED / 32;
  Tile sums[2] = {};
#pragma unroll 1
  for (int member = 0; member < 4; ++member) {
    barrier();
    stage<MERGED>(shared.heads.weights, w_merge + member * CHANNELS * MERGED, MERGED);
    barrier();
    if (!works) continue;
    Operands tokens;
#pragma unroll
    for (int k = 0; k < TILES; ++k) tokens.tiles[k] = shared.heads.groups.operand(0, member * TILES + k);
#pragma unroll
    for (int t = 0; t < 2; ++t) sums[t] = project(tokens, shared.heads.weights, 2 * wave() + t, sums[t]);
  }
  const Place at{corner.row + tile_column() / 4, corner.column + tile_column() % 4};
  if (!works || !halved.holds(at)) return;
#pragma unroll
  for (int t = 0; t < 2; ++t) store_tile(merged + halved.pixel(at) * MERGED + 32 * wave() + 16 * t, sums[t]);
}

KERNEL(THREADS)
swin_stage(const Half* __restrict__ x, const Half* __restrict__ colour, const Half* __restrict__ attn_norm,
           const Half* __restrict__ w_qk, const Half* __restrict__ w_v, const Half* __restrict__ bias,
           const Half* __restrict__ w_out, const Half* __restrict__ mlp_norm, const Half* __restrict__ w1,
           const Half* __restrict__ w2, const Half* __restrict__ w_merge, const Half* __restrict__ w_filter,
           Half* __restrict__ tokens, Half* __restrict__ merged, Half* __restrict__ passed,
           Half* __restrict__ rest, Half* __restrict__ halved, int height, int width, int shift_y,
           int shift_x) {
  __shared__ Shared shared;
  const Image image{height, width};
  const int window = blockIdx.x, across = (width + shift_x + 7) / 8;
  const Place corner{window / across * 8 - shift_y, window % across * 8 - shift_x};
  const Place at = place_of(own_token(), corner);
  const int pixel = image.pixel(at);

  // Attention.
  share_keys_and_values(shared, x, attn_norm, w_qk, w_v, image, corner);
  const Operands heads = attend(shared, bias);
  barrier();
  stage<64>(shared.weights[0], w_out, CHANNELS);
  barrier();
  Token token = project(heads, shared.weights[0], load_token(x + pixel * CHANNELS));

  // The tokens.
  token = feed_forward(shared, token, mlp_norm, w1, w2);
  if (image.holds(at)) store_token(tokens + pixel * CHANNELS, token);
  barrier();

  // The filter. Rows 12 to 15 of its weights are left-overs, and give logits that no one reads.
  stage<FILTER>(shared.heads.weights, w_filter, FILTER);
  barrier();
  float* logits = shared.heads.logits[own_token()];
  store_tile(logits, project(as_operands(token), shared.heads.weights, 0));
  wave_barrier();
  filter(logits, colour, passed, rest, halved, image, at);

  // The merge. Sizes and shifts are even, so no group straddles two windows or the image's border.
  const int column = own_token() % 8, member = own_token() / 8 % 2 * 2 + column % 2;
  store_token(&shared.heads.groups.rows[4 * wave() + column / 2][member * CHANNELS], token);
  merge(shared, w_merge, merged, {height / 2, width / 2}, {corner.row / 2, corner.column / 2});
}
