// The pools, means and gates by name. Each comment lists inputs -> outputs, and those in brackets
// may be left out.
#include "fusion/launches.h"

#include "core/window.h"

namespace fastnorm {
namespace {

// prologue -> y, [choices]
int pool(const Launch& launch, fastnorm_error* error) {
  const fastnorm_prologue x = prologue_of(launch);
  return fastnorm_pool_forward(axes_of(launch).data(), &x, launch.out(0), launch.optional_out(1),
                               error);
}

// dy, [choices], [skip] -> dx
int pool_backward(const Launch& launch, fastnorm_error* error) {
  return fastnorm_pool_backward(axes_of(launch).data(), launch.in(0), launch.in(1), launch.in(2),
                                launch.out(0), error);
}

// prologue -> y
int mean(const Launch& launch, fastnorm_error* error) {
  const fastnorm_prologue x = prologue_of(launch);
  return fastnorm_mean_forward(&x, launch.out(0), error);
}

// dy, [skip] -> dx
int mean_backward(const Launch& launch, fastnorm_error* error) {
  return fastnorm_mean_backward(launch.in(0), launch.in(1), launch.out(0), error);
}

// prologue without a gate, gate -> y
int gate(const Launch& launch, fastnorm_error* error) {
  fastnorm_prologue x = prologue_of(launch);
  if (x.gate) reject("Expected the prologue of `gate` to have no gate of its own.");
  x.gate = launch.in(kPrologueInputs);
  return fastnorm_read(&x, launch.out(0), error);
}

// prologue, gate, dy -> dx, dgate
int gate_backward(const Launch& launch, fastnorm_error* error) {
  const fastnorm_prologue x = prologue_of(launch);
  return fastnorm_gate_backward(&x, launch.in(kPrologueInputs), launch.in(kPrologueInputs + 1),
                                launch.out(0), launch.out(1), error);
}

}  // namespace

const NamedKernels& pool_kernels() {
  static const auto* kernels = new NamedKernels{
      {"pool", pool}, {"pool_backward", pool_backward},
      {"mean", mean}, {"mean_backward", mean_backward},
      {"gate", gate}, {"gate_backward", gate_backward},
  };
  return *kernels;
}

}  // namespace fastnorm
