// Batch normalization's inner loops, over one tile. table.h gives their formulas.
#pragma once

#include "norm/activations.h"
#include "norm/table.h"

namespace fastnorm {
namespace {

// An element's index, and the index to prefetch with it.
struct At {
  int64_t now, later;
};

// One vector's worth of columns, in `Count` consecutive rows of a tile.
template <int Count>
struct Rows {
  At start, step;
  int column, lanes;

  // Calls body(At) for each row.
  template <class Body>
  FASTNORM_INLINE void each(Body body) const {
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      body(At{start.now + row * step.now, start.later + row * step.later});
    }
  }

  template <class T>
  FASTNORM_INLINE Vec read(const T* base, At at) const {
    fetch(base, at.later);
    return load(base + at.now, lanes);
  }
  template <class T>
  FASTNORM_INLINE void write(T* base, At at, Vec v) const {
    fetch(base, at.later);
    store(base + at.now, v, lanes);
  }
};

// Calls body(Rows) over a tile. Rows taken side by side share their per-channel loads and sums,
// but the hardware prefetcher loses track of them; so we fetch ahead, in memory order.
template <class Body>
FASTNORM_INLINE void for_each_in(const Tile tile, Body body) {
  constexpr int kRows = 2, kElementsAhead = 512;
  const int64_t ahead = (1 + kElementsAhead / (kRows * tile.width)) * kRows * tile.stride;
  const bool dense = tile.stride == tile.width;
  const int64_t pace = dense ? kRows : 1;
  const At step{tile.stride, dense ? kLanes : tile.stride};
  int64_t start = tile.offset;
  int row = 0;
  for (; row + kRows <= tile.rows; row += kRows, start += kRows * tile.stride) {
    for_each_vector(tile.width, [&](int j, int n) FASTNORM_LAMBDA {
      body(Rows<kRows>{{start + j, start + ahead + j * pace}, step, j, n});
    });
  }
  for (; row < tile.rows; ++row, start += tile.stride) {
    for_each_vector(tile.width, [&](int j, int n) FASTNORM_LAMBDA {
      body(Rows<1>{{start + j, start + j}, step, j, n});
    });
  }
}

// Sums d and d^2 in double, where d = x - (the tile's first row). In float, one outlier would
// swallow the rest of a sum; without the shift, a large mean would cancel. An infinite shift is
// dropped, since it would turn an infinite mean into NaN.
template <class T>
void moments(const NormOperands& operands, const Tile& tile, Sums sums) {
  const T* x = static_cast<const T*>(operands.x);
  alignas(64) float shift[kMaxTileWidth];
  Wide first[2 * kMaxTileWidth / kLanes], second[2 * kMaxTileWidth / kLanes];
  for_each_vector(tile.width, [&](int j, int n) FASTNORM_LAMBDA {
    const Vec origin = load(x + tile.offset + j, n);
    store(shift + j, origin - origin == 0 ? origin : Vec{});
    const int at = 2 * j / kLanes;
    first[at] = first[at + 1] = second[at] = second[at + 1] = Wide{};
  });
  for_each_in(tile, [&](auto rows) FASTNORM_LAMBDA {
    const unsigned at = 2 * static_cast<unsigned>(rows.column) / kLanes;
    const Vec origin = load(shift + rows.column);
    const Wide low_origin = low_half(origin), high_origin = high_half(origin);
    Wide low = first[at], high = first[at + 1], low2 = second[at], high2 = second[at + 1];
    rows.each([&](At i) FASTNORM_LAMBDA {
      const Vec v = rows.read(x, i);
      const Wide a = low_half(v) - low_origin, b = high_half(v) - high_origin;
      low += a, high += b;
      low2 = mul_add(a, a, low2), high2 = mul_add(b, b, high2);
    });
    first[at] = low, first[at + 1] = high, second[at] = low2, second[at + 1] = high2;
  });

  // A vector may alias its element type.
  const double* d = reinterpret_cast<const double*>(first);
  const double* d2 = reinterpret_cast<const double*>(second);
  const double count = tile.rows;
  for (int j = 0; j < tile.width; ++j) {
    sums.first[j] += d[j] + count * shift[j];
    sums.second[j] += d2[j] + shift[j] * (2 * d[j] + count * shift[j]);
  }
}

// What a pass reads besides x and dy, as a template argument to keep branches out of the loops.
// Beside a costly activation branches are free, so kWhatIsSet compiles one loop in place of three.
enum Extra { kNothing, kResidual, kOutput, kWhatIsSet };

// The operands at some rows. It is a copy that stores can't alias, so it stays in registers.
template <class T, class Activation, Extra With, class R>
struct View {
  const NormOperands& o;
  R rows;
  Vec mean, scale, offset;

  FASTNORM_INLINE Vec read(const void* base, At i) const {
    return rows.read(static_cast<const T*>(base), i);
  }
  FASTNORM_INLINE void write(At i, Vec v) const {
    if (sizeof(T) == sizeof(float) && rows.lanes == kLanes && o.streams) {
      return stream(static_cast<float*>(o.out) + i.now, v);
    }
    rows.write(static_cast<T*>(o.out), i, v);
  }
  FASTNORM_INLINE Vec d(At i) const { return read(o.x, i) - mean; }
  FASTNORM_INLINE Vec z(Vec d, At i) const {
    if (With == kOutput || (With == kWhatIsSet && Activation::kOutputGivesSlope && o.y))
      return read(o.y, i);
    const Vec norm = mul_add(d, scale, offset);
    const bool adds = With == kResidual || (With == kWhatIsSet && o.residual);
    return adds ? norm + read(o.residual, i) : norm;
  }
  FASTNORM_INLINE Vec g(Vec d, At i) const {
    return Activation::backward(read(o.dy, i), z(d, i), o.activation);
  }
};

// Calls body(View) over a tile.
template <class T, class Activation, Extra With, class Body>
FASTNORM_INLINE void for_each_view(const NormOperands o, const Tile tile, Body body) {
  for_each_in(tile, [&](auto rows) FASTNORM_LAMBDA {
    const int64_t j = tile.column + rows.column;
    body(View<T, Activation, With, decltype(rows)>{o, rows, load(o.mean + j), load(o.scale + j),
                                                   load(o.offset + j)});
  });
  if (o.streams) end_streaming();
}

template <class T, class Activation>
void forward(const NormOperands& operands, const Tile& tile) {
  const auto body = [](const auto& v) FASTNORM_LAMBDA {
    v.rows.each([&](At i) FASTNORM_LAMBDA {
      v.write(i, Activation::value(v.z(v.d(i), i), v.o.activation.parameter));
    });
  };
  if constexpr (Activation::kCostly) {
    for_each_view<T, Activation, kWhatIsSet>(operands, tile, body);
  } else if (operands.residual) {
    for_each_view<T, Activation, kResidual>(operands, tile, body);
  } else {
    for_each_view<T, Activation, kNothing>(operands, tile, body);
  }
}

// The sums over a tile's few rows are in float, and longer ones in double.
template <class T, class Activation, Extra With>
void backward_sums_with(const NormOperands& operands, const Tile& tile, Sums sums) {
  alignas(64) float first[kMaxTileWidth], second[kMaxTileWidth];
  for (int j = 0; j < tile.width; j += kLanes) store(first + j, Vec{}), store(second + j, Vec{});
  for_each_view<T, Activation, With>(operands, tile, [&](const auto& v) FASTNORM_LAMBDA {
    Vec sum{}, products{};
    v.rows.each([&](At i) FASTNORM_LAMBDA {
      const Vec d = v.d(i), g = v.g(d, i);
      sum += g;
      products = mul_add(g, d, products);
      if (With == kWhatIsSet ? v.o.out != nullptr : With != kNothing) v.write(i, g);
    });
    const int j = v.rows.column;
    store(first + j, load(first + j) + sum);
    store(second + j, load(second + j) + products);
  });
  for (int j = 0; j < tile.width; ++j) {
    sums.first[j] += first[j];
    sums.second[j] += second[j];
  }
}

// Whether the first backward pass stores g for the second. Not in half precision, which rounds g.
template <class T, class Activation>
constexpr bool kKeepsG = Activation::kCostly && sizeof(T) == sizeof(float);

template <class T, class Activation>
void backward_sums(const NormOperands& operands, const Tile& tile, Sums sums) {
  if constexpr (Activation::kCostly) {
    backward_sums_with<T, Activation, kWhatIsSet>(operands, tile, sums);
  } else if (operands.residual) {
    backward_sums_with<T, Activation, kResidual>(operands, tile, sums);
  } else if (!operands.y) {
    backward_sums_with<T, Activation, kNothing>(operands, tile, sums);
  } else if constexpr (Activation::kOutputGivesSlope) {
    backward_sums_with<T, Activation, kOutput>(operands, tile, sums);
  }
}

template <class T, class Activation>
void backward_input(const NormOperands& operands, const Tile& tile) {
  const auto pass = [&](bool fixed_statistics) FASTNORM_LAMBDA {
    const int64_t first = tile.column;
    for_each_view<T, Activation, kNothing>(operands, tile, [&](const auto& v) FASTNORM_LAMBDA {
      const int64_t j = first + v.rows.column;
      const Vec slope = fixed_statistics ? Vec{} : load(v.o.dx_slope + j);
      const Vec offset = fixed_statistics ? Vec{} : load(v.o.dx_offset + j);
      v.rows.each([&](At i) FASTNORM_LAMBDA {
        const Vec d = v.d(i), g = v.g(d, i);
        // An infinite x must not reach dx through a slope of zero.
        v.write(i, fixed_statistics ? g * v.scale : mul_add(g, v.scale, mul_add(d, slope, offset)));
      });
    });
  };
  if constexpr (Activation::kCostly) {
    pass(!operands.dx_slope);
  } else {
    operands.dx_slope ? pass(false) : pass(true);
  }
}

template <class Activation>
void elementwise(const ElementwiseRows& given, const ElementwiseTables& tables) {
  const ElementwiseRows s = given;
  const ElementwiseTables t = tables;
  const int64_t ahead = (1 + 512 / s.width) * s.x_stride;
  const auto rows = [&](int64_t first, auto count) FASTNORM_LAMBDA {
    for_each_vector(s.width, [&](int j, int n) FASTNORM_LAMBDA {
      const Vec mean = load(t.mean + j), scale = load(t.scale + j), offset = load(t.offset + j);
#pragma GCC unroll 4
      for (int64_t row = first; row < first + count.kValue; ++row) {
        const int64_t at = row * s.x_stride + j;
        fetch(s.x, at + 2 * ahead);
        Vec z = mul_add(load(s.x + at, n) - mean, scale, offset);
        if (s.residual) fetch(s.residual, at + 2 * ahead), z += load(s.residual + at, n);
        z = Activation::value(z, t.parameter);
        store(s.out + row * s.out_stride + j, s.gate ? z * load(s.gate + j, n) : z, n);
      }
    });
  };
  int64_t row = 0;
  for (; row + 4 <= s.count; row += 4) rows(row, Constant<4>{});
  for (; row < s.count; ++row) rows(row, Constant<1>{});
}

}  // namespace
}  // namespace fastnorm
