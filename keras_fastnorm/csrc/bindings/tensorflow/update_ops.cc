// The ops that change variables. The optimizer's ops take all variables at once, as input lists.
#include <algorithm>

#include "bindings/tensorflow/op.h"

namespace fastnorm {
namespace {

// Reads an op's inputs in their order.
class Reader {
 public:
  explicit Reader(Call& call) : call_(call) { tensors_.reserve(call.inputs()); }

  fastnorm_tensors variables(int count) { return list(count, &Call::variable); }
  fastnorm_tensors tensors(int count) { return list(count, &Call::input); }
  fastnorm_rows rows() {
    if (next_ >= call_.inputs()) reject("Expected indices for each sparse gradient.");
    const Tensor* indices = call_.input(next_++);
    return {true, static_cast<const int64_t*>(indices->data),
            static_cast<int64_t>(indices->bytes() / sizeof(int64_t))};
  }
  template <class T>
  T scalar(const char* name) {
    return call_.scalar<T>(next_++, name);
  }

 private:
  fastnorm_tensors list(int count, const Tensor* (Call::*get)(int)) {
    const fastnorm_tensor* first = tensors_.data() + tensors_.size();
    for (int i = 0; i < count; ++i) tensors_.push_back(*(call_.*get)(next_++));
    return {first, count};
  }

  Call& call_;
  std::vector<fastnorm_tensor> tensors_;  // never grows past its reserve, so lists stay valid
  int next_ = 0;
};

struct UpdateOp {
  int count, state_count, coefficient_count, accumulation_steps;
  std::string rule, decays, sparse, clipping;

  explicit UpdateOp(const Attributes& attributes)
      : count(attributes.integer("N")),
        state_count(attributes.integer("S")),
        coefficient_count(attributes.integer("K")),
        accumulation_steps(attributes.integer("accumulation_steps")),
        rule(attributes.text("rule")),
        decays(attributes.text("decays")),
        sparse(attributes.text("sparse")),
        clipping(attributes.text("clipping")) {}

  void run(Call& call) const {
    call.lock_variables(count + state_count);
    Reader in(call);
    const fastnorm_tensors variables = in.variables(count), state = in.variables(state_count),
                           gradients = in.tensors(count);
    std::vector<float> coefficients(coefficient_count);
    for (float& coefficient : coefficients) coefficient = in.scalar<float>("coefficient");
    // A braced list is evaluated in order, which is that of the inputs.
    fastnorm_step step{rule.c_str(),
                       coefficients.data(),
                       coefficient_count,
                       in.scalar<float>("learning_rate"),
                       in.scalar<float>("loss_scale"),
                       in.scalar<float>("weight_decay"),
                       decays.c_str(),
                       clipping.c_str(),
                       in.scalar<float>("clip"),
                       in.scalar<float>("other_squares"),
                       accumulation_steps,
                       in.scalar<bool>("due"),
                       nullptr};
    std::vector<fastnorm_rows> rows(count);
    for (size_t i = 0; i < std::min(sparse.size(), rows.size()); ++i) {
      if (sparse[i] == '1') rows[i] = in.rows();
    }
    step.rows = rows.data();
    invoke(fastnorm_update, &step, variables, state, gradients,
           static_cast<float*>(call.output(0, {})->data));
  }
};

struct AverageOp {
  int count;

  explicit AverageOp(const Attributes& attributes) : count(attributes.integer("N")) {}

  void run(Call& call) const {
    call.lock_variables(2 * count);
    Reader in(call);
    const fastnorm_tensors variables = in.variables(count), averages = in.variables(count);
    const float momentum = in.scalar<float>("momentum");
    invoke(fastnorm_average, variables, averages, momentum, in.scalar<bool>("overwrite"));
  }
};

struct AllFiniteOp {
  explicit AllFiniteOp(const Attributes&) {}

  void run(Call& call) const {
    Reader in(call);
    invoke(fastnorm_all_finite, in.tensors(call.inputs()),
           static_cast<bool*>(call.output(0, {})->data));
  }
};

// Moves a batch norm's statistics towards those of a batch.
struct MoveOp {
  float keep, rate;

  explicit MoveOp(const Attributes& attributes)
      : keep(attributes.real("keep")), rate(attributes.real("rate")) {}

  void run(Call& call) const {
    call.lock_variables(2);
    invoke(fastnorm_move_statistics, call.input(2), call.input(3), keep, rate, call.variable(0),
           call.variable(1));
  }
};

const bool registered[] = {
    register_op<MoveOp>(
        {"FastNormMove",
         {"moving_mean: resource", "moving_variance: resource", "mean: float", "variance: float"},
         {},
         {"keep: float", "rate: float"},
         shape_none}),
    register_op<UpdateOp>(
        {"FastNormUpdate",
         {"variables: N * resource", "state: S * resource", "gradients: N * float",
          "coefficients: K * float", "learning_rate: float", "loss_scale: float",
          "weight_decay: float", "clip: float", "other_squares: float", "due: bool",
          "indices: M * int64"},
         {"clip_factor: float"},
         {"N: int >= 1", "S: int >= 0", "K: int >= 0", "M: int >= 0", "sparse: string",
          "rule: string", "decays: string", "clipping: {'none', 'value', 'norm', 'global_norm'}",
          "accumulation_steps: int >= 1"},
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
