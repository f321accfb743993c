// A product whose operands are rounded to bfloat16 as they are copied into pairs along the depth.
// Tensors stay in float32, so no other kernel changes. Compiled with the real instructions, and
// with their stand-ins.
#include "gemm/bfloat16/instructions.h"
#include "gemm/fetcher.h"

namespace fastnorm {
namespace {

constexpr int kSide = 2 * kLanes;  // of a tile's sums, and also the depth of one of AMX's steps
constexpr int kPairs = kBlockDepth / 2, kLeftStride = kPairs / kLanes + 1;

struct Operands {
  Bits left[kSide][kLeftStride];               // some rows of a
  Bits right[kBlockColumns / kLanes][kPairs];  // all of b, 16 columns at a time
};
using Sums = Vec[kSide][2];

FASTNORM_INLINE int clipped(int count) { return count < 0 ? 0 : count < kLanes ? count : kLanes; }

// Rounds b to bfloat16 pairs, and pads the depth with zeros to whole steps.
void round_right(const Product& p, int steps, Operands& to) {
  const int width = active_isa().gemm.panel_columns;
  for (int j = 0; j < pieces(p.columns, kSide) * kSide; j += kLanes) {
    const int count = clipped(p.columns - j);
    const float* panel = p.panels + (count ? j / width * width * p.depth + j % width : 0);
    const auto row = [&](int k) FASTNORM_LAMBDA {
      if (k >= p.depth || width >= kLanes)
        return k < p.depth ? load(panel + k * width, count) : Vec{};
      Vec v{};
      for (int i = 0; i < count; ++i) v[i] = panel[(i / width * p.depth + k) * width + i % width];
      return v;
    };
    for (int k = 0; k < steps * kLanes; ++k)
      to.right[j / kLanes][k] = round_pairs(row(2 * k), row(2 * k + 1));
  }
}

// Transposes 16 x 16 words, by four rounds of interleaving rows i and i + 8.
FASTNORM_INLINE void transpose(Bits (&rows)[kLanes]) {
  const Bits low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  for (int round = 0; round < 4; ++round) {
    Bits next[kLanes];
    for (int i = 0; i < 8; ++i) {
      next[2 * i] = select_lanes(rows[i], low, rows[i + 8]);
      next[2 * i + 1] = select_lanes(rows[i], low + 8, rows[i + 8]);
    }
    memcpy(rows, next, sizeof next);
  }
}

// Rounds kSide rows of a, from `first` on, to bfloat16 pairs. Rows past the end are zeros.
void round_left(const Product& p, int first, int steps, Operands& to) {
  const auto part = [&](int64_t line, int offset, int count) FASTNORM_LAMBDA {
    return count > 0 ? load(p.a + line * p.a_stride + offset, clipped(count)) : Vec{};
  };
  for (int top = 0; top < kSide; top += kLanes) {
    const int row = first + top, rows = p.rows - row;
    for (int step = 0, k = 0; step < steps; ++step, k += kSide) {
      Bits block[kLanes];
      for (int i = 0, at = k; i < kLanes; ++i, at += 2) {
        const int depth = i < rows ? p.depth - k : 0;
        block[i] = p.transposed ? round_pairs(part(at, row, at < p.depth ? rows : 0),
                                              part(at + 1, row, at + 1 < p.depth ? rows : 0))
                                : round_both(part(row + i, k, depth),
                                             part(row + i, k + kLanes, depth - kLanes));
      }
      if (p.transposed) transpose(block);
      for (int i = 0; i < kLanes; ++i) to.left[top + i][step] = block[i];
    }
  }
}

// Each tile's `sum` multiplies the rows of `left` by column groups `group` and `group + 1`.

struct DotTile {
  void sum(const Operands& x, int group, int rows, int depth, Sums& to) const {
    constexpr int kRows = 8;
    for (int top = 0; top < rows; top += kRows) {
      Vec sums[kRows][2] = {};
      for (int k = 0; k < pieces(depth, 2); ++k) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          uint32_t pair;
          memcpy(&pair, reinterpret_cast<const char*>(x.left[top + i]) + 4 * k, sizeof pair);
          sums[i][0] = dot_pairs(sums[i][0], Bits{} + pair, x.right[group][k]);
          sums[i][1] = dot_pairs(sums[i][1], Bits{} + pair, x.right[group + 1][k]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) to[top + i][0] = sums[i][0], to[top + i][1] = sums[i][1];
    }
  }
};

struct AmxTile : TileRegisters {
  void sum(const Operands& x, int group, int, int depth, Sums& to) const {
    constexpr int kLeft = sizeof x.left[0], kRight = sizeof(Bits), kSums = sizeof to[0];
    fence();
    FASTNORM_TILE_ZERO(0);
    FASTNORM_TILE_ZERO(1);
    FASTNORM_TILE_ZERO(2);
    FASTNORM_TILE_ZERO(3);
    for (int step = 0; step < pieces(depth, kSide); ++step) {
      FASTNORM_TILE_LOAD(4, &x.left[0][step], kLeft);
      FASTNORM_TILE_LOAD(6, &x.right[group][step * kLanes], kRight);
      FASTNORM_TILE_DOT(0, 4, 6);
      FASTNORM_TILE_LOAD(7, &x.right[group + 1][step * kLanes], kRight);
      FASTNORM_TILE_DOT(1, 4, 7);
      FASTNORM_TILE_LOAD(5, &x.left[kLanes][step], kLeft);
      FASTNORM_TILE_DOT(2, 5, 6);
      FASTNORM_TILE_DOT(3, 5, 7);
    }
    FASTNORM_TILE_STORE(0, &to[0][0], kSums);
    FASTNORM_TILE_STORE(1, &to[0][1], kSums);
    FASTNORM_TILE_STORE(2, &to[kLanes][0], kSums);
    FASTNORM_TILE_STORE(3, &to[kLanes][1], kSums);
    fence();
  }
};

Operands& operands() {
  static thread_local Operands own;
  return own;
}

template <class Tile>
void multiply(const Product& given) {
  const Product p = given;
  Operands& x = operands();
  const int steps = pieces(p.depth, kSide),
            tiles = pieces(p.rows, kSide) * pieces(p.columns, kSide);
  Fetcher fetchers[] = {{p.ahead[0], tiles}, {p.ahead[1], tiles}, {p.ahead[2], tiles}};
  const Tile tile{};
  round_right(p, steps, x);
  for (int row = 0; row < p.rows; row += kSide) {
    const int rows = p.rows - row < kSide ? p.rows - row : kSide;
    round_left(p, row, steps, x);
    for (int column = 0; column < p.columns; column += kSide) {
      for (Fetcher& fetcher : fetchers) fetcher.step();
      Sums sums;
      tile.sum(x, column / kLanes, rows, p.depth, sums);
      for (int half = 0, j = column; half < 2 && j < p.columns; ++half, j += kLanes) {
        const int count = clipped(p.columns - j);
        for (int64_t i = 0; i < rows; ++i) {
          const Vec start = p.start ? load(p.start + (row + i) * p.start_stride + j, count) : Vec{};
          store(p.out + (row + i) * p.out_stride + j, sums[i][half] + start, count);
        }
      }
    }
  }
}

}  // namespace

extern const RoundedTile amx_tile, dot_tile, amx_stand_in, dot_stand_in;
#if defined(FASTNORM_AVX512)
const RoundedTile amx_tile{"amx", multiply<AmxTile>, true};
const RoundedTile dot_tile{"avx512_bf16", multiply<DotTile>, false};
#else
const RoundedTile amx_stand_in{"amx_stand_in", multiply<AmxTile>, true};
const RoundedTile dot_stand_in{"avx512_bf16_stand_in", multiply<DotTile>, false};
#endif

}  // namespace fastnorm
