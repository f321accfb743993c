// A convolution as a matrix product over patches. These take no empty batch.
#pragma once

#include "conv/blocks.h"

namespace fastnorm::direct {

void convolve(const Conv& conv, const Source& x, const Weights& weights, const float* bias,
              const Outputs& y);
void weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                     float* dbias);

}  // namespace fastnorm::direct
