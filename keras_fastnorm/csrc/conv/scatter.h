// An input gradient, or a transposed convolution, as one wide product that is then added in place.
#pragma once

#include "conv/conv.h"

namespace fastnorm::scatter {

// Whether it takes far fewer multiplications than a convolution for each phase of the stride.
bool pays(const Conv& conv);

// If a sum is not finite it returns false, and leaves the sink to be filled again. `bias` may be
// null.
bool input_gradient(const Conv& conv, const Source& dy, const float* weights, const float* bias,
                    Sink& dx);

}  // namespace fastnorm::scatter
