// A convolution as a matrix product over patches. These take no empty batch.
#pragma once

#include "conv/blocks.h"

namespace fastnorm::direct {

// Each returns false if a sum isn't finite, and may wrongly be NaN. That takes several blocks, or
// padding beside dy: one block's sum stays at the infinity that it overflows to.
bool convolve(const Conv& conv, const Source& x, const Weights& weights, const float* bias,
              const Outputs& y);
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                     float* dbias);

}  // namespace fastnorm::direct
