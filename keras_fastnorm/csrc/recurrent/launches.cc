// Recurrent layers by name. Each launch starts with x, weights, [bias], h, [c], [mask] and
// [factors], and each comment lists the further inputs -> outputs.
#include "core/launch.h"

namespace fastnorm {
namespace {

fastnorm_recurrent layer_of(const Launch& launch) {
  return {launch.in(0),
          launch.in(1),
          launch.in(2),
          launch.in(3),
          launch.in(4),
          launch.in(5),
          launch.in(6),
          launch.flag("relu"),
          launch.flag("reset_after"),
          launch.flag("backwards"),
          launch.flag("sequences"),
          launch.flag("states"),
          launch.integer("masked_output")};
}

// -> y, [trace]
int recurrent(const Launch& launch, fastnorm_error* error) {
  const fastnorm_recurrent layer = layer_of(launch);
  return fastnorm_recurrent_forward(&layer, launch.out(0), launch.optional_out(1), error);
}

// dy, trace -> dx, dh, [dc]
int recurrent_backward(const Launch& launch, fastnorm_error* error) {
  const fastnorm_recurrent layer = layer_of(launch);
  return fastnorm_recurrent_backward(&layer, launch.in(8), launch.in(7), launch.out(0),
                                     launch.out(1), launch.optional_out(2), error);
}

// dy, trace, dx -> dweights, [dbias]
int recurrent_weight_gradient(const Launch& launch, fastnorm_error* error) {
  const fastnorm_recurrent layer = layer_of(launch);
  return fastnorm_recurrent_weight_gradient(&layer, launch.in(8), launch.in(9), launch.out(0),
                                            launch.optional_out(1), error);
}

}  // namespace

const NamedKernels& recurrent_kernels() {
  static const auto* kernels = new NamedKernels{
      {"recurrent", recurrent},
      {"recurrent_backward", recurrent_backward},
      {"recurrent_weight_gradient", recurrent_weight_gradient},
  };
  return *kernels;
}

}  // namespace fastnorm
