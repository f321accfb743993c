// Activations that run inside the norm's kernels. To add one, define it and list it at the end;
// ops/activations.py holds its Python side.
//
// value(z, p) is the activation and backward(dy, z, a) is dy times its derivative, where p is
// a.parameter. A NaN in z must reach the value.
#pragma once

#include <cfloat>

#include "core/simd.h"
#include "fastnorm.h"

namespace fastnorm {
namespace {

struct Defaults {
  // Whether the output can stand in for z in the backward pass.
  static constexpr bool kOutputGivesSlope = false;
  // Whether writing the gradient out is cheaper than computing it in both backward passes.
  static constexpr bool kCostly = false;
  // How many `kink_slopes` it takes. If any, kink(i, p) is where kink i lies, and gives_slopes(a)
  // tells whether `backward` already has a's slopes there. It handles only one-sided derivatives.
  static constexpr int kKinks = 0;
};

// Wraps an activation to give any slopes at its kinks, at the price of two more comparisons.
template <class Activation>
struct WithAnySlopes : Activation {
  static constexpr bool kCostly = true;
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation& a) {
    Vec g = Activation::backward(dy, z, a);
    for (int i = 0; i < Activation::kKinks; ++i) {
      const Vec slope = splat(a.kink_slopes[i]);
      // A slope of 0 stops an infinite dy too, as a flat part does.
      g = z == Activation::kink(i, a.parameter) ? (slope == 0 ? Vec{} : dy * slope) : g;
    }
    return g;
  }
};

struct Linear : Defaults {
  static constexpr const char* kName = "linear";
  static constexpr bool kOutputGivesSlope = true;
  static FASTNORM_INLINE Vec value(Vec z, float) { return z; }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec, const fastnorm_activation&) { return dy; }
};

struct Relu : Defaults {
  static constexpr const char* kName = "relu";
  static constexpr bool kOutputGivesSlope = true;
  static FASTNORM_INLINE Vec value(Vec z, float) { return at_least(z, Vec{}); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    return z > 0 ? dy : Vec{};
  }
};

struct CappedRelu : Defaults {
  static constexpr const char* kName = "capped_relu";
  static constexpr bool kOutputGivesSlope = true;
  static constexpr int kKinks = 2;
  static FASTNORM_INLINE float kink(int i, float cap) { return i ? cap : 0; }
  static bool gives_slopes(const fastnorm_activation& a) {
    return a.kink_slopes[0] == 0 && (a.kink_slopes[1] == 0 || a.kink_slopes[1] == 1);
  }
  static FASTNORM_INLINE Vec value(Vec z, float cap) { return clamp(z, 0, cap); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation& a) {
    // The last z that passes dy: the cap if the slope there is 1, and else the float just below.
    const float last = a.parameter * (1 - (a.kink_slopes[1] != 1) * 0x1p-24f);
    return (z > 0) & (z <= last) ? dy : Vec{};
  }
};

struct LeakyRelu : Defaults {
  static constexpr const char* kName = "leaky_relu";
  static constexpr bool kOutputGivesSlope = true;
  static constexpr int kKinks = 1;
  static FASTNORM_INLINE float kink(int, float) { return 0; }
  static bool gives_slopes(const fastnorm_activation& a) {
    return a.kink_slopes[0] == a.parameter || a.kink_slopes[0] == 1;
  }
  static FASTNORM_INLINE Vec value(Vec z, float slope) { return z > 0 ? z : z * slope; }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation& a) {
    // For a slope of 1 at 0, the bound is just below 0. A subnormal bound might be read as zero.
    const float bound = (a.kink_slopes[0] == 1) * -FLT_MIN;
    return z > bound ? dy : dy * a.parameter;
  }
};

struct Silu : Defaults {
  static constexpr const char* kName = "silu";
  static constexpr bool kCostly = true;
  static FASTNORM_INLINE Vec value(Vec z, float) { return z / (1.f + exp(-z)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    const Vec sigmoid = 1.f / (1.f + exp(-z));
    return dy * sigmoid * mul_add(z, 1.f - sigmoid, splat(1));
  }
};

struct HardSilu : Defaults {
  static constexpr const char* kName = "hard_silu";
  static constexpr int kKinks = 2;
  static FASTNORM_INLINE float kink(int i, float) { return i ? 3 : -3; }
  static bool gives_slopes(const fastnorm_activation& a) {
    return a.kink_slopes[0] == 0 && a.kink_slopes[1] == 1;
  }
  static FASTNORM_INLINE Vec value(Vec z, float) { return z * (clamp(z + 3.f, 0, 6) * (1.f / 6)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    const Vec between = dy * mul_add(z, splat(1.f / 3), splat(0.5f));
    return z <= -3 ? Vec{} : z >= 3 ? dy : between;
  }
};

// z * P(z), where P is the normal distribution function.
struct Gelu : Defaults {
  static constexpr const char* kName = "gelu";
  static constexpr bool kCostly = true;
  static FASTNORM_INLINE Vec value(Vec z, float) { return z * below(z, bell(z)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    const Vec e = bell(z);
    return dy * mul_add(z * e, splat(0.398942280f), below(z, e));
  }

 private:
  static FASTNORM_INLINE Vec bell(Vec z) { return exp(z * z * -0.5f); }
  // P(-|z|) / bell(z) is smooth in t. The polynomial is a minimax fit, to 1.6e-7 of its value.
  static FASTNORM_INLINE Vec below(Vec z, Vec bell) {
    constexpr float kFit[] = {-0.157203361f, 0.206353948f, -0.0536840074f, 0.128561795f,
                              0.0999134481f, 0.120753959f, 0.119629301f};
    const Vec t = 1.f / mul_add(z < 0 ? -z : z, splat(0.3f), splat(1));
    Vec sum = splat(0.0356748439f);
    for (float coefficient : kFit) sum = mul_add(sum, t, splat(coefficient));
    const Vec tail = sum * t * bell;
    return z < 0 ? tail : 1.f - tail;
  }
};

// z * (1 + tanh(u / 2)) / 2 is z * sigmoid(u).
struct ApproximateGelu : Defaults {
  static constexpr const char* kName = "approximate_gelu";
  static constexpr bool kCostly = true;
  static FASTNORM_INLINE Vec value(Vec z, float) { return z / (1.f + exp(-u(z))); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    z = clamp(z, -9.5f, 9.5f);  // the slope is 0 or 1 by then, and further out e would overflow
    const Vec e = exp(-u(z)), sigmoid = 1.f / (1.f + e);
    const Vec slope = mul_add(z * z, splat(3 * kCubic), splat(kLinear));
    return dy * sigmoid * mul_add(z * (e * sigmoid), slope, splat(1));
  }

 private:
  static constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // sqrt(8 / pi)
  static FASTNORM_INLINE Vec u(Vec z) { return z * mul_add(z * z, splat(kCubic), splat(kLinear)); }
};

#define FASTNORM_ACTIVATIONS \
  Linear, Relu, CappedRelu, LeakyRelu, Silu, HardSilu, Gelu, ApproximateGelu

}  // namespace
}  // namespace fastnorm
