// Norms of each sample by itself: layer and RMS norms by rows, and group norms.
#pragma once

#include "norm/table.h"

namespace fastnorm {

// x is [rows, own.width]. With groups, a sample has several rows, and its statistics hold a
// variance in place of each inverse deviation.
struct SampleNorm {
  RowNorm own;
  int64_t rows, samples;
  int groups;
  DType dtype;
};

void normalize_samples(const SampleNorm& norm, const RowOutputs& outputs);
void normalize_samples_backward(const SampleNorm& norm, const RowGradients& gradients,
                                float* dgamma, float* dbeta);

}  // namespace fastnorm
