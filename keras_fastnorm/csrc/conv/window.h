// A convolution's geometry along one axis.
#pragma once

namespace fastnorm {

// Output i reads inputs i * stride - before + [0, kernel), where they exist.
struct Window {
  int inputs, outputs, kernel, stride, before;
};

}  // namespace fastnorm
