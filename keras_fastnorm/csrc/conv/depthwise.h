// A depthwise convolution of float32 images with channels last, and its two gradients.
#pragma once

#include <cstdint>

#include "conv/window.h"

namespace fastnorm {

// x is [images, rows.inputs, columns.inputs, channels], y has the outputs' sizes, and the weights
// are [rows.kernel, columns.kernel, channels].
struct Depthwise {
  int64_t images;
  int channels;
  Window rows, columns;
};

void depthwise_forward(const Depthwise& conv, const float* x, const float* weights, float* y);

void depthwise_input_gradient(const Depthwise& conv, const float* dy, const float* weights,
                              float* dx);

void depthwise_weight_gradient(const Depthwise& conv, const float* x, const float* dy,
                               float* dweights);

}  // namespace fastnorm
