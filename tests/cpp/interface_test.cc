// fastnorm.h passes good operands on, and names each bad one without writing anything.
#include <algorithm>
#include <functional>
#include <vector>

#include "core/checks.h"
#include "harness.h"

namespace fastnorm::testing {
namespace {

struct Filled : fastnorm_tensor {
  Shape sizes;
  std::vector<float> values;

  Filled(const Shape& given_sizes, float value)
      : sizes(given_sizes), values(element_count(sizes), value) {
    static_cast<fastnorm_tensor&>(*this) = {values.data(), sizes.data(),
                                            static_cast<int>(sizes.size()), FASTNORM_FLOAT32};
  }
  bool all(float value) const {
    return std::all_of(values.begin(), values.end(), [&](float v) { return v == value; });
  }
};

using Call = std::function<int(fastnorm_error*)>;

void check_rejected(const Call& call, const std::string& words) {
  fastnorm_error error{};
  const int status = call(&error);
  const Context context(words + " in: " + error.message);
  CHECK(status == FASTNORM_INVALID_ARGUMENT);
  CHECK(std::string(error.message).find(words) != std::string::npos);
}

// Spoils each operand in each way, and then makes the call with all of them whole.
void check_operands(const Call& call, const std::vector<Filled*>& operands) {
  const std::function<void(Filled&)> faults[] = {[](Filled& t) { t.dtype = FASTNORM_OTHER_DTYPE; },
                                                 [](Filled& t) { t.data = nullptr; },
                                                 [](Filled& t) { t.shape = nullptr; },
                                                 [](Filled& t) { t.rank -= 1; },
                                                 [](Filled& t) { t.sizes[0] += 1; },
                                                 [](Filled& t) { t.sizes.back() += 1; },
                                                 [](Filled& t) { t.sizes.back() = -1; }};
  std::vector<std::vector<float>> before;
  for (const Filled* operand : operands) before.push_back(operand->values);
  for (Filled* operand : operands) {
    const fastnorm_tensor whole = *operand;
    const Shape sizes = operand->sizes;
    for (const auto& fault : faults) {
      fault(*operand);
      check_rejected(call, "");
      static_cast<fastnorm_tensor&>(*operand) = whole;
      std::copy(sizes.begin(), sizes.end(), operand->sizes.begin());
    }
  }
  for (size_t i = 0; i < operands.size(); ++i) CHECK(operands[i]->values == before[i]);
  CHECK(call(nullptr) == FASTNORM_OK);
}

TEST(the_norms_interface) {
  Filled x({5, 3}, 4), mean({3}, 0), variance({3}, 1), gamma({3}, 2), beta({3}, 1);
  check_operands([&](auto* e) { return fastnorm_moments(&x, 1, &mean, &variance, e); },
                 {&mean, &variance});
  CHECK(mean.all(4) && variance.all(0));

  Filled moving_mean({3}, 0), moving_variance({3}, 1);
  check_operands(
      [&](auto* e) {
        return fastnorm_move_statistics(&mean, &variance, .75, .25, &moving_mean, &moving_variance,
                                        e);
      },
      {&mean, &variance, &moving_mean, &moving_variance});
  CHECK(moving_mean.all(1) && moving_variance.all(.75));

  Filled residual({5, 3}, 10), y({5, 3}, 0);
  fastnorm_norm norm{&x, &moving_mean, &variance, &gamma, &beta, -1, 1, "relu", 0};
  const Call forward = [&](auto* e) { return fastnorm_norm_forward(&norm, &residual, &y, e); };
  check_operands(forward, {&x, &moving_mean, &variance, &gamma, &beta, &residual, &y});
  CHECK(y.all((4 - 1) * 2 + 1 + 10));

  Filled dy({5, 3}, 1), dx({5, 3}, 0), dresidual({5, 3}, 0), dgamma({3}, 0), dbeta({3}, 0);
  const fastnorm_norm_gradients gradients{&dy, &y, true, false, &dx, &dgamma, &dbeta, &dresidual};
  check_operands([&](auto* e) { return fastnorm_norm_backward(&norm, &gradients, e); },
                 {&x, &dy, &y, &dx, &dgamma, &dbeta, &dresidual});
  CHECK(dx.all(2) && dresidual.all(1) && dgamma.all(15) && dbeta.all(5));

  residual.dtype = FASTNORM_FLOAT16;
  check_rejected(forward, "`residual` to be float32. Received: float16");
  norm.activation = "tanh";
  check_rejected(forward, "tanh");
  norm.activation = nullptr;
  check_rejected(forward, "`activation`");
  check_rejected([&](auto* e) { return fastnorm_norm_forward(nullptr, nullptr, &y, e); }, "`norm`");
}

TEST(the_convolutions_interface) {
  for (const bool depthwise : {false, true}) {
    const int filters = depthwise ? 2 : 5;
    fastnorm_conv conv{{4, 2, 2, 2, 0}, {3, 1, 3, 1, 0}, depthwise};
    const Shape kernel{2, 3, 2, depthwise ? 1 : filters};
    Filled x({3, 4, 3, 2}, 1), weights(kernel, 2), y({3, 2, 1, filters}, 0), bias({filters}, 1);
    const Filled* own_bias = depthwise ? nullptr : &bias;
    const Call forward = [&](auto* e) {
      return fastnorm_conv_forward(&conv, &x, &weights, own_bias, &y, e);
    };
    check_operands(forward, {&x, &weights, &y});
    CHECK(y.all(depthwise ? 12 : 25));

    Filled dy(y.sizes, 1), dx(x.sizes, 0), dweights(kernel, 0);
    check_operands(
        [&](auto* e) { return fastnorm_conv_input_gradient(&conv, &dy, &weights, &dx, e); },
        {&dy, &weights, &dx});
    CHECK(dx.all(depthwise ? 2 : 10));
    check_operands(
        [&](auto* e) {
          return fastnorm_conv_weight_gradient(&conv, &x, &dy, &dweights, own_bias, e);
        },
        {&x, &dy, &dweights});
    CHECK(dweights.all(6) && bias.all(depthwise ? 1 : 6));

    own_bias = &x;
    check_rejected(forward, "`bias`");
    for (const int stride : {0, 1 << 30}) {
      conv.rows.stride = stride;
      check_rejected(forward, "window");
    }
  }
}

TEST(the_optimizers_interface) {
  Filled weights({2, 3}, 1), momentum({2, 3}, 0), gradient({2, 3}, 2);
  const float coefficient = .5;
  float factor = 0;
  const fastnorm_step good{"momentum", &coefficient, 1, .25, 1, 0, "0", "none", 0, 0, 1, true};
  fastnorm_step step = good;
  const Call update = [&](auto* e) {
    return fastnorm_update(&step, {&weights, 1}, {&momentum, 1}, {&gradient, 1}, &factor, e);
  };
  check_operands(update, {&weights, &momentum, &gradient});
  CHECK(weights.all(.5) && momentum.all(-.5) && factor == 1);

  step.rule = "ftrl", check_rejected(update, "ftrl"), step = good;
  step.clipping = "soft", check_rejected(update, "soft"), step = good;
  step.decays = "01", check_rejected(update, "1 decay flags. Received: 2"), step = good;
  step.coefficient_count = 9, check_rejected(update, "1 coefficients. Received: 9"), step = good;
  step.accumulation_steps = 2, check_rejected(update, "2 state variables. Received: 1");

  check_operands(
      [&](auto* e) { return fastnorm_average({&weights, 1}, {&gradient, 1}, .5, true, e); },
      {&weights, &gradient});
  CHECK(weights.all(1.25) && gradient.all(1.25));

  bool finite = false;
  const Call is_finite = [&](auto* e) { return fastnorm_all_finite({&gradient, 1}, &finite, e); };
  CHECK(is_finite(nullptr) == FASTNORM_OK && finite);
  gradient.dtype = FASTNORM_BFLOAT16;
  check_rejected(is_finite, "`gradient` to be float32. Received: bfloat16");
}

// Makes a request whole, and with each of its lists cut short.
void check_request(const char* name, const std::vector<Filled*>& inputs,
                   const std::vector<Filled*>& outputs, const std::vector<double>& numbers,
                   const char* text) {
  for (const int cut : {1, 2, 3, 0}) {
    // Copies of the exact size, so that a sanitizer sees a read past them.
    const auto list = [](const std::vector<Filled*>& all, bool less) {
      std::vector<fastnorm_tensor> items(all.size() - less);
      for (size_t i = 0; i < items.size(); ++i) items[i] = *all[i];
      return items;
    };
    if (cut == 3 && numbers.empty()) continue;
    const auto in = list(inputs, cut == 1), out = list(outputs, cut == 2);
    const std::vector<double> values(numbers.begin(), numbers.end() - (cut == 3));
    const auto count = [](const auto& items) { return static_cast<int64_t>(items.size()); };
    const fastnorm_request request{name,          {in.data(), count(in)}, {out.data(), count(out)},
                                   values.data(), count(values),          text};
    const Context context(name + std::to_string(cut));
    CHECK(fastnorm_call(&request, nullptr) == (cut ? FASTNORM_INVALID_ARGUMENT : FASTNORM_OK));
  }
}

TEST(each_kernel_by_its_name) {
  Filled x({1, 2, 2, 3}, 2), y(x.sizes, 0), dx(x.sizes, 0), a({3}, 0), b({3}, 9), ones({3}, 1);
  check_request("moments", {&x}, {&a, &b}, {3}, "");
  CHECK(a.all(2) && b.all(0));
  check_request("move_statistics", {&ones, &ones}, {&a, &b}, {.5, .5}, "");
  CHECK(a.all(1.5) && b.all(.5));
  check_request("norm", {&x, &ones, &ones, &ones, &ones}, {&y}, {3, 0, 1.5}, "capped_relu");
  CHECK(y.all(1.5));
  check_request("norm_backward", {&x, &ones, &ones, &ones, &ones, &x}, {&dx, &a, &b},
                {3, 0, 0, 0, 0}, "linear");
  CHECK(dx.all(2) && a.all(8) && b.all(8));

  Filled weights({1, 1, 3, 3}, 1), state(weights.sizes, 0), scalars({7}, 1);
  const std::vector<double> pointwise{2, 2, 1, 1, 0, 2, 2, 1, 1, 0, 0};
  check_request("conv", {&x, &weights}, {&y}, pointwise, "");
  check_request("conv_input_gradient", {&y, &weights}, {&dx}, pointwise, "");
  check_request("conv_weight_gradient", {&x, &y}, {&weights, &a}, pointwise, "");
  CHECK(y.all(6) && dx.all(18) && weights.all(48) && a.all(24));

  Filled gradient(weights.sizes, 8);
  check_request("update", {&scalars, &gradient}, {&weights, &state}, {0}, "momentum none");
  CHECK(weights.all(40) && state.all(-8));
  check_request("average", {&scalars}, {&weights, &state}, {}, "");
  CHECK(weights.all(-8));

  const fastnorm_request unknown{"softmax", {}, {}, nullptr, 0, ""};
  check_rejected([&](auto* e) { return fastnorm_call(&unknown, e); }, "softmax");
}

}  // namespace
}  // namespace fastnorm::testing
