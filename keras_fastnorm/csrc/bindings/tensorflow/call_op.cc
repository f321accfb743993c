// One op for every kernel that has no state: it hands its tensors and attributes to the C
// interface.
#include "bindings/attributes.h"
#include "bindings/tensorflow/op.h"

namespace fastnorm {
namespace {

// An op's attributes are fixed when it is registered, so the kernel's come flattened. Each has an
// entry in `names`, `types` and `counts`, and takes that many values from the list of its type.
void unflatten(const Attributes& op, AttributeList* list) {
  const auto names = op.texts("names"), strings = op.texts("strings");
  const auto types = op.integers("types"), counts = op.integers("counts");
  const auto integers = op.integers("integers");
  const auto floats = op.reals("floats");
  if (types.size() != names.size() || counts.size() != names.size()) {
    reject("Expected a type and a count for each attribute.");
  }
  int64_t taken[3] = {};
  for (size_t i = 0; i < names.size(); ++i) {
    const int64_t type = types[i], count = counts[i];
    const auto take = [&](const auto& values) {
      if (count < 0 || count > static_cast<int64_t>(values.size()) - taken[type]) {
        reject("Expected " + std::to_string(count) + " values for the attribute `" + names[i] +
               "`.");
      }
      return values.begin() + std::exchange(taken[type], taken[type] + count);
    };
    if (type == FASTNORM_INTEGERS) {
      const auto first = take(integers);
      list->add(names[i], std::vector<int64_t>(first, first + count));
    } else if (type == FASTNORM_FLOATS) {
      const auto first = take(floats);
      list->add(names[i], std::vector<double>(first, first + count));
    } else if (type == FASTNORM_STRING && count == 1) {
      list->add(names[i], *take(strings));
    } else {
      reject("Expected the attribute `" + names[i] + "` to be integers, floats or one string.");
    }
  }
}

struct CallOp {
  std::string kernel;
  AttributeList attributes;
  uint32_t absent;
  std::vector<int64_t> overwrites;

  explicit CallOp(const Attributes& op)
      : kernel(op.text("kernel")),
        absent(op.integer("absent")),
        overwrites(op.integers("overwrites")) {
    unflatten(op, &attributes);
    if (overwrites.size() % 2) reject("Expected `overwrites` to hold pairs.");
  }

  // The inputs whose buffer this output may take, in the order of preference.
  std::vector<int> reusable(int output, int inputs) const {
    std::vector<int> found;
    for (size_t i = 0; i < overwrites.size(); i += 2) {
      const int64_t input = overwrites[i];
      if (input < 0 || input >= inputs) {
        reject("Expected `overwrites` to name one of " + std::to_string(inputs) +
               " inputs. Received: " + std::to_string(input));
      }
      if (overwrites[i + 1] == output) found.push_back(static_cast<int>(input));
    }
    return found;
  }

  void run(Call& call) const {
    const int count = call.inputs() - 1;
    const Tensor* shapes = call.input(count);
    const int64_t* next = static_cast<const int64_t*>(shapes->data);
    const int64_t* const end = next + shapes->bytes() / sizeof(int64_t);
    std::vector<fastnorm_tensor> inputs, outputs;
    // Allocate the outputs first: TensorFlow won't reuse the buffer of an input that we hold.
    for (int i = 0; i < call.outputs(); ++i, next += 1 + *next) {
      if (next == end || *next < 0 || *next >= end - next) reject("Expected each output's shape.");
      outputs.push_back(*call.output(i, Shape(next + 1, next + 1 + *next), reusable(i, count)));
    }
    for (int i = 0; i < count; ++i) inputs.push_back(*call.input(i));
    const fastnorm_launch launch = attributes.launch(kernel, inputs, outputs, absent);
    invoke(fastnorm_launch_kernel, &launch);
  }
};

// `shapes` has each output's rank and then its sizes. `overwrites` has pairs of an index in
// `inputs` and that of an output which may take its buffer. `key` is for the gradient, in Python.
const bool registered =
    register_op<CallOp>({"FastNormCall",
                         {"inputs: input_types", "shapes: int64"},
                         {"outputs: output_types"},
                         {"input_types: list(type)", "output_types: list(type)", "kernel: string",
                          "names: list(string)", "types: list(int)", "counts: list(int)",
                          "integers: list(int)", "floats: list(float)", "strings: list(string)",
                          "absent: int", "overwrites: list(int)", "key: string"},
                         TF_ShapeInferenceContextSetUnknownShape});

}  // namespace
}  // namespace fastnorm
