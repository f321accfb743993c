// The norm's ops. The statistics are an op of their own, so that a graph can normalize once for
// each thing that follows a norm, and prune the outputs that nothing uses.
#include "bindings/op.h"
#include "kernels/norm.h"

namespace fastnorm {
namespace {

constexpr const char* kChannels = "the input's channels";

struct Input {
  Shape shape, channels;
  Extent extent;
  DType dtype;

  Input(const Tensor& x, int axis) : shape(x.shape()) {
    const int rank = static_cast<int>(shape.size());
    if (axis < -rank || axis >= rank) {
      reject("Axis " + std::to_string(axis) + " is out of bounds for shape " + describe(shape));
    }
    if (axis < 0) axis += rank;
    channels = {shape[axis]};
    uint64_t outer = 1, inner = 1;  // unsigned: an empty tensor's other sizes may overflow
    for (int i = 0; i < axis; ++i) outer *= shape[i];
    for (int i = axis + 1; i < rank; ++i) inner *= shape[i];
    extent = {static_cast<int64_t>(outer), shape[axis], static_cast<int64_t>(inner)};
    dtype = x.type() == tf::kHalf       ? DType::kFloat16
            : x.type() == tf::kBFloat16 ? DType::kBFloat16
                                        : DType::kFloat32;
  }
};

// Takes x, after the moving mean and variance if it is to update them.
template <bool Moving>
struct Moments {
  int axis;
  float keep = 0, rate = 0;

  explicit Moments(const Attributes& attributes) : axis(attributes.integer("axis")) {
    if (Moving) {
      keep = attributes.real("keep");
      rate = attributes.real("rate");
    }
  }

  void run(Call& call) const {
    const Tensor& x = call.input(Moving ? 2 : 0);
    const Input input(x, axis);
    float* mean = call.output(0, input.channels).floats();
    float* variance = call.output(1, input.channels).floats();
    compute_moments(input.extent, input.dtype, x.data(), mean, variance);
    if (!Moving) return;
    call.lock_variables(2);
    const Tensor &moving_mean = call.variable(0), &moving_variance = call.variable(1);
    moving_mean.expect(input.channels, "moving_mean", kChannels);
    moving_variance.expect(input.channels, "moving_variance", kChannels);
    update_moving(input.extent.channels, mean, variance, keep, rate, moving_mean.floats(),
                  moving_variance.floats());
  }

  // A shape function can't read the axis through the C API, so it knows only the rank.
  static void shapes(TF_ShapeInferenceContext* context, TF_Status* status) {
    TF_ShapeHandle* shape = TF_ShapeInferenceContextVectorFromSize(context, -1);
    for (int i = 0; i < 2; ++i) TF_ShapeInferenceContextSetOutput(context, i, shape, status);
    TF_DeleteShapeHandle(shape);
  }
};

// Both ops below start with these inputs.
enum { kX, kMean, kVariance, kGamma, kBeta, kFirstOther };

struct NormOp {
  int axis;
  float epsilon, parameter;
  std::string activation;
  bool batch_statistics;

  explicit NormOp(const Attributes& attributes)
      : axis(attributes.integer("axis")),
        epsilon(attributes.real("epsilon")),
        parameter(attributes.real("parameter")),
        activation(attributes.text("activation")),
        batch_statistics(attributes.flag("batch_statistics")) {
    if (!active_isa().norm(activation.c_str(), DType::kFloat32)) {
      reject("No kernel for the activation '" + activation + "'.");
    }
  }

  Norm read(Call& call, const Input& input) const {
    const auto vector = [&](int index, const char* name) {
      return call.input(index, input.channels, name, kChannels).floats();
    };
    return {input.extent,
            input.dtype,
            call.input(kX).data(),
            nullptr,
            vector(kMean, "mean"),
            vector(kVariance, "variance"),
            vector(kGamma, "gamma"),
            vector(kBeta, "beta"),
            epsilon,
            activation.c_str(),
            parameter};
  }
};

// Null if the op has no such input.
const void* optional_input(Call& call, int index, const Input& input, const char* name) {
  if (call.inputs() > index + 1) reject(std::string("Expected at most one `") + name + "`.");
  return call.inputs() > index ? call.input(index, input.shape, name, "the input").data() : nullptr;
}

struct Apply : NormOp {
  using NormOp::NormOp;

  void run(Call& call) const {
    const Input input(call.peek(kX), axis);
    std::vector<int> reusable{kX};
    if (call.inputs() > kFirstOther) reusable.push_back(kFirstOther);
    void* y = call.output(0, input.shape, reusable).data();
    Norm norm = read(call, input);
    norm.residual = optional_input(call, kFirstOther, input, "residual");
    normalize(norm, y);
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
    const Input input(call.peek(kX), axis);
    NormGradients gradients{};
    if (call.inputs() > kSaved) {
      gradients.dresidual = call.output(kDresidual, input.shape, {kDy}).data();
      gradients.dx = call.output(kDx, input.shape, {kX, kSaved}).data();
    } else {
      call.output(kDresidual, {0});
      gradients.dx = call.output(kDx, input.shape, {kDy, kX}).data();
    }
    gradients.dgamma = call.output(kDgamma, input.channels).floats();
    gradients.dbeta = call.output(kDbeta, input.channels).floats();
    gradients.dy = call.input(kDy, input.shape, "dy", "the input").data();
    gradients.batch_statistics = batch_statistics;
    Norm norm = read(call, input);
    (saved_output ? gradients.y : norm.residual) = optional_input(call, kSaved, input, "saved");
    normalize_backward(norm, gradients);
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
    register_op<Moments<false>>({"FastNormMoments",
                                 {"x: T"},
                                 {"mean: float", "variance: float"},
                                 {kType, "axis: int"},
                                 Moments<false>::shapes}),
    register_op<Moments<true>>({"FastNormMovingMoments",
                                {"moving_mean: resource", "moving_variance: resource", "x: T"},
                                {"mean: float", "variance: float"},
                                {kType, "axis: int", "keep: float", "rate: float"},
                                Moments<true>::shapes}),
    register_op<Apply>({"FastNormApply",
                        {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float",
                         "residual: N * T"},
                        {"y: T"},
                        {kType, "N: int >= 0", "axis: int", "epsilon: float", "activation: string",
                         "parameter: float", "batch_statistics: bool"},
                        Apply::shapes}),
    register_op<ApplyGrad>(
        {"FastNormApplyGrad",
         {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float", "dy: T",
          "saved: N * T"},
         {"dx: T", "dgamma: float", "dbeta: float", "dresidual: T"},
         {kType, "N: int >= 0", "axis: int", "epsilon: float", "activation: string",
          "parameter: float", "batch_statistics: bool", "saved_output: bool"},
         ApplyGrad::shapes}),
};

}  // namespace
}  // namespace fastnorm
