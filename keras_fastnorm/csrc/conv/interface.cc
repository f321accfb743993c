// The convolutions' part of fastnorm.h.
#include <algorithm>
#include <limits>

#include "conv/conv.h"
#include "conv/depthwise.h"
#include "core/checks.h"

namespace fastnorm {
namespace {

constexpr const char* kGeometry = "the convolution";
// The kernels add two sizes in an int.
constexpr int64_t kLargest = std::numeric_limits<int>::max() / 2;

Window read(const fastnorm_window& w) {
  const int64_t reach = (int64_t{w.outputs} - 1) * w.stride + w.kernel;
  if (std::min({w.inputs, w.outputs, w.kernel, w.stride}) < 1 || w.before < 0 ||
      std::max<int64_t>({w.inputs, w.stride, w.before, reach}) > kLargest) {
    reject("Expected a window of positive sizes, below 2^30. Received: " +
           describe({w.inputs, w.outputs, w.kernel, w.stride, w.before}));
  }
  return {w.inputs, w.outputs, w.kernel, w.stride, w.before};
}

// One size of images, or of weights.
int64_t size_at(const fastnorm_tensor* tensor, const char* name, int axis) {
  const Shape shape = shape_of(tensor, name);
  if (shape.size() != 4 || (axis > 0 && (shape[axis] < 1 || shape[axis] > kLargest))) {
    reject(std::string("Expected `") + name +
           "` to be of rank 4, with channels. Received: " + describe(shape));
  }
  return shape[axis];
}

// A convolution, and the shapes that it asks of its tensors.
struct Geometry {
  Conv dense;
  bool is_depthwise;

  Geometry(const fastnorm_conv& conv, int64_t images, int64_t channels, int64_t filters)
      : dense{images, static_cast<int>(channels), static_cast<int>(filters), read(conv.rows),
              read(conv.columns)},
        is_depthwise(conv.depthwise) {}

  Depthwise depthwise() const { return {dense.images, dense.channels, dense.rows, dense.columns}; }

  float* inputs(const fastnorm_tensor* tensor, const char* name) const {
    const Shape shape{dense.images, dense.rows.inputs, dense.columns.inputs, dense.channels};
    return floats(tensor, name, shape, kGeometry);
  }
  float* outputs(const fastnorm_tensor* tensor, const char* name) const {
    const Shape shape{dense.images, dense.rows.outputs, dense.columns.outputs, dense.filters};
    return floats(tensor, name, shape, kGeometry);
  }
  float* weights(const fastnorm_tensor* tensor, const char* name) const {
    const int last = is_depthwise ? 1 : dense.filters;
    const Shape shape{dense.rows.kernel, dense.columns.kernel, dense.channels, last};
    return floats(tensor, name, shape, kGeometry);
  }
  float* bias(const fastnorm_tensor* tensor, const char* name) const {
    if (!is_depthwise) return floats(tensor, name, {dense.filters}, kGeometry);
    if (tensor) reject(std::string("Expected no `") + name + "` for a depthwise convolution.");
    return nullptr;
  }
};

// From x, and from a tensor whose last axis is the filters.
Geometry geometry_of(const fastnorm_conv* conv, const fastnorm_tensor* x,
                     const fastnorm_tensor* other, const char* name) {
  const int64_t channels = size_at(x, "x", 3);
  const int64_t filters = given(conv, "conv").depthwise ? channels : size_at(other, name, 3);
  return {*conv, size_at(x, "x", 0), channels, filters};
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_conv_forward(const fastnorm_conv* conv, const fastnorm_tensor* x,
                          const fastnorm_tensor* weights, const fastnorm_tensor* bias,
                          const fastnorm_tensor* y, fastnorm_error* error) {
  return guarded(error, [&] {
    const Geometry g = geometry_of(conv, x, weights, "weights");
    const float* in = g.inputs(x, "x");
    const float* w = g.weights(weights, "weights");
    const float* b = bias ? g.bias(bias, "bias") : nullptr;
    float* out = g.outputs(y, "y");
    g.is_depthwise ? depthwise_forward(g.depthwise(), in, w, out)
                   : conv_forward(g.dense, in, w, b, out);
  });
}

int fastnorm_conv_input_gradient(const fastnorm_conv* conv, const fastnorm_tensor* dy,
                                 const fastnorm_tensor* weights, const fastnorm_tensor* dx,
                                 fastnorm_error* error) {
  return guarded(error, [&] {
    const int64_t filters = size_at(dy, "dy", 3);
    const int64_t channels =
        given(conv, "conv").depthwise ? filters : size_at(weights, "weights", 2);
    const Geometry g(*conv, size_at(dy, "dy", 0), channels, filters);
    const float* in = g.outputs(dy, "dy");
    const float* w = g.weights(weights, "weights");
    float* out = g.inputs(dx, "dx");
    g.is_depthwise ? depthwise_input_gradient(g.depthwise(), in, w, out)
                   : conv_input_gradient(g.dense, in, w, out);
  });
}

int fastnorm_conv_weight_gradient(const fastnorm_conv* conv, const fastnorm_tensor* x,
                                  const fastnorm_tensor* dy, const fastnorm_tensor* dweights,
                                  const fastnorm_tensor* dbias, fastnorm_error* error) {
  return guarded(error, [&] {
    const Geometry g = geometry_of(conv, x, dy, "dy");
    const float* in = g.inputs(x, "x");
    const float* upstream = g.outputs(dy, "dy");
    float* dw = g.weights(dweights, "dweights");
    float* db = g.bias(dbias, "dbias");
    g.is_depthwise ? depthwise_weight_gradient(g.depthwise(), in, upstream, dw)
                   : conv_weight_gradient(g.dense, in, upstream, dw, db);
  });
}
