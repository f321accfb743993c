// The optimizer's ops. Each takes all variables at once, as lists of inputs.
#include "bindings/op.h"
#include "kernels/update.h"

namespace fastnorm {
namespace {

constexpr const char* kVariable = "its variable";

void expect_count(size_t received, size_t expected, const char* what) {
  if (received == expected) return;
  reject("Expected " + std::to_string(expected) + " " + what +
         ". Received: " + std::to_string(received));
}

// Inputs [0, count) are the variables, and `state_count` lists of the same length follow them.
// Fills in the weights, and gives the state to `place(parameter, list, data)`.
template <class Place>
std::vector<Parameter> read_variables(Call& call, int count, int state_count,
                                      std::vector<Shape>* shapes, Place place) {
  call.lock_variables(count * (1 + state_count));
  std::vector<Parameter> parameters(count);
  for (int i = 0; i < count; ++i) {
    const Tensor& weights = call.variable(i);
    const Shape& shape = shapes->emplace_back(weights.shape());
    parameters[i].size = weights.float_count();
    parameters[i].weights = weights.floats();
    for (int list = 0; list < state_count; ++list) {
      const Tensor& state = call.variable((1 + list) * count + i);
      state.expect(shape, "state", kVariable);
      place(parameters[i], list, state.floats());
    }
  }
  return parameters;
}

Clipping parse_clipping(const std::string& name) {
  if (name == "value") return Clipping::kValue;
  if (name == "norm") return Clipping::kNorm;
  return name == "global_norm" ? Clipping::kGlobalNorm : Clipping::kNone;
}

// `state` holds the rule's slots, list after list, and then the accumulators if there are any.
// `decays` has a '1' for each variable that weight decay applies to.
struct UpdateOp {
  int count, coefficients, accumulation_steps, slots;
  std::string rule, decays;
  Clipping clipping;

  explicit UpdateOp(const Attributes& attributes)
      : count(attributes.integer("N")),
        coefficients(attributes.integer("K")),
        accumulation_steps(attributes.integer("accumulation_steps")),
        rule(attributes.text("rule")),
        decays(attributes.text("decays")),
        clipping(parse_clipping(attributes.text("clipping"))) {
    const RuleKernels* kernels = active_isa().rule(rule.c_str());
    if (!kernels) reject("No kernel for the update rule '" + rule + "'.");
    slots = kernels->slots;
    expect_count(attributes.integer("S"), count * state_lists(), "state variables");
    expect_count(coefficients, kernels->coefficients, "coefficients");
    expect_count(decays.size(), count, "decay flags");
  }

  int state_lists() const { return slots + (accumulation_steps > 1); }

  void run(Call& call) const {
    std::vector<Shape> shapes;
    std::vector<Parameter> parameters =
        read_variables(call, count, state_lists(), &shapes, [&](Parameter& p, int list, float* at) {
          (list < slots ? p.slots[list] : p.accumulator) = at;
        });
    int next = count * (1 + state_lists());
    for (int i = 0; i < count; ++i) {
      parameters[i].gradient = call.input(next++, shapes[i], "gradient", kVariable).floats();
      parameters[i].decays = decays[i] == '1';
    }
    Update update;
    update.rule = rule.c_str();
    update.clipping = clipping;
    update.accumulation_steps = accumulation_steps;
    for (int i = 0; i < coefficients; ++i) {
      update.coefficients.push_back(call.scalar<float>(next++, "coefficient"));
    }
    update.learning_rate = call.scalar<float>(next++, "learning_rate");
    update.loss_scale = call.scalar<float>(next++, "loss_scale");
    update.weight_decay = call.scalar<float>(next++, "weight_decay");
    update.clip = call.scalar<float>(next++, "clip");
    update.other_squares = call.scalar<float>(next++, "other_squares");
    const bool due = call.scalar<bool>(next++, "due");

    float* clip_factor = call.output(0, {}).floats();
    *clip_factor = 1;
    if (due) {
      *clip_factor = apply_update(update, parameters);
    } else if (accumulation_steps > 1) {
      accumulate_gradients(update.loss_scale, parameters);
    }
  }
};

struct AverageOp {
  int count;

  explicit AverageOp(const Attributes& attributes) : count(attributes.integer("N")) {}

  void run(Call& call) const {
    std::vector<Shape> shapes;
    const std::vector<Parameter> parameters = read_variables(
        call, count, 1, &shapes, [](Parameter& p, int, float* at) { p.slots[0] = at; });
    const float momentum = call.scalar<float>(2 * count, "momentum");
    update_averages(momentum, call.scalar<bool>(2 * count + 1, "overwrite"), parameters);
  }
};

struct AllFiniteOp {
  explicit AllFiniteOp(const Attributes&) {}

  void run(Call& call) const {
    std::vector<Parameter> parameters(call.inputs());
    for (int i = 0; i < call.inputs(); ++i) {
      const Tensor& gradient = call.input(i);
      parameters[i].size = gradient.float_count();
      parameters[i].gradient = gradient.floats();
    }
    *static_cast<bool*>(call.output(0, {}).data()) = gradients_finite(parameters);
  }
};

const bool registered[] = {
    register_op<UpdateOp>(
        {"FastNormUpdate",
         {"variables: N * resource", "state: S * resource", "gradients: N * float",
          "coefficients: K * float", "learning_rate: float", "loss_scale: float",
          "weight_decay: float", "clip: float", "other_squares: float", "due: bool"},
         {"clip_factor: float"},
         {"N: int >= 1", "S: int >= 0", "K: int >= 0", "rule: string", "decays: string",
          "clipping: {'none', 'value', 'norm', 'global_norm'}", "accumulation_steps: int >= 1"},
         shape_scalar}),
    register_op<AverageOp>({"FastNormAverage",
                            {"variables: N * resource", "averages: N * resource", "momentum: float",
                             "overwrite: bool"},
                            {},
                            {"N: int >= 1"},
                            shape_none}),
    register_op<AllFiniteOp>({"FastNormAllFinite",
                              {"gradients: N * float"},
                              {"finite: bool"},
                              {"N: int >= 1"},
                              shape_scalar}),
};

}  // namespace
}  // namespace fastnorm
