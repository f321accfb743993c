#include "kernels/conv.h"

#include "buffers.h"
#include "harness.h"
#include "kernels/depthwise.h"
#include "kernels/thread_pool.h"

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

// Returns the weights' gradient.
Floats check_dense(const Conv& conv) {
  const Window &rows = conv.rows, &columns = conv.columns;
  const Floats x = uniform(conv.images * rows.inputs * columns.inputs * conv.channels, -1, 1, 1);
  const Floats dy = uniform(conv.images * rows.outputs * columns.outputs * conv.filters, -1, 1, 2);
  Floats dweights(rows.kernel * columns.kernel * conv.channels * conv.filters, kNan);
  Floats dbias(conv.filters, kNan);
  conv_weight_gradient(conv, x.data(), dy.data(), dweights.data(), dbias.data());
  Exact weights(dweights.size()), bias(dbias.size());
  for_each_term(conv.images, rows, columns, [&](int64_t input, int64_t output, int tap) {
    for (int k = 0; k < conv.channels; ++k) {
      for (int f = 0; f < conv.filters; ++f) {
        weights.add((tap * conv.channels + k) * conv.filters + f,
                    double{x[input * conv.channels + k]} * dy[output * conv.filters + f]);
      }
    }
  });
  for (size_t i = 0; i < dy.size(); ++i) bias.add(i % conv.filters, dy[i]);
  weights.check(dweights), bias.check(dbias);
  return dweights;
}

ISA_TEST(convolutions_on_every_tail_and_random_windows) {
  std::minstd_rand engine(1);
  const auto upto = [&](int most) { return 1 + static_cast<int>(engine() % most); };
  const auto window = [&] { return Window{upto(12), upto(12), upto(5), upto(3), upto(5) - 1}; };
  for (int trial = 0; trial < 140; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const int width = 1 + trial % (2 * kMaxLanes + 1);
    check({trial % 4, width, window(), window()});
    check_dense({trial % 4, upto(13), width, window(), window()});
  }
}

ISA_TEST(a_weight_gradient_of_several_tiles_and_parts) {
  check_dense({1, 70, 300, {4, 4, 3, 1, 1}, {5, 3, 3, 2, 1}});
  const Conv many_pixels{3, 5, 9, {40, 40, 3, 1, 1}, {41, 21, 3, 2, 1}};
  set_thread_count(1);
  const Floats alone = check_dense(many_pixels);
  set_thread_count(5);
  CHECK(same_bits(alone, check_dense(many_pixels)));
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
