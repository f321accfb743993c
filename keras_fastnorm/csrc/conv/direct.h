// A convolution as a matrix product over patches. The batch must not be empty.
#pragma once

#include "conv/blocks.h"

namespace fastnorm::direct {

// Each returns false if a sum isn't finite and may wrongly be NaN. That can happen only over
// several blocks, or where dy meets padding: within one block, a sum that overflows stays infinite.
bool convolve(const Conv& conv, const Source& x, const Weights& weights, const float* bias,
              const Outputs& y);
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                     float* dbias);

}  // namespace fastnorm::direct
