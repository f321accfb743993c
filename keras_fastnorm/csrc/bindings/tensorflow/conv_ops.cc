// Dense and depthwise convolutions, each with both its gradients.
#include "bindings/tensorflow/op.h"

namespace fastnorm {
namespace {

fastnorm_window read_window(const Attributes& attributes, const std::string& axis) {
  const auto get = [&](const char* name) { return attributes.integer((axis + name).c_str()); };
  return {get("_inputs"), get("_outputs"), get("_kernel"), get("_stride"), get("_before")};
}

fastnorm_conv read_conv(const Attributes& attributes, bool depthwise) {
  return {read_window(attributes, "row"), read_window(attributes, "column"), depthwise};
}

void forward(const fastnorm_conv& conv, Call& call) {
  const Tensor *x = call.input(0), *weights = call.input(1);
  const int64_t filters = (conv.depthwise ? x : weights)->size(3);
  invoke(fastnorm_conv_forward, &conv, x, weights, call.optional_input(2, "bias"),
         call.output(0, {x->size(0), conv.rows.outputs, conv.columns.outputs, filters}));
}

void input_gradient(const fastnorm_conv& conv, Call& call) {
  const Tensor *dy = call.input(0), *weights = call.input(1);
  invoke(fastnorm_conv_input_gradient, &conv, dy, weights,
         call.output(0, {dy->size(0), conv.rows.inputs, conv.columns.inputs, weights->size(2)}));
}

void weight_gradient(const fastnorm_conv& conv, Call& call) {
  const Tensor *x = call.input(0), *dy = call.input(1);
  const int64_t filters = conv.depthwise ? 1 : dy->size(3);
  invoke(fastnorm_conv_weight_gradient, &conv, x, dy,
         call.output(0, {conv.rows.kernel, conv.columns.kernel, x->size(3), filters}),
         conv.depthwise ? nullptr : call.output(1, {filters}));
}

template <void (*Run)(const fastnorm_conv&, Call&), bool Depthwise>
struct Op {
  fastnorm_conv conv;

  explicit Op(const Attributes& attributes) : conv(read_conv(attributes, Depthwise)) {}
  void run(Call& call) const { Run(conv, call); }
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
    register_op<Op<forward, false>>(with_bias(definition("FastNormConv"))),
    register_op<Op<input_gradient, false>>(definition("FastNormConvInputGrad")),
    register_op<Op<weight_gradient, false>>(
        definition("FastNormConvWeightGrad", {"dweights: float", "dbias: float"})),
    register_op<Op<forward, true>>(definition("FastNormDepthwise")),
    register_op<Op<input_gradient, true>>(definition("FastNormDepthwiseInputGrad")),
    register_op<Op<weight_gradient, true>>(definition("FastNormDepthwiseWeightGrad")),
};

}  // namespace
}  // namespace fastnorm
