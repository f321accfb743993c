// An epilogue: elementwise ops that a kernel applies to its output while that is in the cache.
#pragma once

#include "fusion/elementwise.h"

namespace fastnorm {

// An output with its epilogue, y = elementwise(y + bias). It can also take the result's moments.
class Sink {
 public:
  Sink(float* y, int64_t channels, const Elementwise& elementwise = {}, const float* bias = nullptr,
       bool takes_moments = false)
      : y_(y),
        residual_(elementwise.residual),
        channels_(channels),
        kernel_(elementwise, channels, bias),
        totals_(takes_moments ? 2 * channels : 0) {}

  float* y() const { return y_; }
  const float* residual(const float* at) const {
    return residual_ ? residual_ + (at - y_) : nullptr;
  }
  bool is_idle() const { return kernel_.is_idle() && !takes_moments(); }
  // If it takes moments, parts must depend on the shape alone, to fix the order of the sums.
  bool takes_moments() const { return !totals_.empty(); }

  // Call before each round of tasks. Tasks that share a part must not share channels.
  void open(int64_t parts);
  // Applies the epilogue, once per element, to `width` channels of `count` pixels, `stride` apart.
  void finish(float* first, int64_t stride, int count, int width, int64_t part);
  // If the result is set, a kernel may apply it from `first` on, in place of calling `finish`.
  Clamp clamp(const float* first) const {
    return takes_moments() ? Clamp{} : kernel_.as_clamp((first - y_) % channels_, residual(first));
  }
  // The sums of y and of y^2 so far. `rewind` restores them, so that a failed pass can run again.
  std::vector<double> totals();
  void rewind(const std::vector<double>& totals);
  void moments(int64_t pixels, float* mean, float* variance);

 private:
  float* const y_;
  const float* const residual_;
  const int64_t channels_;
  const ElementwiseKernel kernel_;
  std::vector<double> totals_, parts_;
};

}  // namespace fastnorm
