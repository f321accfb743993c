// The norm's part of fastnorm.h.
#include "core/checks.h"
#include "core/window.h"
#include "norm/norm.h"
#include "norm/samples.h"

namespace fastnorm {
namespace {

constexpr const char* kChannels = "the input's channels";

// The checked x, against whose shape and dtype the other tensors are checked.
class Input {
 public:
  Input(const fastnorm_tensor* x, int axis) : shape_(shape_of(x, "x")), type_(x->dtype) {
    const int rank = x->rank;
    if (axis < -rank || axis >= rank) {
      reject("Axis " + std::to_string(axis) + " is out of bounds for shape " + describe(shape_));
    }
    if (axis < 0) axis += rank;
    uint64_t outer = 1, inner = 1;  // unsigned: an empty tensor's other sizes may overflow
    for (int i = 0; i < axis; ++i) outer *= shape_[i];
    for (int i = axis + 1; i < rank; ++i) inner *= shape_[i];
    extent = {static_cast<int64_t>(outer), shape_[axis], static_cast<int64_t>(inner)};
    if (type_ < 0 || type_ >= FASTNORM_OTHER_DTYPE) {
      reject("Expected `x` to be float32, float16 or bfloat16. Received: another dtype");
    }
    dtype = type_ == FASTNORM_FLOAT16    ? DType::kFloat16
            : type_ == FASTNORM_BFLOAT16 ? DType::kBFloat16
                                         : DType::kFloat32;
  }

  void* like(const fastnorm_tensor* tensor, const char* name) const {
    return data(tensor, name, type_, shape_, "the input");
  }
  float* vector(const fastnorm_tensor* tensor, const char* name) const {
    return floats(tensor, name, {extent.channels}, kChannels);
  }

  Extent extent;
  DType dtype;

 private:
  Shape shape_;
  int type_;
};

Norm read(const fastnorm_norm& norm, const Input& input) {
  return {input.extent,
          input.dtype,
          norm.x->data,
          nullptr,
          input.vector(norm.mean, "mean"),
          input.vector(norm.variance, "variance"),
          input.vector(norm.gamma, "gamma"),
          input.vector(norm.beta, "beta"),
          norm.epsilon,
          known_activation(norm.activation)};
}

Norm read_activation(fastnorm_activation activation, const fastnorm_tensor* x, const Input& input) {
  return activation_alone(input.extent.size(), input.dtype, x->data, known_activation(activation));
}

SampleNorm read(const fastnorm_sample_norm& norm, const Input& input) {
  const Shape shape = shape_of(norm.x, "x"), affine = shape_of(norm.gamma, "gamma");
  const int64_t width = element_count(affine), groups = norm.groups;
  const bool ends =
      affine.size() <= shape.size() && std::equal(affine.rbegin(), affine.rend(), shape.rbegin());
  if (!ends || affine.empty() || width < 1 || width > kLargestSize) {
    reject("Expected `gamma` to have the last sizes of the input, " + describe(shape) +
           ". Received: " + describe(affine));
  }
  if (groups && (groups < 0 || width % groups || affine.size() != 1 || shape.size() < 2)) {
    reject("Expected groups that divide the channels of " + describe(shape) +
           ". Received: " + std::to_string(groups));
  }
  const int64_t rows = element_count(shape) / width, samples = groups ? shape[0] : rows;
  const Shape statistics{element_count({samples, std::max<int64_t>(groups, 1)}), 2};
  const RowNorm own{norm.x->data,
                    norm.residual ? input.like(norm.residual, "residual") : nullptr,
                    floats(norm.gamma, "gamma", affine, "gamma"),
                    floats(norm.beta, "beta", affine, "gamma"),
                    floats(norm.statistics, "statistics", statistics, "the groups"),
                    static_cast<int>(width),
                    norm.centered,
                    norm.epsilon,
                    known_activation(norm.activation)};
  return {own, rows, samples, norm.groups, input.dtype};
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_moments(const fastnorm_tensor* x, int axis, const fastnorm_tensor* mean,
                     const fastnorm_tensor* variance, fastnorm_error* error) {
  return guarded(error, [&] {
    const Input input(x, axis);
    compute_moments(input.extent, input.dtype, x->data, input.vector(mean, "mean"),
                    input.vector(variance, "variance"));
  });
}

int fastnorm_move_statistics(const fastnorm_tensor* mean, const fastnorm_tensor* variance,
                             float keep, float rate, const fastnorm_tensor* moving_mean,
                             const fastnorm_tensor* moving_variance, fastnorm_error* error) {
  return guarded(error, [&] {
    const int64_t channels = element_count(shape_of(mean, "mean"));
    const auto vector = [&](const fastnorm_tensor* tensor, const char* name) {
      return floats(tensor, name, {channels}, kChannels);
    };
    update_moving(channels, vector(mean, "mean"), vector(variance, "variance"), keep, rate,
                  vector(moving_mean, "moving_mean"), vector(moving_variance, "moving_variance"));
  });
}

int fastnorm_norm_forward(const fastnorm_norm* norm, const fastnorm_tensor* residual,
                          const fastnorm_tensor* y, fastnorm_error* error) {
  return guarded(error, [&] {
    const fastnorm_norm& n = given(norm, "norm");
    const Input input(n.x, n.axis);
    Norm checked = read(n, input);
    if (residual) checked.residual = input.like(residual, "residual");
    normalize(checked, input.like(y, "y"));
  });
}

int fastnorm_norm_backward(const fastnorm_norm* norm, const fastnorm_norm_gradients* gradients,
                           fastnorm_error* error) {
  return guarded(error, [&] {
    const fastnorm_norm& n = given(norm, "norm");
    const fastnorm_norm_gradients& g = given(gradients, "gradients");
    const Input input(n.x, n.axis);
    Norm checked = read(n, input);
    NormGradients out{};
    out.dy = input.like(g.dy, "dy");
    out.batch_statistics = g.batch_statistics;
    out.dx = input.like(g.dx, "dx");
    out.dgamma = input.vector(g.dgamma, "dgamma");
    out.dbeta = input.vector(g.dbeta, "dbeta");
    if (g.saved) {
      (g.saved_output ? out.y : checked.residual) = input.like(g.saved, "saved");
      out.dresidual = input.like(g.dresidual, "dresidual");
    }
    normalize_backward(checked, out);
  });
}

int fastnorm_activate(fastnorm_activation activation, const fastnorm_tensor* x,
                      const fastnorm_tensor* y, fastnorm_error* error) {
  return guarded(error, [&] {
    const Input input(x, 0);
    normalize(read_activation(activation, x, input), input.like(y, "y"));
  });
}

int fastnorm_activate_backward(fastnorm_activation activation, const fastnorm_tensor* x,
                               const fastnorm_tensor* dy, const fastnorm_tensor* dx,
                               fastnorm_error* error) {
  return guarded(error, [&] {
    const Input input(x, 0);
    NormGradients out{};
    out.dy = input.like(dy, "dy");
    out.dx = input.like(dx, "dx");
    normalize_backward(read_activation(activation, x, input), out);
  });
}

int fastnorm_sample_norm_forward(const fastnorm_sample_norm* norm, const fastnorm_tensor* addend,
                                 const fastnorm_tensor* sum, const fastnorm_tensor* y,
                                 fastnorm_error* error) {
  return guarded(error, [&] {
    const Input input(given(norm, "norm").x, 0);
    RowOutputs out{nullptr, nullptr, input.like(y, "y")};
    if (addend || sum) out.addend = input.like(addend, "addend"), out.sum = input.like(sum, "sum");
    normalize_samples(read(*norm, input), out);
  });
}

int fastnorm_sample_norm_backward(const fastnorm_sample_norm* norm,
                                  const fastnorm_sample_gradients* gradients,
                                  fastnorm_error* error) {
  return guarded(error, [&] {
    const fastnorm_sample_gradients& g = given(gradients, "gradients");
    const Input input(given(norm, "norm").x, 0);
    const SampleNorm checked = read(*norm, input);
    const RowGradients out{input.like(g.dy, "dy"), g.skip ? input.like(g.skip, "skip") : nullptr,
                           input.like(g.dx, "dx"),
                           norm->residual ? input.like(g.dresidual, "dresidual") : nullptr};
    const Shape affine = shape_of(norm->gamma, "gamma");
    float* dgamma = floats(g.dgamma, "dgamma", affine, "gamma");
    normalize_samples_backward(checked, out, dgamma, floats(g.dbeta, "dbeta", affine, "gamma"));
  });
}
