#include "fusion/checked.h"

#include "core/window.h"
#include "norm/norm.h"

namespace fastnorm {

Shape image_shape(const fastnorm_tensor* tensor, const char* name) {
  const Shape shape = shape_of(tensor, name);
  if (shape.size() < 2 || shape.back() < 1 || shape.back() > kLargestSize) {
    reject(std::string("Expected `") + name +
           "` to be of rank 2 or more, with channels. Received: " + describe(shape));
  }
  return shape;
}

int64_t pixel_count(const Shape& images) { return element_count(images) / images.back(); }

Elementwise read_elementwise(const fastnorm_elementwise& ops, const Shape& shape) {
  Elementwise checked;
  const auto vector = [&](const fastnorm_tensor* tensor, const char* name) {
    return floats(tensor, name, {shape.back()}, "the channels");
  };
  if (ops.mean || ops.variance || ops.gamma || ops.beta) {
    checked = {vector(ops.mean, "mean"), vector(ops.variance, "variance"),
               vector(ops.gamma, "gamma"), vector(ops.beta, "beta"), ops.epsilon};
  }
  if (ops.residual) checked.residual = floats(ops.residual, "residual", shape, "the other term");
  if (ops.activation.name) checked.activation = known_activation(ops.activation);
  return checked;
}

int64_t pixels_for_each_gate(const fastnorm_tensor* gate, const Shape& x) {
  return shape_of(gate, "gate").size() > 2 || x[0] == 0 ? 1 : pixel_count(x) / x[0];
}

float* read_gate(const fastnorm_tensor* tensor, const char* name, const Shape& x,
                 const fastnorm_tensor* gate) {
  if (shape_of(gate, "gate").size() > 2) return floats(tensor, name, x, "x");
  return floats(tensor, name, {x[0], x.back()}, "x's images and channels");
}

Source read_source(const fastnorm_prologue* prologue) {
  const Shape shape = input_shape(prologue);
  const float* gate = nullptr;
  if (prologue->gate) gate = read_gate(prologue->gate, "gate", shape, prologue->gate);
  return {floats(prologue->x, "x", shape, "x"), shape.back(),
          read_elementwise(prologue->elementwise, shape), gate,
          gate ? pixels_for_each_gate(prologue->gate, shape) : 0};
}

Elementwise read_skip(const fastnorm_tensor* skip, const Shape& shape) {
  Elementwise elementwise;
  if (skip) elementwise.residual = floats(skip, "skip", shape, "dx");
  return elementwise;
}

}  // namespace fastnorm
