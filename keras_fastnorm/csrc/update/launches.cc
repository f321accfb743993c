// The optimizer's passes by name. Each comment lists inputs -> outputs, which change in place.
#include "core/launch.h"

namespace fastnorm {
namespace {

// The entries of `scalars`, a tensor since they change each step. The rule's coefficients follow.
enum { kRate, kLossScale, kDecay, kClip, kEmaMomentum, kOverwrite, kCoefficients };

std::vector<float> scalars_of(const Launch& launch) {
  const int64_t count = element_count(shape_of(launch.in(0), "scalars"));
  if (count < kCoefficients) {
    reject("Expected at least " + std::to_string(kCoefficients) +
           " scalars. Received: " + std::to_string(count));
  }
  const float* first = floats(launch.in(0), "scalars", {count}, "a vector");
  return {first, first + count};
}

// scalars, gradients -> variables, state. `decays` has a flag for each variable.
int update(const Launch& launch, fastnorm_error* error) {
  const std::vector<float> scalars = scalars_of(launch);
  std::string decays;
  for (const int flag : launch.integers("decays")) decays += flag ? '1' : '0';
  const int64_t count = decays.size();
  if (count < 1) reject("Expected at least one variable.");
  fastnorm_step step{};
  step.rule = launch.text("rule");
  step.coefficients = scalars.data() + kCoefficients;
  step.coefficient_count = static_cast<int64_t>(scalars.size()) - kCoefficients;
  step.learning_rate = scalars[kRate];
  step.loss_scale = scalars[kLossScale];
  step.weight_decay = scalars[kDecay];
  step.decays = decays.c_str();
  step.clipping = launch.text("clipping");
  step.clip = scalars[kClip];
  step.accumulation_steps = 1;
  step.due = true;
  float factor;
  return fastnorm_update(&step, {launch.out(0), count},
                         {launch.out(count - 1) + 1, launch.outputs() - count},
                         {launch.in(1), launch.inputs() - 1}, &factor, error);
}

// scalars -> variables, averages
int average(const Launch& launch, fastnorm_error* error) {
  const std::vector<float> scalars = scalars_of(launch);
  const int64_t count = launch.outputs() / 2;
  return fastnorm_average({launch.out(0), count}, {launch.out(count), launch.outputs() - count},
                          scalars[kEmaMomentum], scalars[kOverwrite] != 0, error);
}

}  // namespace

const NamedKernels& update_kernels() {
  static const auto* kernels = new NamedKernels{
      {"update", update},
      {"average", average},
  };
  return *kernels;
}

}  // namespace fastnorm
