#include "conv/conv.h"

#include <numeric>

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

  Exact outputs(y.size()), inputs(dx.size()), weights(dw.size()), sums(db.size());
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
  set_thread_count(5);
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

ISA_TEST(depthwise_gives_the_same_bits_on_any_thread_count) {
  check_on_any_thread_count({3, 1, 1, {}, {40, 40, 3, 1, 1}, {41, 21, 3, 2, 1}, 19}, 9);
  check_on_any_thread_count({9, 1, 1, {}, {7, 7, 5, 1, 2}, {7, 7, 5, 1, 2}, 1030}, 0);
}

}  // namespace
}  // namespace fastnorm::testing
