// A 2D convolution and its gradients, for float32 images with channels last.
#pragma once

#include <cstdint>

#include "conv/window.h"

namespace fastnorm {

// x is [images, rows.inputs, columns.inputs, channels], y is [images, rows.outputs,
// columns.outputs, filters], and the weights are [rows.kernel, columns.kernel, channels, filters].
struct Conv {
  int64_t images;
  int channels, filters;
  Window rows, columns;

  int64_t pixels() const { return images * rows.outputs * columns.outputs; }
  // How many inputs each output pixel reads.
  int64_t patch() const { return int64_t{rows.kernel} * columns.kernel * channels; }
};

// `bias` may be null.
void conv_forward(const Conv& conv, const float* x, const float* weights, const float* bias,
                  float* y);
void conv_input_gradient(const Conv& conv, const float* dy, const float* weights, float* dx);
void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dweights,
                          float* dbias);

}  // namespace fastnorm
