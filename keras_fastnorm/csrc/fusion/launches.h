// Reads a prologue or an epilogue from a launch's inputs and attributes.
#pragma once

#include "core/launch.h"

namespace fastnorm {

// Five inputs from `first` on: mean, variance, gamma, beta and residual. The attributes are
// `epsilon` and an activation, with the prefix.
inline fastnorm_elementwise elementwise_of(const Launch& launch, int first,
                                           const std::string& prefix) {
  return {launch.in(first),         launch.in(first + 1), launch.in(first + 2),
          launch.in(first + 3),     launch.in(first + 4), launch.real(prefix + "epsilon"),
          launch.activation(prefix)};
}

// A prologue takes a launch's first inputs: x, the five above, and a gate.
constexpr int kPrologueInputs = 7;

inline fastnorm_prologue prologue_of(const Launch& launch) {
  return {launch.in(0), launch.in(6), elementwise_of(launch, 1, "prologue_")};
}

}  // namespace fastnorm
