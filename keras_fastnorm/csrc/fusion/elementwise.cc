#include "fusion/elementwise.h"

#include <cstring>

#include "norm/norm.h"

namespace fastnorm {

ElementwiseKernel::ElementwiseKernel(const Elementwise& elementwise, int64_t channels,
                                     const float* bias)
    : kernels_(*active_isa().norm.find(elementwise.activation, DType::kFloat32)),
      parameter_(elementwise.parameter),
      length_(round_up(channels, kMaxLanes) + kMaxLanes),
      idle_(!elementwise.mean && !elementwise.residual && !bias &&
            !std::strcmp(elementwise.activation, "linear")),
      tables_(3 * length_) {
  float *mean = tables_.data(), *scale = mean + length_, *offset = scale + length_;
  std::fill_n(scale, channels, 1.f);
  for (int64_t c = 0; elementwise.mean && c < channels; ++c) {
    mean[c] = elementwise.mean[c], offset[c] = elementwise.beta[c];
    scale[c] = static_cast<float>(elementwise.gamma[c] *
                                  inverse_deviation(elementwise.variance[c], elementwise.epsilon));
  }
  for (int64_t c = 0; bias && c < channels; ++c) mean[c] -= bias[c];
}

void ElementwiseKernel::run(ElementwiseRows rows, int64_t left) const {
  const float* mean = tables_.data() + left;
  kernels_.elementwise(rows, {mean, mean + length_, mean + 2 * length_, parameter_});
}

}  // namespace fastnorm
