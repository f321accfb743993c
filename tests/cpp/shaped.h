// Fenced tensors for the C interface, and a comparison with exact values.
#pragma once

#include "buffers.h"
#include "core/checks.h"
#include "core/thread_pool.h"
#include "harness.h"

namespace fastnorm::testing {

template <class T = float>
struct Shaped {
  Shape sizes;
  std::vector<T, Fenced<T>> values;
  int dtype = FASTNORM_FLOAT32;
  fastnorm_tensor view{};

  // Null if it has no sizes.
  const fastnorm_tensor* get() {
    view = {values.data(), sizes.data(), static_cast<int>(sizes.size()), dtype};
    return sizes.empty() ? nullptr : &view;
  }
};

inline Shaped<> random_tensor(const Shape& sizes, unsigned seed, float bound = 1) {
  return {sizes, uniform(element_count(sizes), -bound, bound, seed)};
}

inline Shaped<> unwritten(const Shape& sizes) {
  return {sizes, Floats(element_count(sizes), kNan)};
}

// To some units in the last place of the largest value.
inline void check_close(const Floats& actual, const std::vector<double>& exact, double ulps) {
  double largest = 1e-3;
  for (const double value : exact) largest = std::max(largest, std::abs(value));
  CHECK(actual.size() == exact.size());
  for (size_t i = 0; i < exact.size(); ++i) CHECK_NEAR(actual[i], exact[i], ulps * kUlp * largest);
}

inline void append(Floats& all, const Floats& more) {
  all.insert(all.end(), more.begin(), more.end());
}

}  // namespace fastnorm::testing
