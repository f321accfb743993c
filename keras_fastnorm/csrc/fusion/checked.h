// Checks the C interface's prologues and epilogues, and converts them for the kernels.
#pragma once

#include "core/checks.h"
#include "fusion/prologue.h"

namespace fastnorm {

// The shape of images with channels last, which has a rank of at least 2.
Shape image_shape(const fastnorm_tensor* tensor, const char* name);
int64_t pixel_count(const Shape& images);

// Checks elementwise ops that will be applied to a tensor of this shape.
Elementwise read_elementwise(const fastnorm_elementwise& ops, const Shape& shape);
// A gate has a row for each image of x, or for each pixel. read_gate checks `tensor` against it.
int64_t pixels_for_each_gate(const fastnorm_tensor* gate, const Shape& x);
float* read_gate(const fastnorm_tensor* tensor, const char* name, const Shape& x,
                 const fastnorm_tensor* gate);
Source read_source(const fastnorm_prologue* prologue);
inline Shape input_shape(const fastnorm_prologue* prologue) {
  return image_shape(given(prologue, "x").x, "x");
}

// An epilogue that adds the gradient `skip`, which may be null, to a dx of this shape.
Elementwise read_skip(const fastnorm_tensor* skip, const Shape& shape);

}  // namespace fastnorm
