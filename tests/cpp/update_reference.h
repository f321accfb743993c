// The update rules in double precision, as their papers and Keras' documentation state them.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace fastnorm::testing {

// Exact as floats, and all different, so that a swap of two shows.
constexpr double kRate = 0.125, kBeta1 = 0.875, kBeta2 = 0.9375, kEpsilon = 0x1p-7;
constexpr double kMomentum = 0.75, kCorrection1 = 0.25, kCorrection2 = 0.625, kAdamRate = 0.1875;

struct Rule {
  const char* name;
  int slots;
  std::vector<float> coefficients;
  // Advances the state, and gives what is subtracted from the weight.
  double (*step)(double g, double* state);
  bool trust_ratio = false;
};

inline void blend(double& average, double keep, double value) {
  average = keep * average + (1 - keep) * value;
}

template <bool Nesterov>
double momentum(double g, double* s) {
  s[0] = kMomentum * s[0] - kRate * g;
  return Nesterov ? kRate * g - kMomentum * s[0] : -s[0];
}

template <bool Amsgrad>
double adam(double g, double* s) {
  blend(s[0], kBeta1, g);
  blend(s[1], kBeta2, g * g);
  if (Amsgrad) s[2] = std::max(s[2], s[1]);
  return kAdamRate * s[0] / (std::sqrt(Amsgrad ? s[2] : s[1]) + kEpsilon);
}

inline double lamb(double g, double* s) {
  adam<false>(g, s);
  return s[0] / kCorrection1 / (std::sqrt(s[1] / kCorrection2) + kEpsilon);
}

template <bool WithMomentum, bool Centered>
double rmsprop(double g, double* s) {
  blend(s[0], kBeta1, g * g);
  double& mean = s[WithMomentum ? 2 : 1];
  if (Centered) blend(mean, kBeta1, g);
  const double step = kRate * g / std::sqrt(s[0] - (Centered ? mean * mean : 0) + kEpsilon);
  return WithMomentum ? s[1] = kMomentum * s[1] + step : step;
}

inline double adagrad(double g, double* s) {
  s[0] += g * g;
  return kRate * g / std::sqrt(s[0] + kEpsilon);
}

inline double lion(double g, double* s) {
  double direction = s[0];
  blend(direction, kBeta1, g);
  blend(s[0], kBeta2, g);
  return kRate * ((direction > 0) - (direction < 0));
}

inline const std::vector<float> kAdam = {1 - kBeta1, 1 - kBeta2, kEpsilon, kAdamRate};
inline const std::vector<float> kRmsProp = {kBeta1, 1 - kBeta1, kEpsilon, kMomentum};

inline const Rule kRules[] = {
    {"sgd", 0, {}, [](double g, double*) { return kRate * g; }},
    {"momentum", 1, {kMomentum}, momentum<false>},
    {"nesterov", 1, {kMomentum}, momentum<true>},
    {"adam", 2, kAdam, adam<false>},
    {"amsgrad", 3, kAdam, adam<true>},
    {"lamb", 2, {1 - kBeta1, 1 - kBeta2, kEpsilon, kCorrection1, kCorrection2}, lamb, true},
    {"rmsprop", 1, kRmsProp, rmsprop<false, false>},
    {"rmsprop_centered", 2, kRmsProp, rmsprop<false, true>},
    {"rmsprop_momentum", 2, kRmsProp, rmsprop<true, false>},
    {"rmsprop_momentum_centered", 3, kRmsProp, rmsprop<true, true>},
    {"adagrad", 1, {kEpsilon}, adagrad},
    {"lion", 1, {kBeta1, 1 - kBeta1, kBeta2, 1 - kBeta2}, lion},
};
inline const Rule &kSgd = kRules[0], &kLamb = kRules[5];

}  // namespace fastnorm::testing
