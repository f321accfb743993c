// A dropout mask, of which any part can be made at any time.
#pragma once

#include "core/launch.h"
#include "dropout/table.h"

namespace fastnorm {

class Noise {
 public:
  // The floats that `spare` needs beyond the count, in `factors`.
  static constexpr int kSlack = kMostExtraFactors + 16;

  // For a tensor of `count` elements. It checks what it is given.
  Noise(const fastnorm_noise& noise, int64_t count);

  // The factors (0 or 1 / keep) of `count` elements from `first` on, written within `spare`.
  const float* factors(int64_t first, int count, float* spare) const;

 private:
  NoiseOperands operands_{};
  FactorLoop loop_;
  int group_;
};

// From an input, and the attributes `generator`, `rate` and `keep`.
inline fastnorm_noise noise_of(const Launch& launch, int input) {
  return {launch.in(input), launch.text("generator"), launch.real("rate"), launch.real("keep")};
}

}  // namespace fastnorm
