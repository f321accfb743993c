// Batch normalization over whole tensors: two passes forward and two backward.
#pragma once

#include "norm/table.h"
#include "norm/tiling.h"

namespace fastnorm {

// y = activation((x - mean) / sqrt(variance + epsilon) * gamma + beta + residual)
struct Norm {
  Extent extent;
  DType dtype;
  const void* x;
  const void* residual;  // or null
  const float *mean, *variance, *gamma, *beta;
  float epsilon;
  const char* activation;
  float parameter;
};

struct NormGradients {
  const void* dy;
  const void* y;          // or null; replaces the residual where y alone gives the slope
  bool batch_statistics;  // whether mean and variance are x's own
  void* dx;               // may be dy's buffer
  void* dresidual;        // or null; may be dy's buffer
  float *dgamma, *dbeta;
};

// The mean and the biased variance of each channel; NaN for an empty batch.
void compute_moments(Extent extent, DType dtype, const void* x, float* mean, float* variance);

// moving = moving * keep + batch * rate, but for channels whose statistics aren't finite.
void update_moving(int64_t channels, const float* mean, const float* variance, float keep,
                   float rate, float* moving_mean, float* moving_variance);

// y may be the buffer of x or of the residual.
void normalize(const Norm& norm, void* y);

void normalize_backward(const Norm& norm, const NormGradients& gradients);

}  // namespace fastnorm
