// Dense and depthwise convolutions, each with both its gradients.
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

// Of images, or of weights.
Shape shape_at(Call& call, int index) {
  const Shape shape = call.peek(index).shape();
  if (shape.size() != 4 || shape[3] < 1 || shape[3] > std::numeric_limits<int>::max() / 2) {
    reject("Expected a tensor of rank 4, with channels. Received: " + describe(shape));
  }
  return shape;
}

struct Shapes {
  Shape x, y, weights;
};

struct Dense : Shapes {
  Conv conv;

  Dense(const Geometry& g, int64_t images, int64_t channels, int64_t filters)
      : Shapes{{images, g.rows.inputs, g.columns.inputs, channels},
               {images, g.rows.outputs, g.columns.outputs, filters},
               {g.rows.kernel, g.columns.kernel, channels, filters}},
        conv{images, static_cast<int>(channels), static_cast<int>(filters), g.rows, g.columns} {
    if (channels < 1 || channels != conv.channels) {
      reject("Expected weights with channels. Received: " + describe(weights));
    }
  }
};

struct Forward : Geometry {
  using Geometry::Geometry;

  void run(Call& call) const {
    const Shape x = shape_at(call, 0);
    const Dense d(*this, x[0], x[3], shape_at(call, 1)[3]);
    if (call.inputs() > 3) reject("Expected at most one bias.");
    conv_forward(d.conv, call.input(0, d.x, "x", kGeometry).floats(),
                 call.input(1, d.weights, "weights", kGeometry).floats(),
                 call.inputs() > 2 ? call.input(2, {d.y[3]}, "bias", kGeometry).floats() : nullptr,
                 call.output(0, d.y).floats());
  }
};

struct InputGrad : Geometry {
  using Geometry::Geometry;

  void run(Call& call) const {
    const Shape dy = shape_at(call, 0);
    const Dense d(*this, dy[0], shape_at(call, 1)[2], dy[3]);
    conv_input_gradient(d.conv, call.input(0, d.y, "dy", kGeometry).floats(),
                        call.input(1, d.weights, "weights", kGeometry).floats(),
                        call.output(0, d.x).floats());
  }
};

struct WeightGrad : Geometry {
  using Geometry::Geometry;

  void run(Call& call) const {
    const Shape x = shape_at(call, 0);
    const Dense d(*this, x[0], x[3], shape_at(call, 1)[3]);
    conv_weight_gradient(d.conv, call.input(0, d.x, "x", kGeometry).floats(),
                         call.input(1, d.y, "dy", kGeometry).floats(),
                         call.output(0, d.weights).floats(), call.output(1, {d.y[3]}).floats());
  }
};

using Member = Shape Shapes::*;

// Takes two of a depthwise convolution's tensors, the first of them images, and gives the third.
template <auto Kernel, Member First, Member Second, Member Result>
struct Op : Geometry {
  using Geometry::Geometry;

  void run(Call& call) const {
    const Shape first = shape_at(call, 0);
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

OpDefinition with_bias(OpDefinition op) {
  op.inputs.push_back("bias: biases * float");
  op.attributes.push_back("biases: int >= 0");
  return op;
}

const bool registered[] = {
    register_op<Forward>(with_bias(definition("FastNormConv"))),
    register_op<InputGrad>(definition("FastNormConvInputGrad")),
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
