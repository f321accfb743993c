// Update rules, in Keras' own order of operations. To add one, define it and list it at the end;
// ops/update_rules.py holds its Python side.
//
// A rule is a struct of its scalars, in the order in which Python lists them. step(g, state, rate)
// advances the kSlots vectors of state, and gives what is subtracted from the weights.
#pragma once

#include "core/simd.h"

namespace fastnorm {
namespace {

// If a sparse gradient repeats a row, Keras sums the squares instead of squaring the sum.
struct Gradient {
  Vec value, square;
};

template <int Slots, int Coefficients>
struct Rule {
  static constexpr int kSlots = Slots, kCoefficients = Coefficients;
  // If true, the step is scaled by rate * |w| / |direction(state)| over the whole variable.
  static constexpr bool kTrustRatio = false;
};

struct Sgd : Rule<0, 0> {
  static constexpr const char* kName = "sgd";

  FASTNORM_INLINE Vec step(Gradient g, Vec*, float rate) const { return g.value * rate; }
};

template <bool Nesterov>
struct Momentum : Rule<1, 1> {
  static constexpr const char* kName = Nesterov ? "nesterov" : "momentum";
  float momentum;

  FASTNORM_INLINE Vec step(Gradient g, Vec* state, float rate) const {
    Vec& m = state[0];
    m = m * momentum - g.value * rate;
    return Nesterov ? g.value * rate - m * momentum : -m;
  }
};

struct Moments {
  float rate_1, rate_2;  // 1 - beta

  FASTNORM_INLINE void advance(Gradient g, Vec& m, Vec& v) const {
    m += (g.value - m) * rate_1;
    v += (g.square - v) * rate_2;
  }
};

template <bool Amsgrad>
struct Adam : Rule<2 + Amsgrad, 4> {
  static constexpr const char* kName = Amsgrad ? "amsgrad" : "adam";
  Moments moments;
  float epsilon, corrected_rate;

  FASTNORM_INLINE Vec step(Gradient g, Vec* state, float) const {
    Vec &m = state[0], &v = state[1], &largest_v = state[2];
    moments.advance(g, m, v);
    if (Amsgrad) largest_v = at_least(v, largest_v);
    return m * corrected_rate / (sqrt(Amsgrad ? largest_v : v) + epsilon);
  }
};

struct Lamb : Rule<2, 5> {
  static constexpr const char* kName = "lamb";
  static constexpr bool kTrustRatio = true;
  Moments moments;
  float epsilon, correction_1, correction_2;  // 1 - beta^t

  FASTNORM_INLINE Vec direction(const Vec* state) const {
    const Vec m = state[0], v = state[1];
    return m / correction_1 / (sqrt(v / correction_2) + epsilon);
  }
  FASTNORM_INLINE Vec step(Gradient g, Vec* state, float) const {
    moments.advance(g, state[0], state[1]);
    return direction(state);
  }
};

template <bool WithMomentum, bool Centered>
struct RmsProp : Rule<1 + WithMomentum + Centered, 4> {
  static constexpr const char* kName =
      WithMomentum ? (Centered ? "rmsprop_momentum_centered" : "rmsprop_momentum")
                   : (Centered ? "rmsprop_centered" : "rmsprop");
  float rho, one_less_rho, epsilon, momentum;

  FASTNORM_INLINE Vec step(Gradient g, Vec* state, float rate) const {
    Vec &v = state[0], &m = state[1], &mean = state[1 + WithMomentum];
    Vec spread = v = v * rho + g.square * one_less_rho;
    if (Centered) {
      mean = mean * rho + g.value * one_less_rho;
      spread -= mean * mean;
    }
    const Vec increment = g.value * rate / sqrt(spread + epsilon);
    return WithMomentum ? m = m * momentum + increment : increment;
  }
};

struct Adagrad : Rule<1, 1> {
  static constexpr const char* kName = "adagrad";
  float epsilon;

  FASTNORM_INLINE Vec step(Gradient g, Vec* state, float rate) const {
    Vec& squares = state[0];
    squares += g.square;
    return g.value * rate / sqrt(squares + epsilon);
  }
};

struct Lion : Rule<1, 4> {
  static constexpr const char* kName = "lion";
  float beta_1, rate_1, beta_2, rate_2;  // rate = 1 - beta

  FASTNORM_INLINE Vec step(Gradient g, Vec* state, float rate) const {
    Vec& m = state[0];
    const Vec blend = m * beta_1 + g.value * rate_1;
    m = m * beta_2 + g.value * rate_2;
    return (blend > 0 ? splat(1) : blend < 0 ? splat(-1) : blend) * rate;
  }
};

#define FASTNORM_RULES                                                                        \
  Sgd, Momentum<false>, Momentum<true>, Adam<false>, Adam<true>, Lamb, RmsProp<false, false>, \
      RmsProp<false, true>, RmsProp<true, false>, RmsProp<true, true>, Adagrad, Lion

}  // namespace
}  // namespace fastnorm
