// Dropout's inner loops, as each instruction set offers them.
#pragma once

#include "core/isa.h"

namespace fastnorm {

// An element's factor is `scale` if it is kept, and else 0.
struct NoiseOperands {
  uint32_t key[2];
  uint32_t stream[2];  // the upper half of Philox's counter
  const uint8_t* bits;
  float rate, keep, scale;
};

// A FactorLoop writes `count` groups of factors from group `first` on, and up to this many more.
constexpr int kMostExtraFactors = 8 * kMaxLanes;
using FactorLoop = void (*)(const NoiseOperands&, int64_t first, int count, float* factors);

struct DropoutLoops {
  FactorLoop philox, threefry, bits;  // with groups of 4, 1 and 8
  // y = x * factors + residual, where a factor of 0 drops even a NaN. `residual` may be null.
  void (*drop)(const float* x, const float* factors, const float* residual, int count, float* y);
};

}  // namespace fastnorm
