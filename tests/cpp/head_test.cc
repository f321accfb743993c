// The head's losses and gradients against the formula in double.
#include "filled.h"
#include "shaped.h"

namespace fastnorm::testing {
namespace {

struct Case {
  int64_t rows, width, classes;
  bool transposed, has_bias;
  float most = kInfinity;

  Shaped<> x = random_tensor({rows, width}, 1, 3), factors = random_tensor({rows}, 2);
  Shaped<> weights = random_tensor(transposed ? Shape{classes, width} : Shape{width, classes}, 3);
  Shaped<> bias = has_bias ? random_tensor({classes}, 4) : Shaped<>{};
  Shaped<> labels = unwritten({rows});

  int64_t weight(int64_t i, int64_t c) const {
    return transposed ? c * width + i : i * classes + c;
  }
  fastnorm_head operands() {
    for (int64_t i = 0; i < rows; ++i) labels.values[i] = i % 9 == 4 ? -1 : i * 131 % classes;
    return {x.get(), weights.get(), bias.get(), labels.get(), transposed, true, 0, most};
  }
};

struct Exactly {
  std::vector<double> losses, likeliest, dx, dweights, dbias;

  Exactly(const Case& c, const Floats& dy)
      : dx(c.x.values.size()), dweights(c.weights.values.size()), dbias(c.classes) {
    for (int64_t row = 0; row < c.rows; ++row) {
      std::vector<double> z(c.classes);
      double sum = 0;
      for (int64_t j = 0; j < c.classes; ++j) {
        z[j] = c.has_bias ? c.bias.values[j] : 0;
        for (int i = 0; i < c.width; ++i)
          z[j] += double{c.x.values[row * c.width + i]} * c.weights.values[c.weight(i, j)];
        sum += std::exp(z[j]);
      }
      const int label = static_cast<int>(c.labels.values[row]);
      const double loss = label < 0 ? 0 : std::log(sum) - z[label];
      losses.push_back(std::min<double>(loss, c.most));
      likeliest.push_back(std::max_element(z.begin(), z.end()) - z.begin());
      for (int64_t j = 0; j < c.classes && label >= 0 && loss <= c.most; ++j) {
        const double g = (std::exp(z[j]) / sum - (j == label)) * dy[2 * row];
        dbias[j] += g;
        for (int i = 0; i < c.width; ++i) {
          dx[row * c.width + i] += g * c.weights.values[c.weight(i, j)];
          dweights[c.weight(i, j)] += g * c.x.values[row * c.width + i];
        }
      }
    }
  }
};

// Returns all that was written. Unless `as_guessed`, the losses get other factors than were given.
Floats check(Case c, bool as_guessed) {
  const Context context(describe({c.rows, c.width, c.classes, c.transposed, as_guessed}));
  const fastnorm_head head = c.operands();
  Shaped<> y = unwritten({c.rows, 2}), dy = random_tensor(y.sizes, 5),
           factors = unwritten({c.rows});
  Shaped<> dx = unwritten(c.x.sizes), dweights = unwritten(c.weights.sizes),
           dbias = unwritten({c.classes});
  for (int64_t i = 0; i < c.rows && as_guessed; ++i) dy.values[2 * i] = c.factors.values[i] / 3;
  const fastnorm_head_guess guess{factors.get(), {dx.get(), dweights.get(), dbias.get()}};
  CHECK(!fastnorm_head_forward(&head, c.factors.get(), y.get(), &guess, nullptr));
  const Exactly exact(c, dy.values);
  // Only a kernel that computes the logits again would notice.
  if (as_guessed) std::fill(c.x.values.begin(), c.x.values.end(), kNan);
  CHECK(!fastnorm_head_backward(&head, dy.get(), &guess, &guess.gradients, nullptr));
  Floats all;
  for (int64_t i = 0; i < c.rows; ++i) {
    all.push_back(y.values[2 * i]);
    CHECK(y.values[2 * i + 1] == exact.likeliest[i]);
  }
  check_close(all, exact.losses, 8);
  for (const auto& [found, truth] :
       {std::pair{&dx, &exact.dx}, {&dweights, &exact.dweights}, {&dbias, &exact.dbias}}) {
    check_close(found->values, *truth, 128);
    append(all, found->values);
  }
  return all;
}

ISA_TEST(the_head_on_every_tail) {
  for (int trial = 0; trial < 36; ++trial) {
    const float most = trial % 5 ? kInfinity : 5;
    check({trial, 1 + trial * 5 % 37, 2 + trial * 17, trial % 2 == 0, trial % 3 > 0, most},
          trial % 4 > 1);
  }
  check({7, 300, 40, false, true}, true), check({7, 300, 40, true, true}, false);
}

ISA_TEST(the_head_has_the_same_bits_on_any_thread_count) {
  for (const Case& c : {Case{520, 3, 270, true, true}, Case{520, 2, 40, false, true},
                        Case{13, 3, 4500, false, false}}) {
    set_thread_count(1);
    const Floats alone = check(c, true);
    set_thread_count(5);
    CHECK(same_bits(alone, check(c, true)));
  }
}

ISA_TEST(a_bias_of_minus_infinity_rules_classes_out) {
  Case c{5, 3, 600, false, true};
  std::fill(c.bias.values.begin() + 394, c.bias.values.end(), -kInfinity);
  check(c, true);
}

TEST(the_head_names_a_label_or_a_shape_that_does_not_fit) {
  Case c{6, 3, 5, false, true};
  fastnorm_head head = c.operands();
  Shaped<> y = unwritten({6, 2}), factors = unwritten({6});
  const fastnorm_head_guess guess{factors.get(), {}};
  const Call call = [&](auto* e) {
    return fastnorm_head_forward(&head, c.factors.get(), y.get(), &guess, e);
  };
  head.skips_other_labels = false;
  for (const auto& [label, text] :
       {std::pair{-1.f, ": -1"}, {5.f, ": 5"}, {kNan, "nan"}, {3e38f, "e+38"}}) {
    c.labels.values[4] = label;
    check_rejected(call, text);
  }
  head.transposed = true;
  check_rejected(call, "(6, 3). Received: (3, 5)");
}

}  // namespace
}  // namespace fastnorm::testing
