// The part of fastnorm.h for the vocabulary's head.
#include <cmath>
#include <optional>

#include "core/thread_pool.h"
#include "fusion/checked.h"
#include "head/head.h"

namespace fastnorm {
namespace {

int read_label(float label, int classes, bool skips_others) {
  if (label > -1 && label < static_cast<float>(classes)) return static_cast<int>(label);
  if (skips_others) return kNoLabel;
  char text[32];
  std::snprintf(text, sizeof text, "%.8g", label);
  reject("Expected each label to be at least 0 and below " + std::to_string(classes) +
         ", the number of classes. Received: " + text);
}

struct Checked {
  explicit Checked(const fastnorm_head& given)
      : x(image_shape(given.x, "x")),
        weights(shape_of(given.weights, "weights")),
        rows(x.begin(), x.end() - 1),
        results(rows) {
    // A float holds every label below 2^24.
    const int64_t classes = weights.size() == 2 ? weights[!given.transposed] : 0;
    if (classes < 1 || classes > 1 << 24 || weights[given.transposed] != x.back()) {
      reject("Expected the weights of a head to fit its input, " + describe(x) +
             ". Received: " + describe(weights));
    }
    bias = {classes}, results.push_back(2);
    head = {pixel_count(x),
            static_cast<int>(x.back()),
            static_cast<int>(classes),
            floats(given.x, "x", x, "x"),
            floats(given.weights, "weights", weights, "weights"),
            given.transposed,
            given.bias ? floats(given.bias, "bias", bias, "the classes") : nullptr,
            {},
            given.least,
            given.most};
    const float* labels = for_each_row(given.labels, "labels");
    for (int64_t i = 0; i < head.rows; ++i)
      head.labels.push_back(read_label(labels[i], head.classes, given.skips_other_labels));
  }

  const float* for_each_row(const fastnorm_tensor* tensor, const char* name) const {
    return floats(tensor, name, rows, "the logits without their last axis");
  }
  HeadGradients read(const float* factors, const fastnorm_head_gradients& g) const {
    return {factors, g.dx ? floats(g.dx, "dx", x, "x") : nullptr,
            g.dweights ? floats(g.dweights, "dweights", weights, "the weights") : nullptr,
            g.dbias ? floats(g.dbias, "dbias", bias, "the classes") : nullptr};
  }

  Shape x, weights, rows, results, bias;
  Head head;
};

// The number that turns `expected` into `actual` but for rounding, if there is one.
std::optional<float> ratio(const std::vector<float>& actual, const float* expected) {
  size_t largest = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(expected[i]) > std::abs(expected[largest])) largest = i;
  }
  const float found =
      actual.empty() || !expected[largest] ? 0 : actual[largest] / expected[largest];
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!(std::abs(actual[i] - found * expected[i]) <= 5e-7f * std::abs(actual[i]))) return {};
  }
  return found;
}

void scale(const float* from, float factor, const Shape& shape, float* to) {
  if (!to || element_count(shape) == 0) return;
  const Cut tasks = Cut::at_most(element_count(shape), 1 << 16, 1);
  parallel_for(tasks.count, [&](int64_t task) {
    std::transform(from + tasks.begin(task), from + tasks.end(task), to + tasks.begin(task),
                   [=](float value) { return value * factor; });
  });
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_head_forward(const fastnorm_head* given_head, const fastnorm_tensor* factors,
                          const fastnorm_tensor* y, const fastnorm_head_guess* guess,
                          fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(given_head, "head"));
    const float* expected = c.for_each_row(factors, "factors");
    float* results = floats(y, "y", c.results, "a pair for each label");
    float* copy =
        floats(given(guess, "guess").factors, "the guess's factors", c.rows, "the labels");
    head(c.head, results, c.read(expected, guess->gradients));
    std::copy_n(expected, c.head.rows, copy);
  });
}

int fastnorm_head_backward(const fastnorm_head* given_head, const fastnorm_tensor* dy,
                           const fastnorm_head_guess* guess,
                           const fastnorm_head_gradients* gradients, fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(given_head, "head"));
    const float* pairs = floats(dy, "dy", c.results, "a pair for each label");
    std::vector<float> factors(c.head.rows);
    for (int64_t i = 0; i < c.head.rows; ++i) factors[i] = pairs[2 * i];
    const HeadGradients from = c.read(
        c.for_each_row(given(guess, "guess").factors, "the guess's factors"), guess->gradients);
    const HeadGradients to = c.read(factors.data(), given(gradients, "gradients"));
    const std::optional<float> factor = ratio(factors, from.factors);
    const bool lacks =
        (to.dx && !from.dx) || (to.dweights && !from.dweights) || (to.dbias && !from.dbias);
    if (!factor || lacks) return head(c.head, nullptr, to);
    scale(from.dx, *factor, c.x, to.dx);
    scale(from.dweights, *factor, c.weights, to.dweights);
    scale(from.dbias, *factor, c.bias, to.dbias);
  });
}
