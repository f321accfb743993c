// The epilogues that are cheap enough to apply to sums while those are still in registers: a
// frozen norm, a bias, a residual, and a ReLU with or without a cap.
#pragma once

namespace fastnorm {

// min(max((sum - mean) * scale + offset + residual, low), high). Each pointer is to what belongs to
// the first sum. The three tables may be read in whole vectors, and the residual lies as the sums.
struct Clamp {
  const float *mean, *scale, *offset;  // null if the sums stay as they are
  const float* residual;               // may be null
  float low, high;

  explicit operator bool() const { return mean != nullptr; }
};

}  // namespace fastnorm
