// The geometry of a convolution or a pool along one axis.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "fastnorm.h"

namespace fastnorm {

class Launch;

// Output i reads inputs i * stride - before + dilation * [0, kernel), where they exist.
struct Window {
  int inputs = 1, outputs = 1, kernel = 1, stride = 1, before = 0, dilation = 1;

  int64_t input(int64_t output, int64_t tap) const {
    return output * stride - before + tap * dilation;
  }
  // The output that reads this input with this tap, or -1 if there is none.
  int64_t output(int64_t input, int64_t tap) const {
    const int64_t at = input + before - tap * dilation;
    return at >= 0 && at % stride == 0 && at / stride < outputs ? at / stride : -1;
  }
  bool has(int64_t input) const { return input >= 0 && input < inputs; }
  bool is_plain() const { return kernel == 1 && stride == 1 && before == 0 && inputs == outputs; }
};

// Planes, rows and columns, from the sizes of images [count, 0 to 3 axes, channels]. Rejects an
// axis that the kernels can't take.
std::vector<Window> read_windows(const fastnorm_axis* axes, const std::vector<int64_t>& inputs,
                                 const std::vector<int64_t>& outputs);

// From the lists `sizes`, `strides`, `dilations`, `before` and `after`, which have an entry for
// each axis.
std::array<fastnorm_axis, 3> axes_of(const Launch& launch);

// Small enough that the sum of two sizes fits an int.
constexpr int64_t kLargestSize = (1 << 30) - 1;

}  // namespace fastnorm
