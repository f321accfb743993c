// LSTMs and GRUs against their formulas in double, and their gradients against differences.
#include "filled.h"
#include "shaped.h"

namespace fastnorm::testing {
namespace {

using Doubles = std::vector<double>;

struct Case {
  int64_t batch, steps, units;
  int variant;  // its digits choose the options

  bool option(int bit) const { return variant * 2654435761u >> (8 + bit) & 1; }
  bool is_lstm = variant % 3 == 0;
  int64_t gates = 3 + is_lstm, width = gates * units;
  Shaped<> x = random_tensor({batch, steps, width}, 1);
  Shaped<> weights = random_tensor({units, width}, 2, 1 / std::sqrt(units + 1.f));
  Shaped<> bias = option(0) ? random_tensor({width}, 3) : Shaped<>{};
  Shaped<> h = random_tensor({batch, units}, 4);
  Shaped<> c = is_lstm ? random_tensor({batch, units}, 5) : Shaped<>{};
  Shaped<> factors = option(1) ? random_tensor({gates, batch, units}, 6) : Shaped<>{};
  Shaped<uint8_t> mask{{}, {}, FASTNORM_UINT8};

  fastnorm_recurrent operands() {
    if (option(2)) mask.sizes = {batch, steps}, mask.values.resize(batch * steps);
    for (size_t i = 0; i < mask.values.size(); ++i) mask.values[i] = (i * i + variant) % 5 > 1;
    return {x.get(),    weights.get(), bias.get(),       h.get(),          c.get(),
            mask.get(), factors.get(), variant % 7 == 6, variant % 3 == 1, option(3),
            option(4),  option(5),     variant / 3 % 3};
  }
};

// `in` holds x, the weights, the bias, h and c.
Doubles exactly(const Case& k, const fastnorm_recurrent& r, const std::vector<Doubles>& in) {
  const auto sigmoid = [](double v) { return 1 / (1 + std::exp(-v)); };
  const auto activate = [&](double v) { return r.relu ? std::max(v, 0.0) : std::tanh(v); };
  const int64_t units = k.units;
  Doubles y;
  for (int64_t b = 0; b < k.batch; ++b) {
    Doubles h(&in[3][b * units], &in[3][b * units] + units), c, shown(units);
    if (k.is_lstm) c.assign(&in[4][b * units], &in[4][b * units] + units);
    const auto product = [&](int gate, const Doubles& operand, int64_t j) {
      double sum = r.bias ? in[2][gate * units + j] : 0;
      for (int64_t i = 0; i < units; ++i) {
        const double factor = r.factors ? k.factors.values[(gate * k.batch + b) * units + i] : 1;
        sum += operand[i] * factor * in[1][i * k.width + gate * units + j];
      }
      return sum;
    };
    for (int64_t n = 0; n < k.steps; ++n) {
      const int64_t at = b * k.steps + (r.backwards ? k.steps - 1 - n : n);
      const double* x = &in[0][at * k.width];
      const Doubles old = h;
      const auto sum = [&](int gate, int64_t j) {
        return x[gate * units + j] + product(gate, old, j);
      };
      const bool is_masked = r.mask && !k.mask.values[at];
      Doubles reset = old;
      for (int64_t j = 0; j < units; ++j) reset[j] *= sigmoid(sum(1, j));
      for (int64_t j = 0; j < units && !is_masked; ++j) {
        const double first = sigmoid(sum(0, j)), second = sigmoid(sum(1, j));
        if (k.is_lstm) {
          c[j] = second * c[j] + first * activate(sum(2, j));
          h[j] = sigmoid(sum(3, j)) * activate(c[j]);
        } else {
          const double inner = r.reset_after ? second * product(2, old, j) : product(2, reset, j);
          h[j] = first * old[j] + (1 - first) * activate(x[2 * units + j] + inner);
        }
      }
      if (!is_masked || r.masked_output == FASTNORM_MASKED_STATE) shown = h;
      if (is_masked && r.masked_output == FASTNORM_MASKED_ZEROS) shown.assign(units, 0);
      if (r.sequences || n + 1 == k.steps) y.insert(y.end(), shown.begin(), shown.end());
    }
    if (r.states) y.insert(y.end(), h.begin(), h.end()), y.insert(y.end(), c.begin(), c.end());
  }
  return y;
}

// Returns all that was written.
Floats check(Case k) {
  const Context context(describe({k.batch, k.steps, k.units, k.variant}));
  const fastnorm_recurrent r = k.operands();
  const int64_t rows = (r.sequences ? k.steps : 1) + r.states * (1 + k.is_lstm);
  Shaped<> y = unwritten({k.batch, rows, k.units}), alone = y, dy = random_tensor(y.sizes, 7);
  Shaped<> trace = unwritten({k.batch, k.steps, k.width + 2 * k.units});
  std::vector<Doubles> in;
  std::vector<Shaped<>> d;
  for (const Shaped<>* each : {&k.x, &k.weights, &k.bias, &k.h, &k.c}) {
    in.emplace_back(each->values.begin(), each->values.end());
    d.push_back(each->sizes.empty() ? Shaped<>{} : unwritten(each->sizes));
  }
  CHECK(!fastnorm_recurrent_forward(&r, y.get(), trace.get(), nullptr));
  CHECK(!fastnorm_recurrent_forward(&r, alone.get(), nullptr, nullptr));
  CHECK(same_bits(y.values, alone.values));
  check_close(y.values, exactly(k, r, in), 16);
  CHECK(!fastnorm_recurrent_backward(&r, trace.get(), dy.get(), d[0].get(), d[3].get(), d[4].get(),
                                     nullptr));
  CHECK(!fastnorm_recurrent_weight_gradient(&r, trace.get(), d[0].get(), d[1].get(), d[2].get(),
                                            nullptr));
  // Each gradient along one random direction.
  for (size_t which = 0; which < in.size(); ++which) {
    const Floats along = uniform(in[which].size(), -1, 1, 8);
    std::vector<Doubles> moved = in;
    double found = 0, size = 1e-3, expected = 0;
    for (size_t i = 0; i < along.size(); ++i) {
      moved[which][i] += 1e-8 * along[i];
      found += double{d[which].values[i]} * along[i], size += std::abs(d[which].values[i]);
    }
    const Doubles before = exactly(k, r, in), after = exactly(k, r, moved);
    for (size_t i = 0; i < after.size(); ++i) expected += (after[i] - before[i]) * dy.values[i];
    CHECK_NEAR(found, expected / 1e-8, 1e-5 * size);
    append(y.values, d[which].values);
  }
  return y.values;
}

ISA_TEST(recurrent_layers_on_every_tail_and_option) {
  for (int trial = 0; trial < 63; ++trial) check({trial % 8, 1 + trial % 5, 1 + trial % 19, trial});
  check({1, 2, 260, 1});
}

ISA_TEST(recurrent_layers_have_the_same_bits_on_any_thread_count) {
  for (int variant = 0; variant < 6; ++variant) {
    set_thread_count(1);
    const Floats alone = check({53, 11, 3, variant});
    set_thread_count(5);
    CHECK(same_bits(alone, check({53, 11, 3, variant})));
  }
}

TEST(a_recurrent_layer_names_a_shape_that_does_not_fit) {
  Case k{2, 3, 4, 0};
  fastnorm_recurrent r = k.operands();
  Shaped<> y = unwritten({2, 9, 4});
  const Call call = [&](auto* e) { return fastnorm_recurrent_forward(&r, y.get(), nullptr, e); };
  check_rejected(call, "(2, 9, 4)");
  r.h = r.weights;
  check_rejected(call, "the initial state");
  r.c = nullptr;
  check_rejected(call, "with 3 gates. Received: (2, 3, 16) and (4, 16)");
}

}  // namespace
}  // namespace fastnorm::testing
