#include "edges/checked.h"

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

Steps read_steps(const fastnorm_steps* steps, const Shape& shape) {
  Steps checked;
  if (!steps) return checked;
  const auto vector = [&](const fastnorm_tensor* tensor, const char* name) {
    return floats(tensor, name, {shape.back()}, "the channels");
  };
  if (steps->mean || steps->variance || steps->gamma || steps->beta) {
    checked = {vector(steps->mean, "mean"), vector(steps->variance, "variance"),
               vector(steps->gamma, "gamma"), vector(steps->beta, "beta"), steps->epsilon};
  }
  if (steps->residual) checked.residual = floats(steps->residual, "residual", shape, "its partner");
  checked.activation = known_activation(steps->activation ? steps->activation : "linear");
  checked.parameter = steps->parameter;
  return checked;
}

Source read_source(const fastnorm_operand* operand) {
  const Shape shape = operand_shape(operand);
  const float* gate = nullptr;
  if (operand->gate) gate = floats(operand->gate, "gate", {shape[0], shape.back()}, "x's ends");
  return {floats(operand->x, "x", shape, "x"), shape.back(), read_steps(&operand->steps, shape),
          gate, shape[0] ? pixel_count(shape) / shape[0] : 0};
}

Steps read_skip(const fastnorm_tensor* skip, const Shape& shape) {
  Steps steps;
  if (skip) steps.residual = floats(skip, "skip", shape, "dx");
  return steps;
}

}  // namespace fastnorm
