// The norms and activations by name. Each comment lists inputs -> outputs, and those in brackets
// may be left out.
#include "core/launch.h"

namespace fastnorm {
namespace {

// x -> mean, variance
int moments(const Launch& launch, fastnorm_error* error) {
  return fastnorm_moments(launch.in(0), launch.integer("axis"), launch.out(0), launch.out(1),
                          error);
}

fastnorm_norm norm_of(const Launch& launch) {
  return {launch.in(0), launch.in(1),           launch.in(2),           launch.in(3),
          launch.in(4), launch.integer("axis"), launch.real("epsilon"), launch.activation()};
}

// x, mean, variance, gamma, beta, [residual] -> y
int batch_norm(const Launch& launch, fastnorm_error* error) {
  const fastnorm_norm norm = norm_of(launch);
  return fastnorm_norm_forward(&norm, launch.optional_in(5), launch.out(0), error);
}

// x, mean, variance, gamma, beta, dy, [saved] -> dx, dgamma, dbeta, [dresidual]
int batch_norm_backward(const Launch& launch, fastnorm_error* error) {
  const fastnorm_norm norm = norm_of(launch);
  const fastnorm_norm_gradients gradients{launch.in(5),
                                          launch.optional_in(6),
                                          launch.flag("saved_output"),
                                          launch.flag("batch_statistics"),
                                          launch.out(0),
                                          launch.out(1),
                                          launch.out(2),
                                          launch.optional_out(3)};
  return fastnorm_norm_backward(&norm, &gradients, error);
}

// x -> y
int activate(const Launch& launch, fastnorm_error* error) {
  return fastnorm_activate(launch.activation(), launch.in(0), launch.out(0), error);
}

// x, dy -> dx
int activate_backward(const Launch& launch, fastnorm_error* error) {
  return fastnorm_activate_backward(launch.activation(), launch.in(0), launch.in(1), launch.out(0),
                                    error);
}

fastnorm_sample_norm sample_norm_of(const Launch& launch, const fastnorm_tensor* statistics) {
  return {launch.in(0),
          launch.in(1),
          launch.in(2),
          launch.in(3),
          statistics,
          launch.integer("groups"),
          launch.flag("centered"),
          launch.real("epsilon"),
          launch.activation()};
}

// x, gamma, beta, [residual], [addend] -> y, statistics, [sum]
int sample_norm(const Launch& launch, fastnorm_error* error) {
  const fastnorm_sample_norm norm = sample_norm_of(launch, launch.out(1));
  return fastnorm_sample_norm_forward(&norm, launch.in(4), launch.optional_out(2), launch.out(0),
                                      error);
}

// x, gamma, beta, [residual], statistics, dy, [skip] -> dx, dgamma, dbeta, [dresidual]
int sample_norm_backward(const Launch& launch, fastnorm_error* error) {
  const fastnorm_sample_norm norm = sample_norm_of(launch, launch.in(4));
  const fastnorm_sample_gradients gradients{launch.in(5),  launch.in(6),  launch.out(0),
                                            launch.out(1), launch.out(2), launch.optional_out(3)};
  return fastnorm_sample_norm_backward(&norm, &gradients, error);
}

}  // namespace

const NamedKernels& norm_kernels() {
  static const auto* kernels = new NamedKernels{
      {"moments", moments},
      {"batch_norm", batch_norm},
      {"batch_norm_backward", batch_norm_backward},
      {"activate", activate},
      {"activate_backward", activate_backward},
      {"sample_norm", sample_norm},
      {"sample_norm_backward", sample_norm_backward},
  };
  return *kernels;
}

}  // namespace fastnorm
