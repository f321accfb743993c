// A depthwise convolution and its gradients. Each op takes two of x, y and the weights, and gives
// the third.
#include <limits>

#include "bindings/op.h"
#include "kernels/depthwise.h"

namespace fastnorm {
namespace {

constexpr const char* kGeometry = "the convolution";

Window read_window(const Attributes& attributes, const std::string& axis) {
  const auto get = [&](const char* name) { return attributes.integer((axis + name).c_str()); };
  return {get("_inputs"), get("_outputs"), get("_kernel"), get("_stride"), get("_before")};
}

struct Shapes {
  Depthwise conv;
  Shape x, y, weights;
};

struct DepthwiseOp {
  Window rows, columns;

  explicit DepthwiseOp(const Attributes& attributes)
      : rows(read_window(attributes, "row")), columns(read_window(attributes, "column")) {}

  // The first input is always a batch of images.
  Shapes measure(Call& call) const {
    const Shape first = call.peek(0).shape();
    if (first.size() != 4 || first[3] > std::numeric_limits<int>::max() / 2) {
      reject("Expected images of rank 4. Received: " + describe(first));
    }
    const int64_t images = first[0], channels = first[3];
    return {{images, static_cast<int>(channels), rows, columns},
            {images, rows.inputs, columns.inputs, channels},
            {images, rows.outputs, columns.outputs, channels},
            {rows.kernel, columns.kernel, channels, 1}};
  }
};

using Member = Shape Shapes::*;

template <auto Kernel, Member First, Member Second, Member Result>
struct Op : DepthwiseOp {
  using DepthwiseOp::DepthwiseOp;

  void run(Call& call) const {
    const Shapes shapes = measure(call);
    const float* first = call.input(0, shapes.*First, "first", kGeometry).floats();
    const float* second = call.input(1, shapes.*Second, "second", kGeometry).floats();
    float* result = call.output(0, shapes.*Result).floats();
    if (shapes.conv.channels > 0) Kernel(shapes.conv, first, second, result);
  }
};

OpDefinition definition(const char* name) {
  return {name,
          {"first: float", "second: float"},
          {"result: float"},
          {"row_inputs: int >= 1", "row_outputs: int >= 1", "row_kernel: int >= 1",
           "row_stride: int >= 1", "row_before: int >= 0", "column_inputs: int >= 1",
           "column_outputs: int >= 1", "column_kernel: int >= 1", "column_stride: int >= 1",
           "column_before: int >= 0"},
          TF_ShapeInferenceContextSetUnknownShape};
}

const bool registered[] = {
    register_op<Op<depthwise_forward, &Shapes::x, &Shapes::weights, &Shapes::y>>(
        definition("FastNormDepthwise")),
    register_op<Op<depthwise_input_gradient, &Shapes::y, &Shapes::weights, &Shapes::x>>(
        definition("FastNormDepthwiseInputGrad")),
    register_op<Op<depthwise_weight_gradient, &Shapes::x, &Shapes::y, &Shapes::weights>>(
        definition("FastNormDepthwiseWeightGrad")),
};

}  // namespace
}  // namespace fastnorm
