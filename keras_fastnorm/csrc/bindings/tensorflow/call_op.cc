// One op for every kernel that has no state: it hands its tensors and attributes to fastnorm_call.
#include "bindings/tensorflow/op.h"

namespace fastnorm {
namespace {

struct ByName {
  std::string kernel, text;
  std::vector<double> numbers;
  int absent, spare;

  explicit ByName(const Attributes& attributes)
      : kernel(attributes.text("kernel")),
        text(attributes.text("text")),
        absent(attributes.integer("absent")),
        spare(attributes.integer("spare")) {
    for (const float number : attributes.reals("numbers")) numbers.push_back(number);
  }

  void run(Call& call) const {
    const int count = call.inputs() - 1;
    const Tensor* shapes = call.input(count);
    const int64_t* next = static_cast<const int64_t*>(shapes->data);
    const int64_t* const end = next + shapes->bytes() / sizeof(int64_t);
    std::vector<fastnorm_tensor> inputs, outputs;
    for (int i = 0; i < call.outputs(); ++i, next += 1 + *next) {
      if (next == end || *next < 0 || *next >= end - next) reject("Expected each output's shape.");
      std::vector<int> reusable(i == 0 && spare >= 0 && spare < count, spare);
      outputs.push_back(*call.output(i, Shape(next + 1, next + 1 + *next), reusable));
    }
    for (int i = 0; i < count; ++i) inputs.push_back(*call.input(i));
    const fastnorm_request request{kernel.c_str(),
                                   {inputs.data(), count},
                                   {outputs.data(), call.outputs()},
                                   numbers.data(),
                                   static_cast<int64_t>(numbers.size()),
                                   text.c_str(),
                                   static_cast<uint32_t>(absent)};
    invoke(fastnorm_call, &request);
  }
};

// `shapes` has each output's rank and then its sizes. The first output may take the buffer of the
// input `spare`. `key` is for the gradient, in Python.
const bool registered = register_op<ByName>(
    {"FastNormCall",
     {"inputs: input_types", "shapes: int64"},
     {"outputs: output_types"},
     {"input_types: list(type)", "output_types: list(type)", "kernel: string", "text: string",
      "numbers: list(float)", "absent: int", "spare: int", "key: string"},
     TF_ShapeInferenceContextSetUnknownShape});

}  // namespace
}  // namespace fastnorm
