// swin_stage, fused: one block of four waves for each 8×8 window. All tensors are dense.
//
// A wave keeps 16 tokens, two rows of the window, in registers from the first step to the last.
// Every product is taken transposed, as weightsᵀ·tokensᵀ. A lane then holds channels of one token,
// number lane % 16, so norms and softmaxes need few shuffles, and a result is already laid out as
// the next product's operand. LDS holds only what waves share: weights, keys, values and 2×2 groups.
#include "wave.h"

constexpr int WAVES = 4, THREADS = WAVES * LANES;
constexpr int CHANNELS = 64, KEYS = 96, HIDDEN = 256, MERGED = 96, FILTER = 12;
constexpr int TILES = CHANNELS / 16, KEY_TILES = KEYS / 16;
constexpr float EPS = 1e-6f, LOG2_E = 1.4426950408889634f, SCALE = 0.17677669529663687f;  // 1/√32

// Rows in LDS are padded by 16 bytes, so that the 16 rows of an operand start in different banks.
template <int ROWS, int COLUMNS> struct alignas(16) Matrix {
  static constexpr int STRIDE = COLUMNS + 8;
  Half rows[ROWS][STRIDE];

  // Places are counted in tiles.
  INLINE Operand operand(int down, int right) const {
    return load_operand(&rows[16 * down][16 * right], STRIDE);
  }
};

// The steps take turns in the same 27 KB, with a barrier between one's reads and the next's writes.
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

// A lane's share of its token

struct Token {
  Tile tiles[TILES];
};

struct Operands {
  Operand tiles[TILES];
};

typedef unsigned Words __attribute__((vector_size(sizeof(Operand))));

// `line` is this lane's own 16 values, of which it moves those that it holds.
INLINE Tile load_tile(const Half* line) {
  // Read as an operand, it takes one or two wide loads.
  const Operand values = load_operand(line, 0);
  Tile tile;
#pragma unroll
  for (int i = 0; i < TILE_VALUES; ++i) {
#ifdef __GFX11__
    // A shift picks the even or the odd value. Written as a choice, it becomes a slow indexed read.
    const unsigned pair = __builtin_bit_cast(Words, values)[i];
    tile[i] = __builtin_bit_cast(Half, static_cast<unsigned short>(pair >> (lane() & 16)));
#else
    tile[i] = values[i];
#endif
  }
  return tile;
}

template <class T> INLINE void store_tile(T* line, Tile tile) {
#pragma unroll
  for (int i = 0; i < TILE_VALUES; ++i) line[tile_row(i)] = T(tile[i]);
}

INLINE Token load_token(const Half* channels) {
  Token token;
#pragma unroll
  for (int t = 0; t < TILES; ++t) token.tiles[t] = load_tile(channels + 16 * t);
  return token;
}

INLINE void store_token(Half* channels, const Token& token) {
#pragma unroll
  for (int t = 0; t < TILES; ++t) store_tile(channels + 16 * t, token.tiles[t]);
}

// Values are summed over keys, so they are kept as [channel][key].
INLINE void store_value(Matrix<CHANNELS, KEYS>& values, int key, const Token& value) {
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < TILE_VALUES; ++i) values.rows[16 * t + tile_row(i)][key] = Half(value.tiles[t][i]);
}

// Over the lanes that share a token.
INLINE float token_sum(float value) {
#pragma unroll
  for (int distance = 16; distance < LANES; distance *= 2) value += __shfl_xor(value, distance);
  return value;
}

INLINE float token_max(float value) {
#pragma unroll
  for (int distance = 16; distance < LANES; distance *= 2) value = fmaxf(value, __shfl_xor(value, distance));
  return value;
}

INLINE Operand as_operand(Tile tile) {
  Operand operand;
#pragma unroll
  for (int i = 0; i < TILE_VALUES; ++i) {
#ifdef __GFX11__
    // Here an operand has all 16 values, and a token's two lanes hold the even and the odd ones.
    const float other = __shfl_xor(tile[i], 16);
    operand[2 * i] = Half(lane() < 16 ? tile[i] : other);
    operand[2 * i + 1] = Half(lane() < 16 ? other : tile[i]);
#else
    operand[i] = Half(tile[i]);
#endif
  }
  return operand;
}

INLINE Operands as_operands(const Token& token) {
  Operands operands;
#pragma unroll
  for (int t = 0; t < TILES; ++t) operands.tiles[t] = as_operand(token.tiles[t]);
  return operands;
}

INLINE Operands normed(Token token, const Half* gain) {
  float squares = 0;
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < TILE_VALUES; ++i) squares += token.tiles[t][i] * token.tiles[t][i];
  const float scale = rsqrtf(token_sum(squares) / CHANNELS + EPS);
#pragma unroll
  for (int t = 0; t < TILES; ++t) token.tiles[t] *= load_tile(gain + 16 * t) * scale;
  return as_operands(token);
}

// Products

// Copies 64 rows of an [in, out] matrix to LDS as [out][in], since an operand's neighbours are those
// that are summed over. A thread turns 4×4 values at a time, so each load and store moves 8 bytes.
template <int OUTPUTS, int ROWS> INLINE void stage(Matrix<ROWS, 64>& to, const Half* from, int stride) {
  using Four = Pack<Half, 4>;
  for (int square = threadIdx.x; square < 16 * (OUTPUTS / 4); square += THREADS) {
    const int in = square / (OUTPUTS / 4) * 4, out = square % (OUTPUTS / 4) * 4;
    Four rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = Four::load(from + (in + i) * stride + out);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      Four{{rows[0].values[j], rows[1].values[j], rows[2].values[j], rows[3].values[j]}}.store(&to.rows[out + j][in]);
  }
}

// `sum` plus 16 channels of tokens @ weights.
template <int ROWS>
INLINE Tile project(const Operands& tokens, const Matrix<ROWS, 64>& weights, int tile, Tile sum = Tile{}) {
#pragma unroll
  for (int k = 0; k < TILES; ++k) sum = multiply_add(weights.operand(tile, k), tokens.tiles[k], sum);
  return sum;
}

// All 64 channels.
INLINE Token project(const Operands& tokens, const Matrix<64, 64>& weights, Token sum = Token{}) {
#pragma unroll
  for (int t = 0; t < TILES; ++t) sum.tiles[t] = project(tokens, weights, t, sum.tiles[t]);
  return sum;
}

// The steps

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
