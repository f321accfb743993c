// The head by name. Each launch starts with x, weights, [bias] and labels, and each comment lists
// the further inputs -> outputs.
#include "core/launch.h"

namespace fastnorm {
namespace {

fastnorm_head head_of(const Launch& launch) {
  const std::vector<float> bounds = launch.reals("bounds", 2);
  return {launch.in(0),
          launch.in(1),
          launch.in(2),
          launch.in(3),
          launch.flag("transposed"),
          launch.flag("skips_other_labels"),
          bounds[0],
          bounds[1]};
}

// factors -> y, factors, and those of dx, dweights and dbias that `guesses` has a flag set for
int head(const Launch& launch, fastnorm_error* error) {
  const fastnorm_head h = head_of(launch);
  const std::vector<int> guesses = launch.integers("guesses", 3);
  int next = 2;
  const auto output = [&](int i) { return guesses[i] ? launch.out(next++) : nullptr; };
  const fastnorm_head_guess guess{launch.out(1), {output(0), output(1), output(2)}};
  return fastnorm_head_forward(&h, launch.in(4), launch.out(0), &guess, error);
}

// dy, factors, [the guess of dx] -> dx
int head_input_gradient(const Launch& launch, fastnorm_error* error) {
  const fastnorm_head h = head_of(launch);
  const fastnorm_head_guess guess{launch.in(5), {launch.in(6), nullptr, nullptr}};
  const fastnorm_head_gradients to{launch.out(0), nullptr, nullptr};
  return fastnorm_head_backward(&h, launch.in(4), &guess, &to, error);
}

// dy, factors, [the guess of dweights], [that of dbias] -> dweights, [dbias]
int head_weight_gradient(const Launch& launch, fastnorm_error* error) {
  const fastnorm_head h = head_of(launch);
  const fastnorm_head_guess guess{launch.in(5), {nullptr, launch.in(6), launch.in(7)}};
  const fastnorm_head_gradients to{nullptr, launch.out(0), launch.optional_out(1)};
  return fastnorm_head_backward(&h, launch.in(4), &guess, &to, error);
}

}  // namespace

const NamedKernels& head_kernels() {
  static const auto* kernels = new NamedKernels{
      {"head", head},
      {"head_input_gradient", head_input_gradient},
      {"head_weight_gradient", head_weight_gradient},
  };
  return *kernels;
}

}  // namespace fastnorm
