// A depthwise convolution with both its gradients, and a dense one's weight gradient.
#include <limits>

#include "bindings/op.h"
#include "kernels/conv.h"
#include "kernels/depthwise.h"

namespace fastnorm {
namespace {

constexpr const char* kGeometry = "the convolution";

Window read_window(const Attributes& attributes, const std::string& axis) {
  const auto get = [&](const char* name) { return attributes.integer((axis + name).c_str()); };
  return {get("_inputs"), get("_outputs"), get("_kernel"), get("_stride"), get("_before")};
}

struct Geometry {
  Window rows, columns;

  explicit Geometry(const Attributes& attributes)
      : rows(read_window(attributes, "row")), columns(read_window(attributes, "column")) {}
};

Shape images_at(Call& call, int index) {
  const Shape shape = call.peek(index).shape();
  if (shape.size() != 4 || shape[3] < 1 || shape[3] > std::numeric_limits<int>::max() / 2) {
    reject("Expected images of rank 4, with channels. Received: " + describe(shape));
  }
  return shape;
}

struct WeightGrad : Geometry {
  using Geometry::Geometry;

  void run(Call& call) const {
    const Shape first = images_at(call, 0);
    const int64_t images = first[0], channels = first[3], filters = images_at(call, 1)[3];
    const Shape x{images, rows.inputs, columns.inputs, channels};
    const Shape y{images, rows.outputs, columns.outputs, filters};
    conv_weight_gradient(
        {images, static_cast<int>(channels), static_cast<int>(filters), rows, columns},
        call.input(0, x, "x", kGeometry).floats(), call.input(1, y, "dy", kGeometry).floats(),
        call.output(0, {rows.kernel, columns.kernel, channels, filters}).floats(),
        call.output(1, {filters}).floats());
  }
};

struct Shapes {
  Shape x, y, weights;
};

using Member = Shape Shapes::*;

// Takes two of a depthwise convolution's tensors, the first of them images, and gives the third.
template <auto Kernel, Member First, Member Second, Member Result>
struct Op : Geometry {
  using Geometry::Geometry;

  void run(Call& call) const {
    const Shape first = images_at(call, 0);
    const int64_t images = first[0], channels = first[3];
    const Shapes shapes{{images, rows.inputs, columns.inputs, channels},
                        {images, rows.outputs, columns.outputs, channels},
                        {rows.kernel, columns.kernel, channels, 1}};
    Kernel({images, static_cast<int>(channels), rows, columns},
           call.input(0, shapes.*First, "first", kGeometry).floats(),
           call.input(1, shapes.*Second, "second", kGeometry).floats(),
           call.output(0, shapes.*Result).floats());
  }
};

OpDefinition definition(const char* name, std::vector<const char*> outputs = {"result: float"}) {
  return {name,
          {"first: float", "second: float"},
          outputs,
          {"row_inputs: int >= 1", "row_outputs: int >= 1", "row_kernel: int >= 1",
           "row_stride: int >= 1", "row_before: int >= 0", "column_inputs: int >= 1",
           "column_outputs: int >= 1", "column_kernel: int >= 1", "column_stride: int >= 1",
           "column_before: int >= 0"},
          TF_ShapeInferenceContextSetUnknownShape};
}

const bool registered[] = {
    register_op<WeightGrad>(
        definition("FastNormConvWeightGrad", {"dweights: float", "dbias: float"})),
    register_op<Op<depthwise_forward, &Shapes::x, &Shapes::weights, &Shapes::y>>(
        definition("FastNormDepthwise")),
    register_op<Op<depthwise_input_gradient, &Shapes::y, &Shapes::weights, &Shapes::x>>(
        definition("FastNormDepthwiseInputGrad")),
    register_op<Op<depthwise_weight_gradient, &Shapes::x, &Shapes::y, &Shapes::weights>>(
        definition("FastNormDepthwiseWeightGrad")),
};

}  // namespace
}  // namespace fastnorm
