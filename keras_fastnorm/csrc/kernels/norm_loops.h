// Batch normalization's inner loops, over one tile. isa.h gives their formulas.
#pragma once

#include "kernels/activations.h"
#include "kernels/isa.h"

namespace fastnorm {
namespace {

// Calls body(element index, column in the tile, lanes), in memory order.
template <class Body>
FASTNORM_INLINE void for_each_in(const Tile tile, Body body) {
  for (int row = 0; row < tile.rows; ++row) {
    const int64_t start = tile.offset + row * tile.stride;
    for_each_vector(tile.width, [&](int j, int n) FASTNORM_LAMBDA { body(start + j, j, n); });
  }
}

// Float sums over a tile's few rows. Longer sums are kept in double.
struct TileSums {
  alignas(64) float first[kMaxTileWidth], second[kMaxTileWidth];

  explicit TileSums(int width) {
    for (int j = 0; j < width; j += kLanes) {
      store(first + j, Vec{});
      store(second + j, Vec{});
    }
  }
  FASTNORM_INLINE void add(int j, Vec a, Vec b) {
    store(first + j, load(first + j) + a);
    store(second + j, mul_add(a, b, load(second + j)));
  }
};

// Sums of d and d^2 in double, where d = x - (the tile's first row). In float, one outlier would
// swallow the rest of a sum; without the shift, a large mean would cancel.
struct MomentSums {
  alignas(64) float shift[kMaxTileWidth];
  Wide first[kMaxTileWidth / kLanes][2], second[kMaxTileWidth / kLanes][2];

  // Several rows at once, so that the sums go to memory less often.
  template <int Rows, class T>
  FASTNORM_INLINE void add(const T* x, int64_t stride, int width) {
    for_each_vector(width, [&](int j, int n) FASTNORM_LAMBDA {
      Wide* sum = first[j / kLanes];
      Wide* squares = second[j / kLanes];
      const Vec origin = load(shift + j);
      const Wide low_origin = low_half(origin), high_origin = high_half(origin);
      Wide low = sum[0], high = sum[1], low_squares = squares[0], high_squares = squares[1];
      for (int row = 0; row < Rows; ++row) {
        const Vec v = load(x + row * stride + j, n);
        const Wide a = low_half(v) - low_origin, b = high_half(v) - high_origin;
        low += a;
        high += b;
        low_squares = mul_add(a, a, low_squares);
        high_squares = mul_add(b, b, high_squares);
      }
      sum[0] = low, sum[1] = high, squares[0] = low_squares, squares[1] = high_squares;
    });
  }
};

template <class T>
void moments(const NormOperands& operands, const Tile& tile, Sums sums) {
  const T* x = static_cast<const T*>(operands.x) + tile.offset;
  MomentSums local;
  for_each_vector(tile.width, [&](int j, int n) FASTNORM_LAMBDA {
    store(local.shift + j, load(x + j, n));
    for (int h = 0; h < 2; ++h) local.first[j / kLanes][h] = local.second[j / kLanes][h] = Wide{};
  });
  int row = 0;
  for (; row + 4 <= tile.rows; row += 4) local.add<4>(x + row * tile.stride, tile.stride, tile.width);
  for (; row < tile.rows; ++row) local.add<1>(x + row * tile.stride, tile.stride, tile.width);

  // GCC and Clang let a vector alias its element type.
  const double* first = reinterpret_cast<const double*>(local.first);
  const double* second = reinterpret_cast<const double*>(local.second);
  const double rows = tile.rows;
  for (int j = 0; j < tile.width; ++j) {
    const double shift = local.shift[j];
    sums.first[j] += first[j] + rows * shift;
    sums.second[j] += second[j] + shift * (2 * first[j] + rows * shift);
  }
}

// A copy of the operands that stores can't alias, so that the pointers stay in registers.
template <class T, class Activation>
struct View {
  const T *x, *residual, *dy, *y;
  T* out;
  const float *mean, *scale, *offset;
  float parameter;

  View(const NormOperands& o, int64_t column)
      : x(static_cast<const T*>(o.x)),
        residual(static_cast<const T*>(o.residual)),
        dy(static_cast<const T*>(o.dy)),
        y(static_cast<const T*>(o.y)),
        out(static_cast<T*>(o.out)),
        mean(o.mean + column),
        scale(o.scale + column),
        offset(o.offset + column),
        parameter(o.parameter) {}

  FASTNORM_INLINE Vec d(int64_t i, int j, int n) const { return load(x + i, n) - load(mean + j); }
  FASTNORM_INLINE Vec z(Vec d, int64_t i, int j, int n) const {
    const Vec norm = mul_add(d, load(scale + j), load(offset + j));
    return residual ? norm + load(residual + i, n) : norm;
  }
  FASTNORM_INLINE Vec g(Vec d, int64_t i, int j, int n) const {
    return Activation::backward(load(dy + i, n), y ? load(y + i, n) : z(d, i, j, n), parameter);
  }
};

template <class T, class Activation>
void forward(const NormOperands& operands, const Tile& tile) {
  const View<T, Activation> v(operands, tile.column);
  for_each_in(tile, [&](int64_t i, int j, int n) FASTNORM_LAMBDA {
    store(v.out + i, Activation::value(v.z(v.d(i, j, n), i, j, n), v.parameter), n);
  });
}

template <class T, class Activation>
void backward_sums(const NormOperands& operands, const Tile& tile, Sums sums) {
  const View<T, Activation> v(operands, tile.column);
  TileSums local(tile.width);
  for_each_in(tile, [&](int64_t i, int j, int n) FASTNORM_LAMBDA {
    const Vec d = v.d(i, j, n), g = v.g(d, i, j, n);
    local.add(j, g, d);
    if (v.out) store(v.out + i, g, n);
  });
  for (int j = 0; j < tile.width; ++j) {
    sums.first[j] += local.first[j];
    sums.second[j] += local.second[j];
  }
}

template <class T, class Activation>
void backward_input(const NormOperands& operands, const Tile& tile) {
  const View<T, Activation> v(operands, tile.column);
  if (!operands.dx_slope) {
    // Fixed statistics. An infinite x must not reach dx through a slope of zero.
    for_each_in(tile, [&](int64_t i, int j, int n) FASTNORM_LAMBDA {
      store(v.out + i, v.g(v.d(i, j, n), i, j, n) * load(v.scale + j), n);
    });
    return;
  }
  const float* slope = operands.dx_slope + tile.column;
  const float* offset = operands.dx_offset + tile.column;
  for_each_in(tile, [&](int64_t i, int j, int n) FASTNORM_LAMBDA {
    const Vec d = v.d(i, j, n), through_moments = mul_add(d, load(slope + j), load(offset + j));
    store(v.out + i, mul_add(v.g(d, i, j, n), load(v.scale + j), through_moments), n);
  });
}

template <class T, class A>
constexpr NormKernels kNormKernels = {moments<T>, forward<T, A>, backward_sums<T, A>,
                                      backward_input<T, A>};

template <class... A>
const NormKernels* find_norm(const char* activation, DType dtype) {
  static constexpr struct {
    const char* name;
    NormKernels by_dtype[3];
  } kTable[] = {
      {A::kName, {kNormKernels<float, A>, kNormKernels<Half, A>, kNormKernels<BFloat16, A>}}...};
  for (const auto& entry : kTable) {
    if (strcmp(entry.name, activation) == 0) return &entry.by_dtype[static_cast<int>(dtype)];
  }
  return nullptr;
}

}  // namespace
}  // namespace fastnorm
