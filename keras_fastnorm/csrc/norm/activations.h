// Activations that run inside the norm's kernels. To add one, define it and list it at the end;
// ops/epilogue.py holds its other half.
//
// value(z, p) is the activation and backward(dy, z, p) is dy times its derivative, where p is its
// one parameter. A NaN in z must reach the value.
#pragma once

#include "core/simd.h"

namespace fastnorm {
namespace {

struct Linear {
  static constexpr const char* kName = "linear";
  static FASTNORM_INLINE Vec value(Vec z, float) { return z; }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec, float) { return dy; }
};

struct Relu {
  static constexpr const char* kName = "relu";
  static FASTNORM_INLINE Vec value(Vec z, float) { return at_least(z, Vec{}); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, float) { return z > 0 ? dy : Vec{}; }
};

struct CappedRelu {
  static constexpr const char* kName = "capped_relu";
  static FASTNORM_INLINE Vec value(Vec z, float cap) { return clamp(z, 0, cap); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, float cap) {
    return (z > 0) & (z < cap) ? dy : Vec{};
  }
};

struct LeakyRelu {
  static constexpr const char* kName = "leaky_relu";
  static FASTNORM_INLINE Vec value(Vec z, float slope) { return z > 0 ? z : z * slope; }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, float slope) {
    return z > 0 ? dy : dy * slope;
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  static FASTNORM_INLINE Vec value(Vec z, float) { return z / (1.f + exp(-z)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, float) {
    const Vec sigmoid = 1.f / (1.f + exp(-z));
    return dy * sigmoid * mul_add(z, 1.f - sigmoid, splat(1));
  }
};

struct HardSilu {
  static constexpr const char* kName = "hard_silu";
  static FASTNORM_INLINE Vec value(Vec z, float) { return z * (clamp(z + 3.f, 0, 6) * (1.f / 6)); }
  static FASTNORM_INLINE Vec backward(Vec dy, Vec z, float) {
    const Vec between = dy * mul_add(z, splat(1.f / 3), splat(0.5f));
    return z <= -3 ? Vec{} : z >= 3 ? dy : between;
  }
};

// Whether writing the gradient out is cheaper than computing it in both backward passes.
template <class Activation>
constexpr bool kCostly = false;
template <>
constexpr bool kCostly<Silu> = true;

#define FASTNORM_ACTIVATIONS Linear, Relu, CappedRelu, LeakyRelu, Silu, HardSilu

}  // namespace
}  // namespace fastnorm
