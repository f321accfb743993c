// Activations that run inside the norm's kernels. To add one, define it and list it at the end;
// ops/epilogue.py holds its other half.
//
// value(z, p) is the activation and backward(dy, z, a) is dy times its derivative, where p is
// a.parameter. A NaN in z must reach the value.
#pragma once

#include "core/simd.h"
#include "fastnorm.h"

namespace fastnorm {
namespace {

// dy * slope where z is at the kink, at the end of a flat part. A slope of 0 is skipped, so that
// an infinite dy gives no NaN there: a saved output lies at the kink all over that part.
FASTNORM_INLINE Vec at_kink(Vec dy, Vec z, float kink, float slope, Vec elsewhere) {
  return slope == 0 ? elsewhere : z == kink ? dy * slope : elsewhere;
}

struct Linear {
  static constexpr const char* kName = "linear";
  static FASTNORM_INLINE Vec value(Vec z, float) { return z; }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec, const fastnorm_activation&) { return dy; }
};

struct Relu {
  static constexpr const char* kName = "relu";
  static FASTNORM_INLINE Vec value(Vec z, float) { return at_least(z, Vec{}); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    return z > 0 ? dy : Vec{};
  }
};

struct CappedRelu {
  static constexpr const char* kName = "capped_relu";
  static FASTNORM_INLINE Vec value(Vec z, float cap) { return clamp(z, 0, cap); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation& a) {
    const Vec g = (z > 0) & (z < a.parameter) ? dy : Vec{};
    return at_kink(dy, z, a.parameter, a.kink_slopes[1], at_kink(dy, z, 0, a.kink_slopes[0], g));
  }
};

struct LeakyRelu {
  static constexpr const char* kName = "leaky_relu";
  static FASTNORM_INLINE Vec value(Vec z, float slope) { return z > 0 ? z : z * slope; }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation& a) {
    return z > 0 ? dy : dy * (z == 0 ? splat(a.kink_slopes[0]) : splat(a.parameter));
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  static FASTNORM_INLINE Vec value(Vec z, float) { return z / (1.f + exp(-z)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation&) {
    const Vec sigmoid = 1.f / (1.f + exp(-z));
    return dy * sigmoid * mul_add(z, 1.f - sigmoid, splat(1));
  }
};

struct HardSilu {
  static constexpr const char* kName = "hard_silu";
  static FASTNORM_INLINE Vec value(Vec z, float) { return z * (clamp(z + 3.f, 0, 6) * (1.f / 6)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, const fastnorm_activation& a) {
    Vec slope = mul_add(z, splat(1.f / 3), splat(0.5f));
    slope = z == -3 ? splat(a.kink_slopes[0]) : z == 3 ? splat(a.kink_slopes[1]) : slope;
    return z < -3 ? Vec{} : z > 3 ? dy : dy * slope;
  }
};

// z * P(z), where P is the normal distribution function.
struct Gelu {
  static constexpr const char* kName = "gelu";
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
struct ApproximateGelu {
  static constexpr const char* kName = "approximate_gelu";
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

// Whether writing the gradient out is cheaper than computing it in both backward passes.
template <class Activation>
constexpr bool kCostly = false;
template <>
constexpr bool kCostly<Silu> = true;
template <>
constexpr bool kCostly<Gelu> = true;
template <>
constexpr bool kCostly<ApproximateGelu> = true;

#define FASTNORM_ACTIVATIONS \
  Linear, Relu, CappedRelu, LeakyRelu, Silu, HardSilu, Gelu, ApproximateGelu

}  // namespace
}  // namespace fastnorm
