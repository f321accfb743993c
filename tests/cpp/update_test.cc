#include "update/update.h"

#include <array>
#include <numeric>

#include "buffers.h"
#include "core/thread_pool.h"
#include "harness.h"
#include "update_reference.h"

namespace fastnorm::testing {
namespace {

// All values are near 1, and a step is about ten operations.
constexpr double kBound = 8 * kUlp;

using Sizes = std::vector<int64_t>;

// Variables of several pieces, and tasks of several variables.
const Sizes kLarge = {70001, 0, 3, 16384, 16385, 40000};

Sizes every_tail() {
  Sizes sizes(2 * kMaxLanes + 2);
  std::iota(sizes.begin(), sizes.end(), 0);
  return sizes;
}

struct Variable {
  Floats weights, gradient, accumulator;
  std::vector<Floats> slots;
  bool decays;

  bool operator==(const Variable& other) const {
    return same_bits(weights, other.weights) && same_bits(gradient, other.gradient) &&
           same_bits(accumulator, other.accumulator) &&
           std::equal(slots.begin(), slots.end(), other.slots.begin(), same_bits);
  }
};

using Variables = std::vector<Variable>;

Variables make(const Sizes& sizes, int slots, bool accumulates) {
  Variables variables(sizes.size());
  unsigned seed = 0;
  for (size_t p = 0; p < sizes.size(); ++p) {
    Variable& v = variables[p];
    v.weights = uniform(sizes[p], -1, 1, ++seed);
    v.gradient = uniform(sizes[p], -2, 2, ++seed);
    if (accumulates) v.accumulator = uniform(sizes[p], -1, 1, ++seed);
    // Any slot can then be a mean square, and the first exceeds the square of the others.
    for (int s = 0; s < slots; ++s) {
      v.slots.push_back(uniform(sizes[p], s ? 0.1f : 0.2f, 0.3f, ++seed));
    }
    v.decays = p % 3 != 1;
  }
  return variables;
}

std::vector<Parameter> point_at(Variables& variables) {
  std::vector<Parameter> parameters;
  for (Variable& v : variables) {
    Parameter& p = parameters.emplace_back();
    p.size = static_cast<int64_t>(v.weights.size());
    p.weights = v.weights.data();
    p.gradient = v.gradient.data();
    p.accumulator = v.accumulator.empty() ? nullptr : v.accumulator.data();
    for (size_t s = 0; s < v.slots.size(); ++s) p.slots[s] = v.slots[s].data();
    p.decays = v.decays;
  }
  return parameters;
}

Update plain(const Rule& rule) {
  Update update{};
  update.rule = rule.name;
  update.coefficients = rule.coefficients;
  update.learning_rate = kRate;
  return update;
}

Update with_every_pass(const Rule& rule, Clipping clipping) {
  Update update = plain(rule);
  update.loss_scale = 0.5;
  update.weight_decay = 0.25;
  update.accumulation_steps = 3;
  update.clipping = clipping;
  update.clip = clipping == Clipping::kValue ? 0.5 : 3;
  update.other_squares = 40;
  return update;
}

double norm(const std::vector<double>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

struct Clipped {
  std::vector<std::vector<double>> gradients;
  double global_factor = 1;
};

Clipped clipped_gradients(const Update& update, const Variables& variables) {
  Clipped result;
  double squares = update.other_squares;
  for (const Variable& v : variables) {
    std::vector<double>& g = result.gradients.emplace_back(v.gradient.begin(), v.gradient.end());
    for (size_t i = 0; i < g.size(); ++i) {
      g[i] /= update.loss_scale;
      if (!v.accumulator.empty()) g[i] = (g[i] + v.accumulator[i]) / update.accumulation_steps;
    }
    squares += norm(g) * norm(g);
  }
  const double clip = update.clip;
  if (update.clipping == Clipping::kGlobalNorm) {
    result.global_factor = std::min(1.0, clip / std::sqrt(squares));
  }
  for (std::vector<double>& g : result.gradients) {
    const bool by_norm = update.clipping == Clipping::kNorm;
    const double factor = by_norm ? clip / std::max(clip, norm(g)) : result.global_factor;
    for (double& value : g) {
      value = update.clipping == Clipping::kValue ? std::clamp(value, -clip, clip) : value * factor;
    }
  }
  return result;
}

void check_variable(const Rule& rule, const Update& update, const std::vector<double>& g,
                    const Variable& before, const Variable& after) {
  const Context context("size " + std::to_string(g.size()));
  std::vector<double> weights(g.size()), steps(g.size());
  for (size_t i = 0; i < g.size(); ++i) {
    weights[i] = before.weights[i] * (1 - (before.decays ? update.weight_decay * kRate : 0));
    std::array<double, kMaxSlots> state{};
    for (int s = 0; s < rule.slots; ++s) state[s] = before.slots[s][i];
    steps[i] = rule.step(g[i], state.data());
    for (int s = 0; s < rule.slots; ++s) {
      CHECK_NEAR(after.slots[s][i], state[s], kBound * std::max(1.0, std::abs(state[s])));
    }
  }
  const double factor = rule.trust_ratio && !g.empty() ? kRate * norm(weights) / norm(steps) : 1;
  for (size_t i = 0; i < g.size(); ++i) {
    CHECK_NEAR(after.weights[i], weights[i] - factor * steps[i], kBound);
  }
  for (float left : after.accumulator) CHECK(left == 0);
  CHECK(same_bits(after.gradient, before.gradient));
}

void check(const Rule& rule, const Update& update, const Sizes& sizes) {
  const Context context(std::string(rule.name) + ", clipping " +
                        std::to_string(static_cast<int>(update.clipping)));
  const Variables before = make(sizes, rule.slots, update.accumulation_steps > 1);
  Variables after = before;
  const Clipped expected = clipped_gradients(update, before);
  const float factor = apply_update(update, point_at(after));
  CHECK_NEAR(factor, expected.global_factor, kBound * expected.global_factor);
  for (size_t p = 0; p < sizes.size(); ++p) {
    check_variable(rule, update, expected.gradients[p], before[p], after[p]);
  }
}

ISA_TEST(every_rule_with_every_pass_and_tail_length) {
  for (const Rule& rule : kRules) {
    const RuleKernels* kernels = active_isa().update.find(rule.name);
    CHECK(kernels && kernels->slots == rule.slots);
    CHECK(kernels->coefficients == static_cast<int>(rule.coefficients.size()));
    check(rule, plain(rule), every_tail());
    for (Clipping clipping :
         {Clipping::kNone, Clipping::kValue, Clipping::kNorm, Clipping::kGlobalNorm}) {
      check(rule, with_every_pass(rule, clipping), every_tail());
    }
  }
}

ISA_TEST(norms_span_a_variables_pieces) {
  set_thread_count(3);
  for (Clipping clipping : {Clipping::kNorm, Clipping::kGlobalNorm}) {
    Update update = with_every_pass(kLamb, clipping);
    update.clip = 120;
    check(kLamb, update, kLarge);
  }
}

ISA_TEST(updates_give_the_same_bits_on_any_thread_count) {
  const Variables start = make(kLarge, kLamb.slots, true);
  const auto train = [&](int threads) {
    set_thread_count(threads);
    Variables variables = start;
    accumulate_gradients(3, point_at(variables));
    apply_update(with_every_pass(kLamb, Clipping::kGlobalNorm), point_at(variables));
    update_averages(0.9f, false, point_at(variables));
    return variables;
  };
  const Variables expected = train(1);
  for (int threads : {2, 3, 8}) CHECK(train(threads) == expected);
}

ISA_TEST(a_trust_ratio_is_one_where_the_weights_are_zero) {
  Variables variables = make({1}, 2, false);
  Variable& v = variables[0];
  v.weights[0] = 0;
  double state[kMaxSlots] = {v.slots[0][0], v.slots[1][0]};
  apply_update(plain(kLamb), point_at(variables));
  CHECK_NEAR(v.weights[0], -kRate * lamb(v.gradient[0], state), kBound);
}

ISA_TEST(a_trust_ratio_ignores_the_lanes_past_the_end) {
  Variables variables = make({3}, 2, false);
  const Floats before = variables[0].weights;
  Update update = plain(kLamb);
  update.coefficients[2] = 0;  // epsilon: those lanes now hold 0 / 0
  apply_update(update, point_at(variables));
  std::vector<double> moved;
  for (int i = 0; i < 3; ++i) moved.push_back(before[i] - variables[0].weights[i]);
  CHECK_NEAR(norm(moved), kRate * norm({before.begin(), before.end()}), kBound);
}

ISA_TEST(an_infinite_global_norm_makes_every_weight_nan_as_in_keras) {
  Variables variables = make({5, 5}, 0, true);
  variables[0].gradient[4] = kInfinity;
  const Update update = with_every_pass(kSgd, Clipping::kGlobalNorm);
  CHECK(std::isnan(apply_update(update, point_at(variables))));
  for (float weight : variables[1].weights) CHECK(std::isnan(weight));
}

ISA_TEST(accumulating_adds_the_unscaled_gradient) {
  set_thread_count(3);
  for (const Sizes& sizes : {every_tail(), kLarge}) {
    Variables expected = make(sizes, 0, true), actual = expected;
    accumulate_gradients(4, point_at(actual));
    for (Variable& v : expected) {
      for (size_t i = 0; i < v.gradient.size(); ++i) v.accumulator[i] += v.gradient[i] / 4;
    }
    CHECK(actual == expected);
  }
}

ISA_TEST(averages_follow_the_weights) {
  set_thread_count(3);
  for (const Sizes& sizes : {every_tail(), kLarge}) {
    for (bool overwrite : {false, true}) {
      const Variables before = make(sizes, 1, false);
      Variables after = before;
      update_averages(kMomentum, overwrite, point_at(after));
      for (size_t p = 0; p < sizes.size(); ++p) {
        for (int64_t i = 0; i < sizes[p]; ++i) {
          double average = before[p].slots[0][i];
          blend(average, kMomentum, before[p].weights[i]);
          CHECK_NEAR(after[p].slots[0][i], average, kUlp);
        }
        CHECK(same_bits(after[p].weights, overwrite ? after[p].slots[0] : before[p].weights));
      }
    }
  }
}

ISA_TEST(one_bad_gradient_is_found_anywhere) {
  set_thread_count(3);
  for (const Sizes& sizes : {every_tail(), kLarge}) {
    Variables variables = make(sizes, 0, false);
    const std::vector<Parameter> parameters = point_at(variables);
    for (Variable& v : variables) {
      const int64_t size = static_cast<int64_t>(v.gradient.size());
      for (int64_t i = size - 1; i >= 0; i -= 1 + size / 40 * 10) {
        for (float bad : {kInfinity, -kInfinity, kNan}) {
          v.gradient[i] = bad;
          CHECK(!gradients_finite(parameters));
        }
        v.gradient[i] = std::numeric_limits<float>::lowest();
      }
    }
    CHECK(gradients_finite(parameters));
  }
}

TEST(no_variables_are_no_work) {
  CHECK(gradients_finite({}));
  CHECK(apply_update(plain(kLamb), {}) == 1);
}

}  // namespace
}  // namespace fastnorm::testing
