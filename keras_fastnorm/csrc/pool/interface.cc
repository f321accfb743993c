// The part of fastnorm.h for pools, means and gates.
#include "fusion/checked.h"
#include "pool/pool.h"

namespace fastnorm {
namespace {

Pool read_pool(const fastnorm_axis* axes, const Shape& x, const Shape& y, bool chooses) {
  const std::vector<Window> windows = read_windows(&given(axes, "axes"), x, y);
  PoolAxis own[3] = {{windows[0]}, {windows[1]}, {windows[2]}};
  double taps = 1;
  for (size_t i = 0; i + 2 < x.size(); ++i) {
    PoolAxis& axis = own[5 - x.size() + i];
    const Window& w = axis.window;
    axis.zeros_before = axes[i].before, axis.zeros_after = axes[i].after;
    const int64_t end = w.inputs + axis.zeros_after;
    const bool filled = w.input(0, w.kernel - 1) >= -axis.zeros_before &&
                        w.input(w.outputs - 1, 0) < end && end + axis.zeros_before > 0;
    if (w.dilation != 1 || (w.outputs && !filled)) {
      reject("Expected each window of a pool to hold an input, with no dilation. Received: " +
             describe(x) + " to " + describe(y));
    }
    taps *= w.kernel;
  }
  if (taps > (chooses ? 256 : kLargestSize))
    reject("Expected a pool's window to have under 2^30 elements, and at most 256 for a maximum.");
  if (x[0] != y[0] || x.back() != y.back()) {
    reject("Expected a pool to keep the images and channels. Received: " + describe(x) + " to " +
           describe(y));
  }
  return {x[0], static_cast<int>(x.back()), own[0], own[1], own[2]};
}

uint8_t* read_choices(const fastnorm_tensor* choices, const Shape& y) {
  if (!choices) return nullptr;
  return static_cast<uint8_t*>(data(choices, "choices", FASTNORM_UINT8, y, "y"));
}

Images read_images(const Shape& x) {
  return {x[0], x[0] ? pixel_count(x) / x[0] : 0, static_cast<int>(x.back())};
}

float* for_each_image(const fastnorm_tensor* tensor, const char* name, const Shape& x) {
  return floats(tensor, name, {x[0], x.back()}, "x's images and channels");
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_read(const fastnorm_prologue* x, const fastnorm_tensor* y, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = input_shape(x);
    read_source(x).read_all(pixel_count(shape), floats(y, "y", shape, "x"));
  });
}

int fastnorm_gate_backward(const fastnorm_prologue* x, const fastnorm_tensor* gate,
                           const fastnorm_tensor* dy, const fastnorm_tensor* dx,
                           const fastnorm_tensor* dgate, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = input_shape(x);
    Images images = read_images(shape);
    if (pixels_for_each_gate(gate, shape) == 1) images = {pixel_count(shape), 1, images.channels};
    gate_backward(images, read_source(x), read_gate(gate, "gate", shape, gate),
                  floats(dy, "dy", shape, "x"), floats(dx, "dx", shape, "x"),
                  read_gate(dgate, "dgate", shape, gate));
  });
}

int fastnorm_mean_forward(const fastnorm_prologue* x, const fastnorm_tensor* y,
                          fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = input_shape(x);
    mean_forward(read_images(shape), read_source(x), for_each_image(y, "y", shape));
  });
}

int fastnorm_mean_backward(const fastnorm_tensor* dy, const fastnorm_tensor* skip,
                           const fastnorm_tensor* dx, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = image_shape(dx, "dx");
    mean_backward(read_images(shape), for_each_image(dy, "dy", shape),
                  read_skip(skip, shape).residual, floats(dx, "dx", shape, "dx"));
  });
}

int fastnorm_pool_forward(const fastnorm_axis axes[3], const fastnorm_prologue* x,
                          const fastnorm_tensor* y, const fastnorm_tensor* choices,
                          fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = image_shape(y, "y");
    pool_forward(read_pool(axes, input_shape(x), shape, choices), read_source(x),
                 floats(y, "y", shape, "y"), read_choices(choices, shape));
  });
}

int fastnorm_pool_backward(const fastnorm_axis axes[3], const fastnorm_tensor* dy,
                           const fastnorm_tensor* choices, const fastnorm_tensor* skip,
                           const fastnorm_tensor* dx, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape x = image_shape(dx, "dx"), y = image_shape(dy, "dy");
    pool_backward(read_pool(axes, x, y, choices), floats(dy, "dy", y, "dy"),
                  read_choices(choices, y), read_skip(skip, x).residual, floats(dx, "dx", x, "dx"));
  });
}
