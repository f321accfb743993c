// Tensors and calls for tests of the C interface.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/checks.h"
#include "harness.h"

namespace fastnorm::testing {

struct Filled : fastnorm_tensor {
  Shape sizes;
  std::vector<float> values;

  Filled(const Shape& given_sizes, float value)
      : sizes(given_sizes), values(element_count(sizes), value) {
    static_cast<fastnorm_tensor&>(*this) = {values.data(), sizes.data(),
                                            static_cast<int>(sizes.size()), FASTNORM_FLOAT32};
  }
  bool all(float value) const {
    return std::all_of(values.begin(), values.end(), [&](float v) { return v == value; });
  }
};

using Call = std::function<int(fastnorm_error*)>;

inline void check_rejected(const Call& call, const std::string& words) {
  fastnorm_error error{};
  const int status = call(&error);
  const Context context(words + " in: " + error.message);
  CHECK(status == FASTNORM_INVALID_ARGUMENT);
  CHECK(std::string(error.message).find(words) != std::string::npos);
}

}  // namespace fastnorm::testing
