#include "conv/conv.h"

#include "buffers.h"
#include "conv/depthwise.h"
#include "conv/winograd.h"
#include "core/thread_pool.h"
#include "harness.h"

namespace fastnorm::testing {
namespace {

struct Case {
  Depthwise conv;
  Floats x, dy, weights, y, dx, dweights;

  explicit Case(const Depthwise& c)
      : conv(c),
        x(uniform(c.images * c.rows.inputs * c.columns.inputs * c.channels, -1, 1, 1)),
        dy(uniform(c.images * c.rows.outputs * c.columns.outputs * c.channels, -1, 1, 2)),
        weights(uniform(c.rows.kernel * c.columns.kernel * c.channels, -1, 1, 3)),
        y(dy.size(), kNan),
        dx(x.size(), kNan),
        dweights(weights.size(), kNan) {
    depthwise_forward(conv, x.data(), weights.data(), y.data());
    depthwise_input_gradient(conv, dy.data(), weights.data(), dx.data());
    depthwise_weight_gradient(conv, x.data(), dy.data(), dweights.data());
  }
};

// Exact sums, and those of the terms' sizes, which bound the rounding.
struct Exact {
  std::vector<double> sums, sizes;

  explicit Exact(size_t count) : sums(count), sizes(count) {}
  void add(int64_t i, double term) { sums[i] += term, sizes[i] += std::abs(term); }
  void check(const Floats& actual) const {
    for (size_t i = 0; i < sums.size(); ++i) CHECK_NEAR(actual[i], sums[i], 4 * kUlp * sizes[i]);
  }
};

// Calls visit(input pixel, output pixel, kernel position) for each product in a convolution.
template <class Visit>
void for_each_term(int64_t images, const Window& rows, const Window& columns, Visit visit) {
  for (int64_t pixel = 0; pixel < images * rows.outputs * columns.outputs; ++pixel) {
    const int64_t line = pixel / columns.outputs, image = line / rows.outputs;
    for (int tap = 0; tap < rows.kernel * columns.kernel; ++tap) {
      const int64_t i = line % rows.outputs * rows.stride - rows.before + tap / columns.kernel;
      const int64_t j =
          pixel % columns.outputs * columns.stride - columns.before + tap % columns.kernel;
      if (i < 0 || i >= rows.inputs || j < 0 || j >= columns.inputs) continue;
      visit((image * rows.inputs + i) * columns.inputs + j, pixel, tap);
    }
  }
}

void check(const Depthwise& conv) {
  const Case c(conv);
  Exact y(c.y.size()), dx(c.dx.size()), dweights(c.dweights.size());
  for_each_term(conv.images, conv.rows, conv.columns, [&](int64_t input, int64_t output, int tap) {
    for (int64_t k = 0, n = conv.channels; k < n; ++k) {
      const int64_t from = input * n + k, to = output * n + k, weight = tap * n + k;
      y.add(to, double{c.x[from]} * c.weights[weight]);
      dx.add(from, double{c.dy[to]} * c.weights[weight]);
      dweights.add(weight, double{c.x[from]} * c.dy[to]);
    }
  });
  y.check(c.y), dx.check(c.dx), dweights.check(c.dweights);
}

// Returns all results, one after another.
Floats check_dense(const Conv& conv, bool biased = true) {
  const Window &rows = conv.rows, &columns = conv.columns;
  const Floats x = uniform(conv.images * rows.inputs * columns.inputs * conv.channels, -1, 1, 1);
  const Floats dy = uniform(conv.pixels() * conv.filters, -1, 1, 2);
  const Floats w = uniform(conv.patch() * conv.filters, -1, 1, 3);
  const Floats b = uniform(conv.filters, -1, 1, 4);
  Floats y(dy.size(), kNan), dx(x.size(), kNan), dw(w.size(), kNan), db(b.size(), kNan);
  conv_forward(conv, x.data(), w.data(), biased ? b.data() : nullptr, y.data());
  conv_input_gradient(conv, dy.data(), w.data(), dx.data());
  conv_weight_gradient(conv, x.data(), dy.data(), dw.data(), db.data());

  Exact outputs(y.size()), inputs(dx.size()), weights(dw.size()), bias(db.size());
  for_each_term(conv.images, rows, columns, [&](int64_t input, int64_t output, int tap) {
    for (int k = 0; k < conv.channels; ++k) {
      for (int f = 0; f < conv.filters; ++f) {
        const int64_t from = input * conv.channels + k, to = output * conv.filters + f;
        const int64_t weight = (tap * conv.channels + k) * conv.filters + f;
        outputs.add(to, double{x[from]} * w[weight]);
        inputs.add(from, double{dy[to]} * w[weight]);
        weights.add(weight, double{x[from]} * dy[to]);
      }
    }
  });
  for (size_t i = 0; i < dy.size(); ++i) {
    bias.add(i % conv.filters, dy[i]);
    if (biased) outputs.add(i, b[i % conv.filters]);
  }
  outputs.check(y), inputs.check(dx), weights.check(dw), bias.check(db);
  for (const Floats* more : {&dx, &dw, &db}) y.insert(y.end(), more->begin(), more->end());
  return y;
}

void check_on_any_thread_count(const Conv& conv) {
  set_thread_count(1);
  const Floats alone = check_dense(conv);
  set_thread_count(5);
  CHECK(same_bits(alone, check_dense(conv)));
}

ISA_TEST(convolutions_on_every_tail_and_random_windows) {
  std::minstd_rand engine(1);
  const auto upto = [&](int most) { return 1 + static_cast<int>(engine() % most); };
  const auto window = [&] { return Window{upto(12), upto(12), upto(5), upto(3), upto(5) - 1}; };
  for (int trial = 0; trial < 140; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const int width = 1 + trial % (2 * kMaxLanes + 1);
    check({trial % 4, width, window(), window()});
    check_dense({trial % 4, upto(13), width, window(), window()}, trial % 3);
    check_dense({trial % 3, width, upto(13), window(), window()}, trial % 2);
  }
}

ISA_TEST(dense_convolutions_of_several_blocks_and_parts) {
  check_on_any_thread_count({1, 70, 300, {4, 4, 3, 1, 1}, {5, 3, 3, 2, 1}});
  check_on_any_thread_count({1, 300, 7, {5, 3, 3, 2, 1}, {5, 3, 3, 2, 1}});
  check_on_any_thread_count({3, 5, 9, {40, 40, 3, 1, 1}, {41, 21, 3, 2, 1}});
  const Window pointwise{5, 5, 1, 1, 0};
  check_on_any_thread_count({3, 270, 261, pointwise, pointwise});
}

ISA_TEST(winograd_on_every_tail_and_edge) {
  for (int trial = 0; trial <= kMaxLanes; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const auto window = [](int size, int before) {
      return Window{size, size + 2 * before - 2, 3, 1, before};
    };
    const Conv conv{3, 16 + trial, 32 - trial, window(13 + trial % 2, trial % 3),
                    window(12 + trial % 3, trial / 2 % 2)};
    CHECK(winograd::pays(conv));
    check_dense(conv, trial % 2);
  }
}

ISA_TEST(winograd_of_several_blocks_and_parts) {
  const Window small{14, 14, 3, 1, 1}, large{41, 41, 3, 1, 1};
  for (const Conv& conv : {Conv{1, 140, 17, small, small}, Conv{1, 17, 140, small, small},
                           Conv{1, 16, 16, large, large}}) {
    CHECK(winograd::pays(conv));
    check_on_any_thread_count(conv);
  }
}

ISA_TEST(winograd_keeps_a_nan_within_its_reach) {
  constexpr int kSize = 14, kChannels = 16;
  const Window window{kSize, kSize, 3, 1, 1};
  const Conv conv{1, kChannels, kChannels, window, window};
  CHECK(winograd::pays(conv));
  const Floats weights = uniform(conv.patch() * kChannels, -1, 1, 1);
  for (int pixel : {0, 5 * kSize + 5, 5 * kSize + 6, 6 * kSize + 5, 6 * kSize + 6}) {
    Floats x(conv.pixels() * kChannels, 0.f), y(x.size());
    x[pixel * kChannels] = kNan;
    conv_forward(conv, x.data(), weights.data(), nullptr, y.data());
    for (int i = 0; i < conv.pixels(); ++i) {
      const bool near =
          std::abs(i / kSize - pixel / kSize) <= 1 && std::abs(i % kSize - pixel % kSize) <= 1;
      CHECK(near ? std::isnan(y[i * kChannels]) : y[i * kChannels] == 0);
    }
  }
}

ISA_TEST(depthwise_gives_the_same_bits_on_any_thread_count) {
  const Depthwise conv{3, 19, {40, 40, 3, 1, 1}, {41, 21, 3, 2, 1}};
  set_thread_count(1);
  const Case alone(conv);
  set_thread_count(5);
  const Case shared(conv);
  CHECK(same_bits(alone.y, shared.y) && same_bits(alone.dx, shared.dx));
  CHECK(same_bits(alone.dweights, shared.dweights));
  check(conv);
}

}  // namespace
}  // namespace fastnorm::testing
