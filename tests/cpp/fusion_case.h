// A prologue or an epilogue, and what it should give.
#pragma once

#include "buffers.h"
#include "fusion/epilogue.h"
#include "fusion/prologue.h"
#include "harness.h"

namespace fastnorm::testing {

// Exact sums, and those of the terms' sizes, which bound the rounding.
struct Exact {
  std::vector<double> sums, sizes;

  explicit Exact(size_t count) : sums(count), sizes(count) {}
  void add(int64_t i, double term) { sums[i] += term, sizes[i] += std::abs(term); }
  void check(const Floats& actual) const {
    for (size_t i = 0; i < sums.size(); ++i) {
      if (std::isnan(sums[i])) {
        CHECK(std::isnan(actual[i]));
      } else if (std::abs(sums[i]) > std::numeric_limits<float>::max()) {
        CHECK_NEAR(actual[i], sums[i] * kInfinity, 0);
      } else {
        CHECK_NEAR(actual[i], sums[i], 4 * kUlp * sizes[i]);
      }
    }
  }
};

// The bits of `kind` choose a norm, a residual, a gate, and a cheap or a costly activation.
struct FusionCase {
  int64_t images, pixels, channels;
  Floats vectors[4], residual, gate;
  Elementwise elementwise;

  FusionCase(int64_t count, int64_t each, int64_t width, int kind)
      : images(count),
        pixels(each),
        channels(width),
        residual(uniform(count * each * width, -1, 1, 11)),
        gate(uniform(kind & 4 ? count * width : 0, -1, 1, 12)) {
    for (unsigned i = 0; i < 4; ++i) vectors[i] = uniform(width, i == 1 ? .5f : -1, 1, 13 + i);
    if (kind & 1)
      elementwise = {vectors[0].data(), vectors[1].data(), vectors[2].data(), vectors[3].data(),
                     .1f};
    if (kind & 2) elementwise.residual = residual.data();
    if (kind & 24) elementwise.activation.name = kind & 8 ? "relu" : "silu";
  }

  Source source(const Floats& x) const {
    return {x.data(), channels, elementwise, gate.empty() ? nullptr : gate.data(), pixels};
  }

  // All of x through the ops, in a pass of their own, which is checked against their formula.
  Floats made(const Floats& x) const {
    Floats y(x.size(), kNan);
    source(x).read_all(images * pixels, y.data());
    for (size_t i = 0; i < x.size(); ++i) {
      const int64_t c = i % channels;
      double z = x[i];
      if (elementwise.mean)
        z = (z - vectors[0][c]) / std::sqrt(vectors[1][c] + .1) * vectors[2][c] + vectors[3][c];
      z += elementwise.residual ? residual[i] : 0;
      if (elementwise.activation.name[0] != 'l')
        z = elementwise.activation.name[0] == 'r' ? std::max(z, 0.) : z / (1 + std::exp(-z));
      z *= gate.empty() ? 1 : gate[i / channels / pixels * channels + c];
      CHECK_NEAR(y[i], z, 8 * kUlp * (std::abs(x[i]) + 2));
    }
    return y;
  }
};

}  // namespace fastnorm::testing
