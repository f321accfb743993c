// The epilogues that are cheap enough to apply to sums while those are still in registers: a
// frozen norm, a bias, a residual, and a ReLU with or without a cap.
#pragma once

namespace fastnorm {

// min(max((sum - mean) * scale + offset + residual, low), high). Pointers start at the first sum's
// entry. The three tables may be read in whole vectors, and the residual has the output's layout.
struct Clamp {
  const float *mean, *scale, *offset;  // null if the sums stay as they are
  const float* residual;               // may be null
  float low, high;

  explicit operator bool() const { return mean != nullptr; }
};

}  // namespace fastnorm
