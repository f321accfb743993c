#include "conv/conv.h"

#include <array>
#include <numeric>

#include "conv/scatter.h"
#include "conv/winograd.h"
#include "core/thread_pool.h"
#include "fusion_case.h"

namespace fastnorm::testing {
namespace {

// Calls visit(input pixel, output pixel, kernel position) for each product in a convolution.
template <class Visit>
void for_each_term(const Conv& conv, Visit visit) {
  const Window* windows[] = {&conv.columns, &conv.rows, &conv.planes};
  for (int64_t pixel = 0; pixel < conv.pixels(); ++pixel) {
    for (int64_t tap = 0; tap < conv.taps(); ++tap) {
      int64_t output = pixel, position = tap, input = 0, step = 1;
      bool inside = true;
      for (const Window* w : windows) {
        const int64_t at =
            output % w->outputs * w->stride - w->before + position % w->kernel * w->dilation;
        inside &= at >= 0 && at < w->inputs;
        input += at * step, step *= w->inputs, output /= w->outputs, position /= w->kernel;
      }
      if (inside) visit(output * step + input, pixel, tap);
    }
  }
}

// y, dx and dweights.
std::array<Exact, 3> exact_products(const Conv& conv, const Floats& x, const Floats& w,
                                    const Floats& dy) {
  const int64_t channels = conv.groups * conv.channels, filters = conv.all_filters();
  Exact outputs(dy.size()), inputs(x.size()), weights(w.size());
  for_each_term(conv, [&](int64_t input, int64_t output, int64_t tap) {
    for (int k = 0; k < conv.channels; ++k) {
      for (int f = 0; f < filters; ++f) {
        const int64_t from = input * channels + f / conv.filters * conv.channels + k;
        const int64_t to = output * filters + f, weight = (tap * conv.channels + k) * filters + f;
        outputs.add(to, double{x[from]} * w[weight]);
        inputs.add(from, double{dy[to]} * w[weight]);
        weights.add(weight, double{x[from]} * dy[to]);
      }
    }
  });
  return {outputs, inputs, weights};
}

void check_moments(const Floats& y, const Floats& mean, const Floats& variance) {
  const size_t channels = mean.size(), count = y.size() / channels;
  for (size_t c = 0; c < channels && count; ++c) {
    double sum = 0, squares = 0;
    for (size_t i = c; i < y.size(); i += channels) sum += y[i], squares += double{y[i]} * y[i];
    const double average = sum / count, spread = squares / count - average * average;
    CHECK_NEAR(mean[c], average, kUlp * std::abs(average) + 1e-12);
    CHECK_NEAR(variance[c], spread, kUlp * spread + 1e-12 * (1 + squares));
  }
}

// Returns all results, one after another. `kind` chooses the prologue and the epilogue.
Floats check(const Conv& conv, int kind = 0, bool biased = true) {
  const int64_t channels = conv.groups * conv.channels, filters = conv.all_filters();
  const int64_t images = std::max<int64_t>(conv.images, 1);
  const FusionCase first(conv.images, conv.input_pixels() / images, channels, kind);
  const FusionCase last(conv.images, conv.pixels() / images, filters, kind * 7 % 32 & ~4);
  const Floats raw = uniform(conv.input_pixels() * channels, -1, 1, 1), x = first.made(raw);
  const Floats dy = uniform(conv.pixels() * filters, -1, 1, 2);
  const Floats w = uniform(conv.patch() * filters, -1, 1, 3), b = uniform(filters, -1, 1, 4);
  Floats y(dy.size(), kNan), ended = y, dx(x.size(), kNan), dw(w.size(), kNan);
  Floats db(b.size(), kNan), mean = db, variance = db;

  const float *bias = biased ? b.data() : nullptr, *early = conv.is_depthwise() ? nullptr : bias;
  Sink plain(y.data(), filters, {}, early ? nullptr : bias);
  conv_forward(conv, first.source(raw), w.data(), early, plain);
  Sink epilogue(ended.data(), filters, last.elementwise, early ? nullptr : bias, true);
  conv_forward(conv, first.source(raw), w.data(), early, epilogue);
  epilogue.moments(conv.pixels(), mean.data(), variance.data());
  Elementwise skip;
  skip.residual = first.elementwise.residual;
  Sink back(dx.data(), channels, skip);
  conv_input_gradient(conv, Source(dy.data(), filters), w.data(), back);
  conv_weight_gradient(conv, first.source(raw), dy.data(), dw.data(), db.data());

  auto [outputs, inputs, weights] = exact_products(conv, x, w, dy);
  Exact sums(db.size());
  for (size_t i = 0; i < dy.size(); ++i) {
    sums.add(i % filters, dy[i]);
    if (biased) outputs.add(i, b[i % filters]);
  }
  for (size_t i = 0; skip.residual && i < dx.size(); ++i) inputs.add(i, skip.residual[i]);
  // Winograd's sums take in neighbours, which an activation may leave far larger than the terms.
  for (Exact* exact : {&outputs, &weights}) {
    if (!kind || !winograd::pays(conv)) continue;
    const double usual =
        std::accumulate(exact->sizes.begin(), exact->sizes.end(), 0.) / exact->sizes.size();
    for (double& size : exact->sizes) size = std::max(size, usual);
  }
  outputs.check(y), inputs.check(dx), weights.check(dw), sums.check(db);
  const Floats expected = last.made(y);
  for (size_t i = 0; i < y.size(); ++i)
    CHECK_NEAR(ended[i], expected[i], 8 * kUlp * (std::abs(y[i]) + 2));
  check_moments(ended, mean, variance);
  for (const Floats* more : {&ended, &mean, &variance, &dx, &dw, &db})
    y.insert(y.end(), more->begin(), more->end());
  return y;
}

void check_on_any_thread_count(const Conv& conv, int kind) {
  set_thread_count(1);
  const Floats alone = check(conv, kind);
  set_thread_count(kind % 2 ? 5 : 40);
  CHECK(same_bits(alone, check(conv, kind)));
}

ISA_TEST(convolutions_on_every_tail_and_random_windows) {
  std::minstd_rand engine(1);
  const auto upto = [&](int most) { return 1 + static_cast<int>(engine() % most); };
  const auto window = [&](int most) {
    Window w{upto(most), upto(most), upto(most / 2), upto(3), upto(most / 2) - 1};
    if (w.stride == 1) w.dilation = upto(3);
    return w;
  };
  for (int trial = 0; trial < 100; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const int width = 1 + trial % (2 * kMaxLanes + 1), kind = trial % 2 * (upto(32) - 1);
    check({trial % 4, 1, trial % 5 ? 1 : 3, {}, window(11), window(11), width}, kind, trial % 3);
    check({trial % 4, upto(13), width, {}, window(10), window(10)}, kind, trial % 3);
    check({trial % 3, width, upto(13), {}, window(10), window(10)}, kind, trial % 2);
    check({2, upto(4), upto(5), window(6), window(6), window(6), upto(3)}, kind);
    check({2, upto(5), width, {}, {}, window(16), upto(2)}, kind);
  }
}

ISA_TEST(dense_convolutions_of_several_blocks_and_parts) {
  check_on_any_thread_count({1, 70, 300, {}, {4, 4, 3, 1, 1}, {5, 3, 3, 2, 1}}, 0);
  check_on_any_thread_count({1, 300, 7, {}, {5, 3, 3, 2, 1}, {5, 3, 3, 2, 1}}, 9);
  check_on_any_thread_count({3, 5, 9, {}, {40, 40, 3, 1, 1}, {41, 21, 3, 2, 1}}, 23);
  const Window pointwise{5, 5};
  for (const int kind : {0, 15})
    check_on_any_thread_count({3, 270, 261, {}, pointwise, pointwise}, kind);
  check_on_any_thread_count({1, 300, 70, {}, {3, 3}, {3, 3}, 2}, 11);
  check_on_any_thread_count({3, 2, 3, {}, {100, 100}, {100, 100}}, 7);
}

ISA_TEST(thin_convolutions_of_several_bands) {
  const Window stem{61, 31, 7, 2, 3}, whole{4, 1, 4}, same{40, 40, 3, 1, 1};
  int kind = 0;
  for (const Conv& conv : {Conv{2, 3, 20, {}, stem, stem}, Conv{50, 19, 24, {}, whole, whole},
                           Conv{2, 1, 17, {}, {}, {2000, 124, 32, 16}},
                           Conv{1, 2, 9, {30, 30, 3, 1, 2, 2}, whole, {9, 9, 3, 1, 2, 2}}}) {
    CHECK(scatter::pays(conv));
    check_on_any_thread_count(conv, kind += 7);
  }
  // With few filters, the output is the input gradient of a convolution with few channels.
  for (const int filters : {1, 3})
    check_on_any_thread_count({2, 21, filters, {}, same, same}, 5 * filters);
}

ISA_TEST(winograd_on_every_tail_and_edge) {
  for (int trial = 0; trial <= kMaxLanes; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const auto window = [](int size, int before) {
      return Window{size, size + 2 * before - 2, 3, 1, before};
    };
    const Conv conv{3,
                    16 + trial,
                    32 - trial,
                    {},
                    window(13 + trial % 2, trial % 3),
                    window(12 + trial % 3, trial / 2 % 2)};
    CHECK(winograd::pays(conv));
    check(conv, trial * 5 % 32, trial % 2);
  }
}

ISA_TEST(winograd_of_several_blocks_and_parts) {
  const Window small{14, 14, 3, 1, 1}, large{41, 41, 3, 1, 1};
  int kind = 0;
  for (const Conv& conv : {Conv{1, 17, 140, {}, small, small}, Conv{1, 140, 17, {}, small, small},
                           Conv{1, 16, 16, {}, large, large}}) {
    CHECK(winograd::pays(conv));
    check_on_any_thread_count(conv, kind);
    kind += 11;
  }
}

ISA_TEST(winograd_keeps_a_nan_within_its_reach) {
  constexpr int kSize = 14, kChannels = 16;
  const Window window{kSize, kSize, 3, 1, 1};
  const Conv conv{1, kChannels, kChannels, {}, window, window};
  CHECK(winograd::pays(conv));
  const Floats weights = uniform(conv.patch() * kChannels, -1, 1, 1);
  for (int pixel : {0, 5 * kSize + 5, 5 * kSize + 6, 6 * kSize + 5, 6 * kSize + 6}) {
    Floats x(conv.pixels() * kChannels, 0.f), y(x.size());
    x[pixel * kChannels] = kNan;
    Sink sink(y.data(), kChannels);
    conv_forward(conv, Source(x.data(), kChannels), weights.data(), nullptr, sink);
    for (int i = 0; i < conv.pixels(); ++i) {
      const bool near =
          std::abs(i / kSize - pixel / kSize) <= 1 && std::abs(i % kSize - pixel % kSize) <= 1;
      CHECK(near ? std::isnan(y[i * kChannels]) : y[i * kChannels] == 0);
    }
  }
}

// Sets a 2x2 patch at the top of the first image: in one channel if the value is infinite, and else
// in all.
void set_patch(Floats& images, int64_t width, int64_t channels, float value) {
  for (const int64_t pixel : {int64_t{5}, int64_t{6}, width + 5, width + 6}) {
    std::fill_n(&images[pixel * channels], std::isinf(value) ? 1 : channels, value);
  }
}

// Returns all results, one after another.
Floats check_with_a_patch(const Conv& conv, float value, bool in_dy, bool has_prologue) {
  const int64_t channels = conv.groups * conv.channels, filters = conv.all_filters();
  Floats raw = uniform(conv.input_pixels() * channels, -1, 1, 1), x = raw;
  Floats dy = uniform(conv.pixels() * filters, -2, 2, 2);
  Floats w = uniform(conv.patch() * filters, -.5, .5, 3);
  // With one sign for each filter, the true sums are infinite, and not NaN.
  for (size_t i = 0; std::isinf(value) && i < w.size(); ++i)
    w[i] = std::copysign(w[i], i % filters % 2 - .5f);
  in_dy ? set_patch(dy, conv.columns.outputs, filters, value)
        : set_patch(raw, conv.columns.inputs, channels, value);
  Elementwise leaky;
  if (has_prologue) leaky.activation = {"leaky_relu", .75, {}};
  const Source source(raw.data(), channels, leaky);
  source.read_all(conv.input_pixels(), x.data());

  const Floats bias = uniform(filters, -1, 1, 4), residual = uniform(dy.size(), -1, 1, 5),
               skip = uniform(x.size(), -1, 1, 6);
  Floats y(dy.size(), kNan), capped = y, dx(x.size(), kNan), dw(w.size(), kNan);
  Floats db(filters, kNan), mean = db, variance = db;
  Sink plain(y.data(), filters);
  conv_forward(conv, source, w.data(), bias.data(), plain);
  Elementwise relu6, add;
  relu6.residual = residual.data(), relu6.activation = {"capped_relu", 6, {}};
  add.residual = skip.data();
  Sink epilogue(capped.data(), filters, relu6, nullptr, true), back(dx.data(), channels, add);
  conv_forward(conv, source, w.data(), bias.data(), epilogue);
  epilogue.moments(conv.pixels(), mean.data(), variance.data());
  conv_input_gradient(conv, Source(dy.data(), filters), w.data(), back);
  conv_weight_gradient(conv, source, dy.data(), dw.data(), db.data());

  auto [outputs, inputs, weights] = exact_products(conv, x, w, dy);
  Exact sums(filters);
  for (size_t i = 0; i < y.size(); ++i)
    outputs.add(i, bias[i % filters]), sums.add(i % filters, dy[i]);
  for (size_t i = 0; i < dx.size(); ++i) inputs.add(i, skip[i]);
  outputs.check(y), inputs.check(dx), weights.check(dw), sums.check(db);
  for (size_t i = 0; i < y.size(); ++i)
    CHECK(capped[i] == std::clamp(y[i] + residual[i], 0.f, 6.f));
  check_moments(capped, mean, variance);
  for (const Floats* more : {&mean, &variance, &dx, &dw, &db})
    y.insert(y.end(), more->begin(), more->end());
  return y;
}

ISA_TEST(infinite_and_huge_inputs_give_the_true_sums) {
  const Window same{14, 14, 3, 1, 1}, wide{27, 27, 3, 1, 1}, halving{16, 8, 4, 2, 1};
  const Conv by_winograd{1, 17, 19, {}, same, wide}, in_blocks{1, 17, 65, {}, halving, halving, 2};
  CHECK(winograd::pays(by_winograd));
  for (const Conv& conv : {by_winograd, in_blocks}) {
    for (const float value : {kInfinity, -3.4e38f}) {
      for (const int place : {0, 1, 2}) {
        const Context context(std::to_string(conv.channels) + " channels, " +
                              std::to_string(value) + " in " + std::to_string(place));
        set_thread_count(1);
        const Floats alone = check_with_a_patch(conv, value, place == 2, place == 1);
        set_thread_count(5);
        CHECK(same_bits(alone, check_with_a_patch(conv, value, place == 2, place == 1)));
      }
    }
  }
}

ISA_TEST(weight_gradients_of_huge_inputs_on_random_windows) {
  std::minstd_rand engine(2);
  const auto upto = [&](int most) { return 1 + static_cast<int>(engine() % most); };
  const auto window = [&] {
    Window w{upto(6), upto(6), 1 + upto(2), upto(2), upto(3) - 1};
    if (w.stride == 1) w.dilation = upto(2);
    return w;
  };
  for (int trial = 0; trial < 40; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const Conv conv = trial % 2 ? Conv{2, 1, upto(2), {}, window(), window(), 1 + upto(20)}
                                : Conv{2, upto(4), upto(5), window(), window(), window(), upto(2)};
    Floats x = uniform(conv.input_pixels() * conv.groups * conv.channels, -1, 1, 1);
    for (float& value : x) value *= 3e38f;
    Floats dy = uniform(conv.pixels() * conv.all_filters(), -2, 2, 2);
    dy[0] = kInfinity;
    Floats dw(conv.patch() * conv.all_filters(), kNan);
    conv_weight_gradient(conv, Source(x.data(), conv.groups * conv.channels), dy.data(), dw.data(),
                         nullptr);
    exact_products(conv, x, Floats(dw.size()), dy)[2].check(dw);
  }
}

void check_clamp(const Conv& conv, int kind, fastnorm_activation activation) {
  const int64_t channels = conv.groups * conv.channels, filters = conv.all_filters();
  Floats x = uniform(conv.input_pixels() * channels, -1, 1, 1);
  x[0] = kNan, x.back() = kInfinity;
  const Floats w = uniform(conv.patch() * filters, -1, 1, 2);
  FusionCase ops(1, conv.pixels(), filters, kind);
  ops.elementwise.activation = activation;
  Floats sums(conv.pixels() * filters), apart = sums, together = sums;
  Sink plain(sums.data(), filters), fused(together.data(), filters, ops.elementwise);
  CHECK(fused.is_idle() || fused.clamp(together.data()));
  for (Sink* sink : {&plain, &fused})
    conv_forward(conv, Source(x.data(), channels), w.data(), nullptr, *sink);
  ops.source(sums).read_all(conv.pixels(), apart.data());
  for (size_t i = 0; i < sums.size(); ++i)
    CHECK(together[i] == apart[i] || (std::isnan(together[i]) && std::isnan(apart[i])));
}

ISA_TEST(an_epilogue_in_registers_gives_the_bits_of_a_separate_pass) {
  const fastnorm_activation activations[] = {
      kNoActivation, {"relu", 0, {}}, {"capped_relu", .5, {}}};
  for (int width = 2; width <= 2 * kMaxLanes + 1; ++width) {
    const Context context("width " + std::to_string(width));
    const Window plain{width, width}, wide{width, width, 3, 1, 1};
    check_clamp({1, 5, width, {}, {7, 7}, plain}, width % 4, activations[width % 3]);
    check_clamp({1, 1, 1, {}, {3, 3, 3, 1, 1}, wide, width}, width % 4, activations[width % 3]);
  }
}

ISA_TEST(depthwise_gives_the_same_bits_on_any_thread_count) {
  check_on_any_thread_count({3, 1, 1, {}, {40, 40, 3, 1, 1}, {41, 21, 3, 2, 1}, 19}, 9);
  check_on_any_thread_count({9, 1, 1, {}, {7, 7, 5, 1, 2}, {7, 7, 5, 1, 2}, 1030}, 0);
}

}  // namespace
}  // namespace fastnorm::testing
