// fastnorm.h passes good operands on, and names each bad one without writing anything.
#include "filled.h"

namespace fastnorm::testing {
namespace {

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
  fastnorm_norm norm{&x, &moving_mean, &variance, &gamma, &beta, -1, 1, {"relu", 0, {}}};
  const Call forward = [&](auto* e) { return fastnorm_norm_forward(&norm, &residual, &y, e); };
  check_operands(forward, {&x, &moving_mean, &variance, &gamma, &beta, &residual, &y});
  CHECK(y.all((4 - 1) * 2 + 1 + 10));

  Filled dy({5, 3}, 1), dx({5, 3}, 0), dresidual({5, 3}, 0), dgamma({3}, 0), dbeta({3}, 0);
  const fastnorm_norm_gradients gradients{&dy, &y, true, false, &dx, &dgamma, &dbeta, &dresidual};
  check_operands([&](auto* e) { return fastnorm_norm_backward(&norm, &gradients, e); },
                 {&x, &dy, &y, &dx, &dgamma, &dbeta, &dresidual});
  CHECK(dx.all(2) && dresidual.all(1) && dgamma.all(15) && dbeta.all(5));

  norm.activation.name = "silu";
  check_rejected([&](auto* e) { return fastnorm_norm_backward(&norm, &gradients, e); }, "slope");
  residual.dtype = FASTNORM_FLOAT16;
  check_rejected(forward, "`residual` to be float32. Received: float16");
  norm.activation.name = "tanh";
  check_rejected(forward, "tanh");
  norm.activation.name = nullptr;
  check_rejected(forward, "`activation`");
  check_rejected([&](auto* e) { return fastnorm_norm_forward(nullptr, nullptr, &y, e); }, "`norm`");
}

TEST(the_convolutions_interface) {
  for (const int layout : {FASTNORM_PLAIN, FASTNORM_DEPTHWISE}) {
    const bool depthwise = layout == FASTNORM_DEPTHWISE;
    const int filters = depthwise ? 2 : 5;
    fastnorm_conv conv{{{2, 2, 1, 0, 0}, {3, 1, 1, 0, 0}}, layout, nullptr, nullptr};
    const Shape kernel{2, 3, 2, depthwise ? 1 : filters};
    Filled x({3, 4, 3, 2}, 2), weights(kernel, 2), y({3, 2, 1, filters}, 0), bias({filters}, 1);
    Filled gate({3, 2}, .5), mean(bias.sizes, 0), variance(bias.sizes, 1);
    const fastnorm_prologue prologue{&x, &gate, {}};
    fastnorm_epilogue epilogue{&bias, {}, &mean, &variance};
    const Call forward = [&](auto* e) {
      return fastnorm_conv_forward(&conv, &prologue, &weights, &epilogue, &y, e);
    };
    check_operands(forward, {&x, &gate, &weights, &y, &bias, &mean, &variance});
    CHECK(y.all(depthwise ? 13 : 25) && mean.all(y.values[0]) && variance.all(0));

    Filled dy(y.sizes, 1), dx(x.sizes, 0), dweights(kernel, 0), skip(x.sizes, 1);
    check_operands(
        [&](auto* e) { return fastnorm_conv_input_gradient(&conv, &dy, &weights, &skip, &dx, e); },
        {&dy, &weights, &skip, &dx});
    CHECK(dx.all(depthwise ? 3 : 11));
    check_operands(
        [&](auto* e) {
          return fastnorm_conv_weight_gradient(&conv, &prologue, &dy, &dweights, &bias, e);
        },
        {&x, &dy, &dweights, &bias});
    CHECK(dweights.all(6) && bias.all(6));

    epilogue.elementwise.activation.name = "tanh";
    check_rejected(forward, "tanh");
    conv.axes[0].dilation = 2;
    check_rejected(forward, "dilation");
    for (const int stride : {0, 1 << 30}) {
      conv.axes[0].stride = stride;
      check_rejected(forward, "window");
    }
  }
}

TEST(transposed_convolutions_and_matrices) {
  const fastnorm_conv doubling{{{2, 2, 1, 0, 0}}, FASTNORM_TRANSPOSED, "", nullptr},
      matrix{{}, FASTNORM_MATRIX, "", nullptr};
  for (const fastnorm_conv* conv : {&doubling, &matrix}) {
    const int times = conv == &doubling ? 2 : 1;
    Filled x({2, 3, 4}, -1), y({2, 3 * times, 5}, 0), bias({5}, 1), dx(x.sizes, 0);
    Filled weights(times == 2 ? Shape{2, 5, 4} : Shape{4, 5}, 2);
    fastnorm_prologue prologue{&x, nullptr, {}};
    prologue.elementwise.activation = {"leaky_relu", -1, {}};
    const fastnorm_epilogue epilogue{&bias, {}, nullptr, nullptr};
    check_operands(
        [&](auto* e) { return fastnorm_conv_forward(conv, &prologue, &weights, &epilogue, &y, e); },
        {&x, &weights, &y});
    check_operands(
        [&](auto* e) { return fastnorm_conv_input_gradient(conv, &y, &weights, nullptr, &dx, e); },
        {&y, &weights, &dx});
    check_operands(
        [&](auto* e) {
          return fastnorm_conv_weight_gradient(conv, &prologue, &y, &weights, &bias, e);
        },
        {&x, &y, &weights, &bias});
    CHECK(y.all(9) && dx.all(90 * times) && weights.all(54) && bias.all(54 * times));
  }
}

TEST(the_pools_interface) {
  Filled x({2, 4, 3}, 2), y({2, 2, 3}, 0), dx(x.sizes, 0), each({2, 3}, 0), dgate(each.sizes, 0);
  const fastnorm_prologue prologue{&x, nullptr, {}};
  fastnorm_axis axes[3] = {{2, 2, 1, 0, 0}};
  const Call forward = [&](auto* e) {
    return fastnorm_pool_forward(axes, &prologue, &y, nullptr, e);
  };
  check_operands(forward, {&x, &y});
  check_operands([&](auto* e) { return fastnorm_pool_backward(axes, &y, nullptr, &x, &dx, e); },
                 {&y, &x, &dx});
  CHECK(y.all(2) && dx.all(3));
  check_rejected([&](auto* e) { return fastnorm_pool_forward(axes, &prologue, &y, &y, e); },
                 "uint8");
  axes[0].stride = 20;
  check_rejected(forward, "hold an input");

  check_operands([&](auto* e) { return fastnorm_mean_forward(&prologue, &each, e); }, {&x, &each});
  check_operands([&](auto* e) { return fastnorm_mean_backward(&each, &x, &dx, e); },
                 {&each, &x, &dx});
  CHECK(each.all(2) && dx.all(2.5));
  check_operands(
      [&](auto* e) { return fastnorm_gate_backward(&prologue, &each, &x, &dx, &dgate, e); },
      {&x, &each, &dx, &dgate});
  CHECK(dx.all(4) && dgate.all(16));
  check_operands([&](auto* e) { return fastnorm_read(&prologue, &dx, e); }, {&x, &dx});
  CHECK(dx.all(2));
}

TEST(the_sample_norms_interface) {
  for (const int groups : {0, 2}) {
    Filled x({3, 5, 4}, 2), other(x.sizes, 1), y(x.sizes, 0), sum(x.sizes, 0), dx(x.sizes, 0);
    Filled gamma({4}, 1), beta({4}, 1), dgamma({4}, 9), dbeta({4}, 9),
        statistics({groups ? 6 : 15, 2}, 0);
    fastnorm_sample_norm norm{&x,     &gamma, &beta, &other,         &statistics,
                              groups, true,   1,     {"relu", 0, {}}};
    const Call forward = [&](auto* e) {
      return fastnorm_sample_norm_forward(&norm, &other, &sum, &y, e);
    };
    check_operands(forward, {&x, &gamma, &beta, &other, &statistics, &sum, &y});
    CHECK(y.all(2) && sum.all(3));
    norm.x = &sum;
    const fastnorm_sample_gradients gradients{&other, &x, &dx, &dgamma, &dbeta, &y};
    check_operands([&](auto* e) { return fastnorm_sample_norm_backward(&norm, &gradients, e); },
                   {&x, &dx, &dgamma, &dbeta, &y});
    CHECK(dx.all(2) && dgamma.all(0) && dbeta.all(15) && y.all(1));
    norm.groups = 3;
    check_rejected(forward, "groups");
  }
}

TEST(a_sparse_gradient_sums_its_slices_and_their_squares) {
  // Row 5461 lies across two of the kernel's pieces.
  Filled weights({6000, 3}, 0), squares(weights.sizes, 0), slices({4, 3}, 2);
  int64_t indices[] = {5461, -1, 5461, 0};
  const fastnorm_rows rows{true, indices, 4};
  const float epsilon = 8;
  const fastnorm_step step{"adagrad", &epsilon, 1, 1, 1, 0, "0", "none", 0, 0, 1, true, &rows};
  float factor;
  const Call update = [&](auto* e) {
    return fastnorm_update(&step, {&weights, 1}, {&squares, 1}, {&slices, 1}, &factor, e);
  };
  CHECK(update(nullptr) == FASTNORM_OK);
  for (int i = 0; i < 18000; ++i) {
    CHECK(squares.values[i] == (i / 3 == 5461 ? 8 : i < 3 ? 4 : 0));
    CHECK(i < 3 || weights.values[i] == (i / 3 == 5461 ? -1 : 0));
  }
  indices[1] = 6000;
  check_rejected(update, "out of range");
}

TEST(the_optimizers_interface) {
  Filled weights({2, 3}, 1), momentum({2, 3}, 0), gradient({2, 3}, 2);
  const float coefficient = .5;
  float factor = 0;
  const fastnorm_step good{"momentum", &coefficient, 1,      .25, 1, 0, "0", "none", 0, 0,
                           1,          true,         nullptr};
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

}  // namespace
}  // namespace fastnorm::testing
