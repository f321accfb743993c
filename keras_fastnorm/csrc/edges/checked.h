// The C interface's operands and endings, checked.
#pragma once

#include "core/checks.h"
#include "edges/edges.h"

namespace fastnorm {

// The shape of images with channels last, which has a rank of at least 2.
Shape image_shape(const fastnorm_tensor* tensor, const char* name);
int64_t pixel_count(const Shape& images);

// For a tensor of this shape. Null gives no steps.
Steps read_steps(const fastnorm_steps* steps, const Shape& shape);
Source read_source(const fastnorm_operand* operand);
inline Shape operand_shape(const fastnorm_operand* operand) {
  return image_shape(given(operand, "x").x, "x");
}

// A gradient that is to be added to another of this shape. It may be null.
Steps read_skip(const fastnorm_tensor* skip, const Shape& shape);

}  // namespace fastnorm
