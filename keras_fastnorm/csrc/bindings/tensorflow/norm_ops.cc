// The norm's ops. The statistics are an op of their own, so that a graph can normalize once for
// each thing that follows a norm, and prune the outputs that nothing uses.
#include "bindings/tensorflow/op.h"

namespace fastnorm {
namespace {

Shape channels_of(const Tensor& x, int axis) { return {x.size(axis < 0 ? axis + x.rank : axis)}; }

struct Moments {
  int axis;

  explicit Moments(const Attributes& attributes) : axis(attributes.integer("axis")) {}

  void run(Call& call) const {
    const Tensor* x = call.input(0);
    const Shape channels = channels_of(*x, axis);
    invoke(fastnorm_moments, x, axis, call.output(0, channels), call.output(1, channels));
  }

  // A shape function can't read the axis through the C API, so it knows only the rank.
  static void shapes(TF_ShapeInferenceContext* context, TF_Status* status) {
    TF_ShapeHandle* shape = TF_ShapeInferenceContextVectorFromSize(context, -1);
    for (int i = 0; i < 2; ++i) TF_ShapeInferenceContextSetOutput(context, i, shape, status);
    TF_DeleteShapeHandle(shape);
  }
};

struct Move {
  float keep, rate;

  explicit Move(const Attributes& attributes)
      : keep(attributes.real("keep")), rate(attributes.real("rate")) {}

  void run(Call& call) const {
    call.lock_variables(2);
    invoke(fastnorm_move_statistics, call.input(2), call.input(3), keep, rate, call.variable(0),
           call.variable(1));
  }
};

// Both ops below start with these inputs.
enum { kX, kMean, kVariance, kGamma, kBeta, kFirstOther };

struct NormOp {
  int axis;
  float epsilon, parameter;
  std::string activation;
  std::vector<float> kink_slopes;
  bool batch_statistics;

  explicit NormOp(const Attributes& attributes)
      : axis(attributes.integer("axis")),
        epsilon(attributes.real("epsilon")),
        parameter(attributes.real("parameter")),
        activation(attributes.text("activation")),
        kink_slopes(attributes.reals("kink_slopes")),
        batch_statistics(attributes.flag("batch_statistics")) {}

  // Call it after making the outputs, which may take an input's buffer.
  fastnorm_norm read(Call& call) const {
    return {call.input(kX),
            call.input(kMean),
            call.input(kVariance),
            call.input(kGamma),
            call.input(kBeta),
            axis,
            epsilon,
            {activation.c_str(), parameter, {kink_slopes[0], kink_slopes[1]}}};
  }
};

struct Apply : NormOp {
  using NormOp::NormOp;

  void run(Call& call) const {
    const Shape shape = call.peek(kX).sizes();
    std::vector<int> reusable{kX};
    if (call.inputs() > kFirstOther) reusable.push_back(kFirstOther);
    const Tensor* y = call.output(0, shape, reusable);
    const fastnorm_norm norm = read(call);
    invoke(fastnorm_norm_forward, &norm, call.optional_input(kFirstOther, "residual"), y);
  }

  static void shapes(TF_ShapeInferenceContext* context, TF_Status* status) {
    shape_like_input(context, 0, kX, status);
  }
};

// `saved` is the residual, or the output where that alone gives the activation's slope. Without
// it, `dresidual` is left empty: that gradient is then dy itself, or there is no residual.
struct ApplyGrad : NormOp {
  enum { kDy = kFirstOther, kSaved };
  enum { kDx, kDgamma, kDbeta, kDresidual };
  bool saved_output;

  explicit ApplyGrad(const Attributes& attributes)
      : NormOp(attributes), saved_output(attributes.flag("saved_output")) {}

  void run(Call& call) const {
    const Shape shape = call.peek(kX).sizes(), channels = channels_of(call.peek(kX), axis);
    fastnorm_norm_gradients gradients{};
    if (call.inputs() > kSaved) {
      gradients.dresidual = call.output(kDresidual, shape, {kDy});
      gradients.dx = call.output(kDx, shape, {kX, kSaved});
    } else {
      call.output(kDresidual, {0});
      gradients.dx = call.output(kDx, shape, {kDy, kX});
    }
    gradients.dgamma = call.output(kDgamma, channels);
    gradients.dbeta = call.output(kDbeta, channels);
    gradients.dy = call.input(kDy);
    gradients.saved = call.optional_input(kSaved, "saved");
    gradients.saved_output = saved_output;
    gradients.batch_statistics = batch_statistics;
    const fastnorm_norm norm = read(call);
    invoke(fastnorm_norm_backward, &norm, &gradients);
  }

  static void shapes(TF_ShapeInferenceContext* context, TF_Status* status) {
    shape_like_input(context, kDx, kX, status);
    shape_like_input(context, kDgamma, kGamma, status);
    shape_like_input(context, kDbeta, kBeta, status);
    if (TF_ShapeInferenceContextNumInputs(context) > kSaved) {
      return shape_like_input(context, kDresidual, kX, status);
    }
    TF_ShapeHandle* empty = TF_ShapeInferenceContextVectorFromSize(context, 0);
    TF_ShapeInferenceContextSetOutput(context, kDresidual, empty, status);
    TF_DeleteShapeHandle(empty);
  }
};

constexpr const char* kType = "T: {float, half, bfloat16}";

const bool registered[] = {
    register_op<Moments>({"FastNormMoments",
                          {"x: T"},
                          {"mean: float", "variance: float"},
                          {kType, "axis: int"},
                          Moments::shapes}),
    register_op<Move>(
        {"FastNormMove",
         {"moving_mean: resource", "moving_variance: resource", "mean: float", "variance: float"},
         {},
         {"keep: float", "rate: float"},
         shape_none}),
    register_op<Apply>(
        {"FastNormApply",
         {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float",
          "residual: N * T"},
         {"y: T"},
         {kType, "N: int >= 0", "axis: int", "epsilon: float", "activation: string",
          "parameter: float", "kink_slopes: list(float) >= 2 = [0, 0]", "batch_statistics: bool"},
         Apply::shapes}),
    register_op<ApplyGrad>(
        {"FastNormApplyGrad",
         {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float", "dy: T",
          "saved: N * T"},
         {"dx: T", "dgamma: float", "dbeta: float", "dresidual: T"},
         {kType, "N: int >= 0", "axis: int", "epsilon: float", "activation: string",
          "parameter: float", "kink_slopes: list(float) >= 2 = [0, 0]", "batch_statistics: bool",
          "saved_output: bool"},
         ApplyGrad::shapes}),
};

}  // namespace
}  // namespace fastnorm
