// The gradient of a 2D convolution's weights and bias, for float32 images with channels last.
#pragma once

#include <cstdint>

#include "kernels/window.h"

namespace fastnorm {

// x is [images, rows.inputs, columns.inputs, channels], dy is [images, rows.outputs,
// columns.outputs, filters], and the weights are [rows.kernel, columns.kernel, channels, filters].
struct Conv {
  int64_t images;
  int channels, filters;
  Window rows, columns;
};

void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dweights,
                          float* dbias);

}  // namespace fastnorm
