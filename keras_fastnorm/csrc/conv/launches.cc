// The convolutions by name. Each comment lists inputs -> outputs, and those in brackets may be left
// out.
#include "fusion/launches.h"

#include "core/window.h"

namespace fastnorm {
namespace {

int layout_of(const Launch& launch) {
  const std::string name = launch.text("layout");
  if (name == "plain") return FASTNORM_PLAIN;
  if (name == "depthwise") return FASTNORM_DEPTHWISE;
  if (name == "transposed") return FASTNORM_TRANSPOSED;
  if (name == "matrix") return FASTNORM_MATRIX;
  launch.reject_attribute("layout", "plain, depthwise, transposed or matrix", name);
}

fastnorm_conv conv_of(const Launch& launch) {
  const auto axes = axes_of(launch);
  return {{axes[0], axes[1], axes[2]}, layout_of(launch), launch.text("tile"), launch.panels};
}

// prologue, weights, [bias], [mean, variance, gamma, beta], [residual] -> y, [mean, variance]
int conv(const Launch& launch, fastnorm_error* error) {
  const fastnorm_conv c = conv_of(launch);
  const fastnorm_prologue x = prologue_of(launch);
  const fastnorm_epilogue epilogue{launch.in(kPrologueInputs + 1),
                                   elementwise_of(launch, kPrologueInputs + 2, ""),
                                   launch.optional_out(1), launch.optional_out(2)};
  return fastnorm_conv_forward(&c, &x, launch.in(kPrologueInputs), &epilogue, launch.out(0), error);
}

// dy, weights, [skip] -> dx
int conv_input_gradient(const Launch& launch, fastnorm_error* error) {
  const fastnorm_conv c = conv_of(launch);
  return fastnorm_conv_input_gradient(&c, launch.in(0), launch.in(1), launch.in(2), launch.out(0),
                                      error);
}

// prologue, dy -> dweights, [dbias]
int conv_weight_gradient(const Launch& launch, fastnorm_error* error) {
  const fastnorm_conv c = conv_of(launch);
  const fastnorm_prologue x = prologue_of(launch);
  return fastnorm_conv_weight_gradient(&c, &x, launch.in(kPrologueInputs), launch.out(0),
                                       launch.optional_out(1), error);
}

}  // namespace

const NamedKernels& conv_kernels() {
  static const auto* kernels = new NamedKernels{
      {"conv", conv},
      {"conv_input_gradient", conv_input_gradient},
      {"conv_weight_gradient", conv_weight_gradient},
  };
  return *kernels;
}

}  // namespace fastnorm
