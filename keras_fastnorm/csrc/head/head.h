// A dense layer with the cross-entropy of its logits, for float32. fastnorm.h gives the formula.
#pragma once

#include <vector>

#include "gemm/packed.h"

namespace fastnorm {

constexpr int kNoLabel = -1;  // a row with no loss

struct Head {
  int64_t rows;
  int width, classes;
  const float* x;
  const float* weights;  // [width, classes], or [classes, width] if `transposed`
  bool transposed;
  const float* bias;  // or null
  std::vector<int> labels;
  float least, most;  // the loss is clipped to these
};

// Gradients of the sum of the rows' losses times their `factors`. Each gradient may be null.
struct HeadGradients {
  const float* factors;
  float *dx, *dweights, *dbias;
};

// Writes each row's loss and likeliest class to `results`, unless that is null.
void head(const Head& head, float* results, const HeadGradients& gradients);

}  // namespace fastnorm
