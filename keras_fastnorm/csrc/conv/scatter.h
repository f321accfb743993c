// An input gradient, or a transposed convolution, as one wide product that is then added in place.
#pragma once

#include "conv/conv.h"

namespace fastnorm::scatter {

// Whether it takes far fewer multiplications than a convolution for each phase of the stride.
bool pays(const Conv& conv);

// Returns false if a sum isn't finite; another method must then fill dx. `bias` may be null.
bool input_gradient(const Conv& conv, const Source& dy, const float* weights, const float* bias,
                    Sink& dx);

}  // namespace fastnorm::scatter
