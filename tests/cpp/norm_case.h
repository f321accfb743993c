// One batch normalization with random operands, and its results in double precision.
#pragma once

#include <string>

#include "buffers.h"
#include "harness.h"
#include "norm/norm.h"

namespace fastnorm::testing {

struct Activation {
  const char* name;
  float parameter;
  bool slope_from_output;
  std::vector<double> kinks;
  double (*value)(double z);
  double (*slope)(double z);
  float kink_slopes[2] = {};

  fastnorm_activation given() const { return {name, parameter, {kink_slopes[0], kink_slopes[1]}}; }
  double slope_at(double z) const {
    const auto kink = std::find(kinks.begin(), kinks.end(), z);
    return kink == kinks.end() ? slope(z) : kink_slopes[kink - kinks.begin()];
  }
};

inline double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }
inline double below(double z) { return std::erfc(-z / std::sqrt(2)) / 2; }
inline double near_erf(double z) {
  return std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z));
}

// clang-format off
inline const Activation kUsual[] = {
    {"linear", 0, true, {},
     [](double z) { return z; },
     [](double) { return 1.0; }},
    {"relu", 0, true, {0},
     [](double z) { return std::max(z, 0.0); },
     [](double z) { return z > 0 ? 1.0 : 0; }},
    {"capped_relu", 1.5, true, {0, 1.5},
     [](double z) { return std::clamp(z, 0.0, 1.5); },
     [](double z) { return z > 0 && z < 1.5 ? 1.0 : 0; }},
    {"leaky_relu", 0.25, true, {0},
     [](double z) { return z > 0 ? z : z / 4; },
     [](double z) { return z > 0 ? 1 : 0.25; },
     {0.25}},
    {"silu", 0, false, {},
     [](double z) { return z * sigmoid(z); },
     [](double z) { return sigmoid(z) * (1 + z * sigmoid(-z)); }},
    {"hard_silu", 0, false, {-3, 3},
     [](double z) { return z * std::clamp(z + 3, 0.0, 6.0) / 6; },
     [](double z) { return z < -3 ? 0 : z > 3 ? 1 : z / 3 + 0.5; },
     {0, 1}},
    {"gelu", 0, false, {},
     [](double z) { return z * below(z); },
     [](double z) { return below(z) + z * std::exp(-z * z / 2) / std::sqrt(2 * M_PI); }},
    {"approximate_gelu", 0, false, {},
     [](double z) { return z * (1 + near_erf(z)) / 2; },
     [](double z) {
       const double t = near_erf(z), inner = std::sqrt(2 / M_PI) * (1 + 0.134145 * z * z);
       return (1 + t + z * (1 - t * t) * inner) / 2;
     }},
};
// clang-format on
inline const Activation &kLinear = kUsual[0], &kRelu = kUsual[1];

// Those, and then with the slopes of a kink's other side, and of neither.
inline const std::vector<Activation> kActivations = [] {
  std::vector<Activation> all(std::begin(kUsual), std::end(kUsual));
  const auto add = [&](Activation a, float lower, float upper, bool slope_from_output) {
    a.kink_slopes[0] = lower, a.kink_slopes[1] = upper, a.slope_from_output = slope_from_output;
    all.push_back(a);
  };
  const Activation &capped = kUsual[2], &leaky = kUsual[3], &hard_silu = kUsual[5];
  add(capped, 0, 1, false), add(leaky, 1, 0, true);
  add(capped, 0, .5, false), add(capped, .375, 0, false), add(leaky, .375, 0, true);
  add(hard_silu, .375, .625, false);
  return all;
}();

inline int64_t channel_of(Extent extent, int64_t i) { return i / extent.inner % extent.channels; }

inline std::string describe(Extent e, Format format) {
  return std::to_string(e.outer) + "x" + std::to_string(e.channels) + "x" +
         std::to_string(e.inner) + " " + format.name;
}

struct Moments {
  Floats mean, variance;
};

inline Moments moments_of(Extent extent, Format format, Tensor& x) {
  Moments moments{Floats(extent.channels, -1), Floats(extent.channels, -1)};
  compute_moments(extent, format.dtype, x.data(), moments.mean.data(), moments.variance.data());
  return moments;
}

// How the backward pass learns of a residual.
enum class Shortcut { kNone, kResidual, kOutput };

struct Gradients {
  Tensor dx, dresidual;
  Floats dgamma, dbeta;

  bool operator==(const Gradients& other) const {
    return dx == other.dx && dresidual == other.dresidual && same_bits(dgamma, other.dgamma) &&
           same_bits(dbeta, other.dbeta);
  }
};

struct NormCase {
  static constexpr float kEpsilon = 1e-3f;

  Extent extent;
  Format format;
  const Activation& activation;
  Shortcut shortcut;
  Tensor x, residual, dy;
  Floats gamma, beta;
  Moments moments;

  NormCase(Extent e, Format f, const Activation& a, Shortcut s)
      : extent(e),
        format(f),
        activation(a),
        shortcut(s),
        x(f, uniform(e.size(), -2, 4, 1)),
        residual(f, uniform(e.size(), -1, 1, 2)),
        dy(f, uniform(e.size(), -1, 2, 3)),
        gamma(uniform(e.channels, -2, 2.5, 4)),
        beta(uniform(e.channels, -1, 1, 5)),
        moments(moments_of(e, f, x)) {
    // At a kink, rounding decides the slope.
    for (int64_t i = 0; i < e.size(); ++i) {
      for (double kink : a.kinks) {
        if (std::abs(z(i) - kink) < 0.01) dy.set(i, 0);
      }
    }
  }

  std::string name() const {
    const char* shortcuts[] = {"", " and a residual", " and a residual, from the output"};
    return describe(extent, format) + " " + activation.name + shortcuts[static_cast<int>(shortcut)];
  }

  double inverse(int64_t c) const { return 1 / std::sqrt(double{moments.variance[c]} + kEpsilon); }
  double unit(int64_t i) const {
    const int64_t c = channel_of(extent, i);
    return (x[i] - moments.mean[c]) * inverse(c);
  }
  double z(int64_t i) const {
    const int64_t c = channel_of(extent, i);
    return unit(i) * gamma[c] + beta[c] + (shortcut == Shortcut::kNone ? 0 : residual[i]);
  }

  Norm norm() {
    Norm norm{};
    norm.extent = extent;
    norm.dtype = format.dtype;
    norm.x = x.data();
    norm.residual = shortcut == Shortcut::kNone ? nullptr : residual.data();
    norm.mean = moments.mean.data();
    norm.variance = moments.variance.data();
    norm.gamma = gamma.data();
    norm.beta = beta.data();
    norm.epsilon = kEpsilon;
    norm.activation = activation.given();
    return norm;
  }

  Tensor forward() {
    Tensor y(format, extent.size());
    normalize(norm(), y.data());
    return y;
  }

  // `over_dy` is the result that shares its buffer with dy, if any.
  Gradients backward(bool batch_statistics, Tensor Gradients::* over_dy = nullptr) {
    const Tensor blank(format, extent.size());
    Gradients out{blank, blank, Floats(extent.channels, kNan), Floats(extent.channels, kNan)};
    Tensor y = shortcut == Shortcut::kOutput ? forward() : Tensor(format, 0);
    Norm operands = norm();
    NormGradients gradients{};
    gradients.dy = over_dy ? (out.*over_dy = dy).data() : dy.data();
    if (shortcut == Shortcut::kOutput) {
      gradients.y = y.data();
      operands.residual = nullptr;
    }
    gradients.batch_statistics = batch_statistics;
    gradients.dx = out.dx.data();
    gradients.dresidual = shortcut == Shortcut::kNone ? nullptr : out.dresidual.data();
    gradients.dgamma = out.dgamma.data();
    gradients.dbeta = out.dbeta.data();
    normalize_backward(operands, gradients);
    return out;
  }
};

}  // namespace fastnorm::testing
