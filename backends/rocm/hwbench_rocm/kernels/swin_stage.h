// How swin_stage keeps tokens in registers, and multiplies them by weights in LDS.
//
// A wave holds 16 tokens, two rows of the window. Every product is taken transposed, as
// weightsᵀ·tokensᵀ. A lane then holds channels of one token, number lane % 16, so norms and
// softmaxes need few shuffles, and a result is already laid out as the next product's operand.
#pragma once

#include "wave.h"

constexpr int WAVES = 4, THREADS = WAVES * LANES;
constexpr int CHANNELS = 64, TILES = CHANNELS / 16;
constexpr float EPS = 1e-6f;

// Rows in LDS are padded by 16 bytes against bank conflicts: the 16 rows of an operand then start
// in different banks.
template <int ROWS, int COLUMNS> struct alignas(16) Matrix {
  static constexpr int STRIDE = COLUMNS + 8;
  Half rows[ROWS][STRIDE];

  // Places are counted in tiles.
  INLINE Operand operand(int down, int right) const {
    return load_operand(&rows[16 * down][16 * right], STRIDE);
  }
};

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
// that are summed over. A thread transposes 4×4 values at a time, so each load and store moves 8 bytes.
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
