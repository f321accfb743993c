// Batch normalization over whole tensors: two passes forward and two backward.
#pragma once

#include <cmath>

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
  fastnorm_activation activation;
  int64_t group = 1;  // this many channels in a row share their statistics
};

struct NormGradients {
  const void* dy;
  const void* y;          // or null; replaces the residual where y alone gives the slope
  bool batch_statistics;  // whether mean and variance are x's own
  void* dx;               // may be dy's buffer
  void* dresidual;        // or null; may be dy's buffer
  float *dgamma, *dbeta;  // may both be null, without batch statistics
};

// The mean and the biased variance of each channel; NaN for an empty batch.
void compute_moments(Extent extent, DType dtype, const void* x, float* mean, float* variance,
                     int64_t group = 1);

// compute_moments in two steps, for epilogues: add up x and x^2, then turn the sums into moments.
void add_moments(const float* x, int64_t stride, int rows, int width, Sums sums);
void find_moments(double first, double second, int64_t count, float* mean, float* variance);

void sum_channels(Extent extent, const float* x, float* sums);

inline double inverse_deviation(float variance, float epsilon) {
  return 1 / std::sqrt(double{variance} + epsilon);
}

// Returns the activation, or rejects it if it has no kernel.
fastnorm_activation known_activation(fastnorm_activation activation);

// moving = moving * keep + batch * rate, except in channels whose statistics aren't finite.
void update_moving(int64_t channels, const float* mean, const float* variance, float keep,
                   float rate, float* moving_mean, float* moving_variance);

// A norm that leaves each of `size` elements as it is, before the activation.
inline Norm activation_alone(int64_t size, DType dtype, const void* x,
                             fastnorm_activation activation) {
  static constexpr float kZero = 0, kOne = 1;
  return {{size, 1, 1}, dtype, x, nullptr, &kZero, &kOne, &kOne, &kZero, 0, activation};
}

// y may be the buffer of x or of the residual.
void normalize(const Norm& norm, void* y);

void normalize_backward(const Norm& norm, const NormGradients& gradients);

}  // namespace fastnorm
