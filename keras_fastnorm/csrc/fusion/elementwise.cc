#include "fusion/elementwise.h"

#include <cmath>
#include <cstring>
#include <string_view>

#include "norm/norm.h"

namespace fastnorm {
namespace {

std::optional<std::pair<float, float>> bounds_of(const fastnorm_activation& activation) {
  const std::string_view name = activation.name;
  if (name == "linear") return {{-INFINITY, INFINITY}};
  if (name == "relu") return {{0.f, INFINITY}};
  if (name == "capped_relu") return {{0.f, activation.parameter}};
  return {};
}

}  // namespace

ElementwiseKernel::ElementwiseKernel(const Elementwise& ops, int64_t channels, const float* bias)
    : kernels_(*active_isa().norm.find(ops.activation, DType::kFloat32)),
      parameter_(ops.activation.parameter),
      length_(round_up(channels, kMaxLanes) + kMaxLanes),
      idle_(!ops.mean && !ops.residual && !bias && !std::strcmp(ops.activation.name, "linear")),
      bounds_(bounds_of(ops.activation)),
      tables_(3 * length_) {
  float *mean = tables_.data(), *scale = mean + length_, *offset = scale + length_;
  std::fill_n(scale, channels, 1.f);
  for (int64_t c = 0; ops.mean && c < channels; ++c) {
    mean[c] = ops.mean[c], offset[c] = ops.beta[c];
    scale[c] = static_cast<float>(ops.gamma[c] * inverse_deviation(ops.variance[c], ops.epsilon));
  }
  for (int64_t c = 0; bias && c < channels; ++c) mean[c] -= bias[c];
}

void ElementwiseKernel::run(ElementwiseRows rows, int64_t left) const {
  const float* mean = tables_.data() + left;
  kernels_.elementwise(rows, {mean, mean + length_, mean + 2 * length_, parameter_});
}

Clamp ElementwiseKernel::as_clamp(int64_t left, const float* residual) const {
  if (idle_ || !bounds_) return {};
  const float* mean = tables_.data() + left;
  return {mean, mean + length_, mean + 2 * length_, residual, bounds_->first, bounds_->second};
}

}  // namespace fastnorm
