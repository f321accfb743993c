// An epilogue: elementwise ops that a kernel applies to its output while that is in the cache.
#pragma once

#include "fusion/elementwise.h"

namespace fastnorm {

// An output that becomes elementwise(y + bias), of which the moments may be taken.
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
  // If so, the work must be cut into parts by its shape alone.
  bool takes_moments() const { return !totals_.empty(); }

  // Before each round of tasks. Those that share a part must not share channels.
  void open(int64_t parts);
  // Once for each element of y: `width` channels of `count` pixels, `stride` floats apart.
  void finish(float* first, int64_t stride, int count, int width, int64_t part);
  // If it is set, a kernel may apply it to the elements from `first` on, in place of `finish`.
  Clamp clamp(const float* first) const {
    return takes_moments() ? Clamp{} : kernel_.as_clamp((first - y_) % channels_, residual(first));
  }
  // The sums of y and of y^2 so far. With them, `rewind` lets later elements be finished again.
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
