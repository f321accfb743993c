// A 3x3 convolution of stride 1, with 16 products for 2x2 outputs instead of 36.
#pragma once

#include "conv/blocks.h"

namespace fastnorm::winograd {

// Whether the functions below take this convolution, and save more than their transforms cost.
bool pays(const Conv& conv);

// Each returns false if a sum isn't finite. It may then be NaN where the direct one is not.
bool convolve(const Conv& conv, const Source& x, const Weights& weights, const float* bias,
              const Outputs& y);
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                     float* dbias);

}  // namespace fastnorm::winograd
