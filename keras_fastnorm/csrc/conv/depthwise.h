// A convolution whose groups have one channel each, over rows and columns. No tensor may be empty.
#pragma once

#include "conv/conv.h"

namespace fastnorm::depthwise {

void forward(const Conv& conv, const Source& x, const float* weights, Sink& y);
void input_gradient(const Conv& conv, const Source& dy, const float* weights, Sink& dx);
// Returns false if a sum isn't finite.
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights);

}  // namespace fastnorm::depthwise
