// Update rules, in Keras' own order of operations. To add one, define it and list it at the end;
// ops/update_rules.py holds its other half.
//
// step(g, state, rate, k) advances the kSlots vectors of state, and gives what is subtracted from
// the weights. k holds the rule's kCoefficients scalars.
#pragma once

#include "kernels/simd.h"

namespace fastnorm {
namespace {

template <int Slots, int Coefficients>
struct Rule {
  static constexpr int kSlots = Slots, kCoefficients = Coefficients;
  // If true, the step is scaled by rate * |w| / |direction(state, k)| over the whole variable.
  static constexpr bool kTrustRatio = false;
};

struct Sgd : Rule<0, 0> {
  static constexpr const char* kName = "sgd";
  static FASTNORM_INLINE Vec step(Vec g, Vec*, float rate, const float*) { return g * rate; }
};

// k: momentum
template <bool Nesterov>
struct Momentum : Rule<1, 1> {
  static constexpr const char* kName = Nesterov ? "nesterov" : "momentum";
  static FASTNORM_INLINE Vec step(Vec g, Vec* state, float rate, const float* k) {
    const Vec m = state[0] = state[0] * k[0] - g * rate;
    return Nesterov ? g * rate - m * k[0] : -m;
  }
};

// k: 1 - beta_1, 1 - beta_2
FASTNORM_INLINE void advance_moments(Vec g, Vec* state, const float* k) {
  state[0] += (g - state[0]) * k[0];
  state[1] += (g * g - state[1]) * k[1];
}

// k: 1 - beta_1, 1 - beta_2, epsilon, the rate with its bias correction
template <bool Amsgrad>
struct Adam : Rule<2 + Amsgrad, 4> {
  static constexpr const char* kName = Amsgrad ? "amsgrad" : "adam";
  static FASTNORM_INLINE Vec step(Vec g, Vec* state, float, const float* k) {
    advance_moments(g, state, k);
    if (Amsgrad) state[2] = at_least(state[1], state[2]);
    return state[0] * k[3] / (sqrt(state[1 + Amsgrad]) + k[2]);
  }
};

// k: 1 - beta_1, 1 - beta_2, epsilon, 1 - beta_1^t, 1 - beta_2^t
struct Lamb : Rule<2, 5> {
  static constexpr const char* kName = "lamb";
  static constexpr bool kTrustRatio = true;
  static FASTNORM_INLINE Vec direction(const Vec* state, const float* k) {
    return state[0] / k[3] / (sqrt(state[1] / k[4]) + k[2]);
  }
  static FASTNORM_INLINE Vec step(Vec g, Vec* state, float, const float* k) {
    advance_moments(g, state, k);
    return direction(state, k);
  }
};

// k: rho, 1 - rho, epsilon, momentum. state: velocity, then momentum, then the mean gradient.
template <bool WithMomentum, bool Centered>
struct RmsProp : Rule<1 + WithMomentum + Centered, 4> {
  static constexpr const char* kName =
      WithMomentum ? (Centered ? "rmsprop_momentum_centered" : "rmsprop_momentum")
                   : (Centered ? "rmsprop_centered" : "rmsprop");
  static FASTNORM_INLINE Vec step(Vec g, Vec* state, float rate, const float* k) {
    Vec spread = state[0] = state[0] * k[0] + g * g * k[1];
    if (Centered) {
      Vec& mean = state[1 + WithMomentum];
      mean = mean * k[0] + g * k[1];
      spread -= mean * mean;
    }
    const Vec increment = g * rate / sqrt(spread + k[2]);
    return WithMomentum ? state[1] = state[1] * k[3] + increment : increment;
  }
};

// k: epsilon
struct Adagrad : Rule<1, 1> {
  static constexpr const char* kName = "adagrad";
  static FASTNORM_INLINE Vec step(Vec g, Vec* state, float rate, const float* k) {
    state[0] += g * g;
    return g * rate / sqrt(state[0] + k[0]);
  }
};

// k: beta_1, 1 - beta_1, beta_2, 1 - beta_2
struct Lion : Rule<1, 4> {
  static constexpr const char* kName = "lion";
  static FASTNORM_INLINE Vec step(Vec g, Vec* state, float rate, const float* k) {
    const Vec blend = state[0] * k[0] + g * k[1];
    state[0] = state[0] * k[2] + g * k[3];
    return (blend > 0 ? splat(1) : blend < 0 ? splat(-1) : blend) * rate;
  }
};

#define FASTNORM_RULES                                                                        \
  Sgd, Momentum<false>, Momentum<true>, Adam<false>, Adam<true>, Lamb, RmsProp<false, false>, \
      RmsProp<false, true>, RmsProp<true, false>, RmsProp<true, true>, Adagrad, Lion

}  // namespace
}  // namespace fastnorm
