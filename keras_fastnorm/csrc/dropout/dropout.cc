// Dropout with a prologue and a residual add, in one pass. The same kernel gives its gradient.
#include "core/thread_pool.h"
#include "dropout/noise.h"
#include "fusion/checked.h"
#include "fusion/launches.h"

using namespace fastnorm;

int fastnorm_dropout(const fastnorm_prologue* x, const fastnorm_noise* noise,
                     const fastnorm_tensor* residual, const fastnorm_tensor* y,
                     fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = shape_of(given(x, "x").x, "x");
    const Noise mask(given(noise, "noise"), element_count(shape));
    const float* added = residual ? floats(residual, "residual", shape, "x") : nullptr;
    float* out = floats(y, "y", shape, "x");
    if (element_count(shape) == 0) return;
    const Source source = read_source(x);
    const int64_t channels = source.channels();
    const Cut tasks = Cut::at_most(pixel_count(shape), ceil_div(1 << 13, channels), 1);
    parallel_for(tasks.count, [&](int64_t task) {
      const int64_t first = tasks.begin(task) * channels;
      const int count = static_cast<int>(tasks.width(task) * channels);
      active_isa().dropout.drop(source.view(tasks.begin(task), tasks.width(task), out + first),
                                mask.factors(first, count, task_scratch(count + Noise::kSlack)),
                                added ? added + first : nullptr, count, out + first);
    });
  });
}

namespace fastnorm {
namespace {

// prologue, noise, [residual] -> y
int dropout(const Launch& launch, fastnorm_error* error) {
  const fastnorm_prologue x = prologue_of(launch);
  const fastnorm_noise noise = noise_of(launch, kPrologueInputs);
  return fastnorm_dropout(&x, &noise, launch.in(kPrologueInputs + 1), launch.out(0), error);
}

// dy, noise -> dx
int dropout_backward(const Launch& launch, fastnorm_error* error) {
  const fastnorm_prologue dy{launch.in(0), nullptr, {}};
  const fastnorm_noise noise = noise_of(launch, 1);
  return fastnorm_dropout(&dy, &noise, nullptr, launch.out(0), error);
}

}  // namespace

const NamedKernels& dropout_kernels() {
  static const auto* kernels =
      new NamedKernels{{"dropout", dropout}, {"dropout_backward", dropout_backward}};
  return *kernels;
}

}  // namespace fastnorm
