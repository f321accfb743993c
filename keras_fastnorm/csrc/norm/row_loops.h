// The inner loops of layer and RMS norms. A row is read from memory once, and again from the cache.
#pragma once

#include "norm/activations.h"
#include "norm/table.h"

namespace fastnorm {
namespace {

constexpr int kRowAhead = 1024;  // elements

template <class T>
FASTNORM_INLINE T* row_of(void* tensor, int64_t row, int width) {
  return tensor ? static_cast<T*>(tensor) + row * width : nullptr;
}
template <class T>
FASTNORM_INLINE const T* row_of(const void* tensor, int64_t row, int width) {
  return row_of<T>(const_cast<void*>(tensor), row, width);
}

// Sums about the row's first element, in double, as the batch norm's `moments` does.
template <class T>
void row_statistics(const RowNorm& norm, const T* x, float* statistics) {
  const float origin = norm.centered ? load(x, 1)[0] : 0;
  const Wide wide_origin = low_half(splat(origin));
  Wide low{}, high{}, low2{}, high2{};
  for_each_vector(norm.width, [&](int j, int n) FASTNORM_LAMBDA {
    fetch(x, j + kRowAhead);
    Vec v = load(x + j, n);
    for (int lane = n; lane < kLanes; ++lane) v[lane] = origin;
    const Wide a = low_half(v) - wide_origin, b = high_half(v) - wide_origin;
    low += a, high += b;
    low2 = mul_add(a, a, low2), high2 = mul_add(b, b, high2);
  });
  const double drift = norm.centered ? sum_lanes(low + high) / norm.width : 0;
  const double variance = sum_lanes(low2 + high2) / norm.width - drift * drift;
  statistics[0] = static_cast<float>(origin + drift);
  statistics[1] =
      static_cast<float>(1 / __builtin_sqrt((variance < 0 ? 0 : variance) + norm.epsilon));
}

template <class T>
void add_rows(const T* x, const T* addend, int width, T* sum) {
  for_each_vector(width, [&](int j, int n) FASTNORM_LAMBDA {
    fetch(x, j + kRowAhead), fetch(addend, j + kRowAhead), fetch(sum, j + kRowAhead);
    store(sum + j, load(x + j, n) + load(addend + j, n), n);
  });
}

template <class T>
struct Row {
  const T *x, *residual;
  const float *gamma, *beta;
  float mean, inverse;

  Row(const RowNorm& norm, const T* own, int64_t row)
      : x(own),
        residual(row_of<T>(norm.residual, row, norm.width)),
        gamma(norm.gamma),
        beta(norm.beta),
        mean(norm.statistics[2 * row]),
        inverse(norm.statistics[2 * row + 1]) {}

  FASTNORM_INLINE Vec unit(int j, int n) const { return (load(x + j, n) - mean) * inverse; }
  FASTNORM_INLINE Vec z(Vec unit, int j, int n) const {
    const Vec affine = mul_add(unit, load(gamma + j, n), load(beta + j, n));
    return residual ? affine + load(residual + j, n) : affine;
  }
};

template <class T, class Activation>
void rows_forward(const RowNorm& given, const RowOutputs& out, int64_t first, int64_t end) {
  const RowNorm norm = given;
  for (int64_t i = first; i < end; ++i) {
    const T* x = row_of<T>(norm.x, i, norm.width);
    if (T* sum = row_of<T>(out.sum, i, norm.width)) {
      add_rows(x, row_of<T>(out.addend, i, norm.width), norm.width, sum);
      x = sum;
    }
    row_statistics(norm, x, norm.statistics + 2 * i);
    const Row<T> row(norm, x, i);
    T* y = row_of<T>(out.y, i, norm.width);
    for_each_vector(norm.width, [&](int j, int n) FASTNORM_LAMBDA {
      fetch(y, j + kRowAhead);
      store(y + j, Activation::value(row.z(row.unit(j, n), j, n), norm.activation.parameter), n);
    });
  }
}

// With h = dy * activation'(z) * gamma: dx = inverse * (h - mean(h) - unit * mean(h * unit)),
// where an RMS norm has no mean(h).
template <class T>
void row_input_gradient(const RowNorm& norm, const Row<T> row, const float* h, const T* skip,
                        T* dx) {
  Wide sum{}, products{};
  for_each_vector(norm.width, [&](int j, int n) FASTNORM_LAMBDA {
    const Vec own = load(h + j, n), product = own * row.unit(j, n);
    sum += low_half(own) + high_half(own), products += low_half(product) + high_half(product);
  });
  const float offset = norm.centered ? static_cast<float>(sum_lanes(sum) / norm.width) : 0;
  const Vec slope = splat(static_cast<float>(-sum_lanes(products) / norm.width));
  for_each_vector(norm.width, [&](int j, int n) FASTNORM_LAMBDA {
    fetch(dx, j + kRowAhead);
    Vec own = mul_add(row.unit(j, n), slope, load(h + j, n) - offset) * row.inverse;
    if (skip) fetch(skip, j + kRowAhead), own += load(skip + j, n);
    store(dx + j, own, n);
  });
}

template <class T, class Activation>
void rows_backward(const RowNorm& given, const RowGradients& g, int64_t first, int64_t end,
                   float* dgamma, float* dbeta, float* spare) {
  const RowNorm norm = given;
  for (int64_t i = first; i < end; ++i) {
    const Row<T> row(norm, row_of<T>(norm.x, i, norm.width), i);
    const T* dy = row_of<T>(g.dy, i, norm.width);
    T* dresidual = row_of<T>(g.dresidual, i, norm.width);
    for_each_vector(norm.width, [&](int j, int n) FASTNORM_LAMBDA {
      fetch(row.x, j + kRowAhead), fetch(dy, j + kRowAhead);
      const Vec unit = row.unit(j, n);
      const Vec dz = Activation::backward(load(dy + j, n), row.z(unit, j, n), norm.activation);
      if (dresidual) store(dresidual + j, dz, n);
      store(dgamma + j, mul_add(dz, unit, load(dgamma + j)));
      store(dbeta + j, dz + load(dbeta + j));
      store(spare + j, dz * load(norm.gamma + j, n));
    });
    row_input_gradient(norm, row, spare, row_of<T>(g.skip, i, norm.width),
                       row_of<T>(g.dx, i, norm.width));
  }
}

}  // namespace
}  // namespace fastnorm
