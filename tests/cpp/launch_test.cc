// Each kernel runs by its name, and names the attribute that is missing or wrong.
#include <variant>

#include "bindings/attributes.h"
#include "filled.h"

namespace fastnorm::testing {
namespace {

using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;
using Attributes = std::vector<std::pair<std::string, std::variant<Integers, Reals, std::string>>>;
using Tensors = std::vector<Filled*>;

Attributes operator+(Attributes first, const Attributes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A null input is absent.
Call launch(const std::string& kernel, const Tensors& inputs, const Tensors& outputs,
            const Attributes& attributes) {
  return [=](fastnorm_error* error) {
    uint32_t absent = 0;
    std::vector<fastnorm_tensor> in, out;
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i] ? in.push_back(*inputs[i]) : void(absent |= 1u << i);
    for (const Filled* output : outputs) out.push_back(*output);
    in.shrink_to_fit(), out.shrink_to_fit();  // so that a sanitizer sees a read past them
    AttributeList list;
    for (const auto& attribute : attributes) {
      std::visit([&](const auto& value) { list.add(attribute.first, value); }, attribute.second);
    }
    const fastnorm_launch whole = list.launch(kernel, in, out, absent);
    return fastnorm_launch_kernel(&whole, error);
  };
}

// Launches it with each list cut short, with each attribute missing or of a wrong type, and whole.
void check(const std::string& kernel, const Tensors& inputs, const Tensors& outputs,
           const Attributes& attributes) {
  const Context context(kernel);
  Tensors fewer = inputs;
  fewer.erase(std::find_if(fewer.rbegin(), fewer.rend(), [](Filled* x) { return x; }).base() - 1,
              fewer.end());
  check_rejected(launch(kernel, fewer, outputs, attributes), "");
  check_rejected(launch(kernel, inputs, {outputs.begin(), outputs.end() - 1}, attributes), "");
  for (size_t i = 0; i < attributes.size(); ++i) {
    const std::string name = "`" + attributes[i].first + "`";
    Attributes spoiled = attributes;
    if (std::holds_alternative<Reals>(spoiled[i].second)) {
      spoiled[i].second = "1";
    } else {
      spoiled[i].second = Reals{1.5};
    }
    check_rejected(launch(kernel, inputs, outputs, spoiled), name);
    spoiled.erase(spoiled.begin() + i);
    check_rejected(launch(kernel, inputs, outputs, spoiled), name);
  }
  CHECK(launch(kernel, inputs, outputs, Attributes{{"unknown", "ignored"}} + attributes)(nullptr) ==
        FASTNORM_OK);
}

Attributes activation(const char* name, double parameter = 0, const std::string& prefix = "",
                      const Reals& slopes = {0, 0}) {
  return {{prefix + "activation", name},
          {prefix + "parameter", Reals{parameter}},
          {prefix + "kink_slopes", slopes}};
}

Attributes prologue(const char* name = "linear", double parameter = 0) {
  return activation(name, parameter, "prologue_") + Attributes{{"prologue_epsilon", Reals{0}}};
}

Tensors after_a_prologue(Filled* x, const Tensors& others) {
  Tensors all(7);
  all[0] = x, all.insert(all.end(), others.begin(), others.end());
  return all;
}

const Attributes kNoEpsilon{{"epsilon", Reals{0}}}, kLastAxis{{"axis", Integers{-1}}};
const Attributes kPointwise{{"sizes", Integers{1, 1}},
                            {"strides", Integers{1, 1}},
                            {"dilations", Integers{1, 1}},
                            {"before", Integers{0, 0}},
                            {"after", Integers{0, 0}}};

ISA_TEST(the_norms_by_name) {
  Filled x({1, 2, 2, 3}, 2), y(x.sizes, 0), dx(x.sizes, 0), a({3}, 0), b({3}, 9), ones({3}, 1);
  check("moments", {&x}, {&a, &b}, kLastAxis);
  CHECK(a.all(2) && b.all(0));
  check("batch_norm", {&x, &ones, &ones, &ones, &ones}, {&y},
        kLastAxis + kNoEpsilon + activation("capped_relu", 1.5));
  CHECK(y.all(1.5));
  const Attributes frozen{{"batch_statistics", Integers{0}}, {"saved_output", Integers{0}}};
  check("batch_norm_backward", {&x, &ones, &ones, &ones, &ones, &x}, {&dx, &a, &b},
        kLastAxis + kNoEpsilon + frozen + activation("linear"));
  CHECK(dx.all(2) && a.all(8) && b.all(8));

  check("activate", {&x}, {&y}, activation("capped_relu", 1));
  check("activate_backward", {&y, &x}, {&dx}, activation("capped_relu", 1, "", {.25, .5}));
  CHECK(y.all(1) && dx.all(1));

  Filled statistics({4, 2}, 0);
  const Attributes rms = Attributes{{"groups", Integers{0}}, {"centered", Integers{0}}} +
                         kNoEpsilon + activation("relu");
  check("sample_norm", {&x, &ones, &ones, nullptr, nullptr}, {&y, &statistics}, rms);
  check("sample_norm_backward", {&x, &ones, &ones, nullptr, &statistics, &x, nullptr},
        {&dx, &a, &b}, rms);
  CHECK(y.all(2) && dx.all(0) && a.all(8) && b.all(8));
}

ISA_TEST(the_pools_by_name) {
  Filled x({1, 2, 2, 3}, 2), y(x.sizes, 0), dx(x.sizes, 0), each({1, 3}, 0), dgate(each.sizes, 0);
  check("pool", after_a_prologue(&x, {}), {&y}, prologue() + kPointwise);
  check("pool_backward", {&y, nullptr, &x}, {&dx}, kPointwise);
  CHECK(y.all(2) && dx.all(4));
  check("mean", after_a_prologue(&x, {}), {&each}, prologue("capped_relu", 1.5));
  check("mean_backward", {&each, &x}, {&dx}, {});
  check("gate", after_a_prologue(&x, {&each}), {&y}, prologue());
  CHECK(each.all(1.5) && dx.all(2.375) && y.all(3));
  check("gate_backward", after_a_prologue(&x, {&each, &y}), {&dx, &dgate}, prologue());
  CHECK(dx.all(4.5) && dgate.all(24));
}

ISA_TEST(the_convolutions_by_name) {
  for (const std::string layout : {"plain", "depthwise", "transposed", "matrix"}) {
    const int terms = layout == "depthwise" ? 1 : 3;
    Filled x({1, 2, 2, 3}, 4), y(x.sizes, 0), dx(x.sizes, 0);
    Filled weights(layout == "matrix" ? Shape{3, 3} : Shape{1, 1, 3, terms}, 1);
    const Attributes conv = kPointwise + Attributes{{"layout", layout}, {"tile", ""}},
                     capped = prologue("capped_relu", 2);
    Tensors inputs = after_a_prologue(&x, {&weights});
    inputs.resize(14);
    check("conv", inputs, {&y}, conv + capped + kNoEpsilon + activation("capped_relu", 5));
    check("conv_input_gradient", {&y, &weights, nullptr}, {&dx}, conv);
    check("conv_weight_gradient", after_a_prologue(&x, {&y}), {&weights}, conv + capped);
    const int value = std::min(2 * terms, 5);
    CHECK(y.all(value) && dx.all(value * terms) && weights.all(8 * value));
  }
}

ISA_TEST(the_optimizer_by_name) {
  Filled weights({2, 3}, 48), state(weights.sizes, 0), gradient(weights.sizes, 8), scalars({7}, 1);
  check("update", {&scalars, &gradient}, {&weights, &state},
        {{"rule", "momentum"}, {"clipping", "none"}, {"decays", Integers{0}}});
  CHECK(weights.all(40) && state.all(-8));
  check("average", {&scalars}, {&weights, &state}, {});
  CHECK(weights.all(-8));
}

// The first attribute of a name is the one that counts.
TEST(an_attribute_is_checked_and_may_be_integers_for_floats) {
  Filled x({1, 2, 2, 3}, 2), y(x.sizes, 0), a({3}, 0), weights({1, 1, 3, 3}, 1);
  const auto activate = [&](const Attributes& changes) {
    return launch("activate", {&x}, {&y}, changes + activation("capped_relu"));
  };
  CHECK(activate({{"parameter", Integers{1}}})(nullptr) == FASTNORM_OK && y.all(1));
  check_rejected(activate({{"kink_slopes", Reals{1}}}),
                 "`kink_slopes` of `activate` to be 2 floats. Received: 1 float");
  check_rejected(activate({{"parameter", Integers{}}}), "1 float. Received: 0 integers");
  check_rejected(launch("moments", {&x}, {&a, &a}, {{"axis", Integers{int64_t{1} << 32}}}),
                 "4294967296");

  const auto convolve = [&](const Attributes& changes) {
    return launch("conv_input_gradient", {&x, &weights, nullptr}, {&y},
                  changes + kPointwise + Attributes{{"layout", "plain"}, {"tile", ""}});
  };
  check_rejected(convolve({{"layout", "sparse"}}), "sparse");
  check_rejected(convolve({{"tile", "abacus"}}), "abacus");
  check_rejected(convolve({{"after", Integers{0}}}), "`after`");
  check_rejected(convolve({{"sizes", Integers(4, 1)}}), "at most 3");
  check_rejected(launch("move_statistics", {}, {}, {}), "No kernel is named 'move_statistics'");
}

TEST(dropout_and_attention_by_name) {
  Filled x({1, 2, 1, 4}, 2), y(x.sizes, 0), dk(x.sizes, 1), dv(x.sizes, 0), bits({1}, 0),
      scores({1, 1, 2, 2}, 1);
  bits.dtype = FASTNORM_UINT8, *static_cast<uint8_t*>(bits.data) = 0xff;
  const Attributes noise{{"generator", "bits"}, {"rate", Reals{0.5}}, {"keep", Reals{0.5}}};
  check("dropout", after_a_prologue(&x, {&bits, &x}), {&y}, prologue() + noise);
  CHECK(y.all(6));
  check("dropout_backward", {&x, &bits}, {&y}, noise);
  CHECK(y.all(4));

  const Attributes own = noise + Attributes{{"scale", Reals{1}},
                                            {"fill", Reals{-1e9}},
                                            {"causal", Integers{0}},
                                            {"zeroes_unseen", Integers{0}}};
  Tensors inputs{&x, &x, &x, nullptr, &bits, nullptr, nullptr, nullptr, nullptr};
  check("attention", inputs, {&y}, own);
  CHECK(y.all(4));
  inputs.push_back(&x);
  check("attention_backward", inputs, {&y, &dk, &dv}, own);
  CHECK(y.all(0) && dk.all(0) && dv.all(4));
  check("attention_score_gradient", inputs, {&scores}, own);
  CHECK(scores.all(0));
}

TEST(the_head_by_name) {
  Filled x({1, 3}, 1), weights({3, 1}, 1), labels({1}, 0), factors({1}, 1), pairs({1, 2}, 1),
      copy({1}, 0);
  Filled dx(x.sizes, 1), dweights(weights.sizes, 1);
  const Attributes own{
      {"transposed", Integers{0}}, {"skips_other_labels", Integers{0}}, {"bounds", Reals{0, 9}}};
  check("head", {&x, &weights, nullptr, &labels, &factors}, {&pairs, &copy, &dx},
        own + Attributes{{"guesses", Integers{1, 0, 0}}});
  CHECK(pairs.all(0) && copy.all(1) && dx.all(0));
  check("head_input_gradient", {&x, &weights, nullptr, &labels, &pairs, &copy, &x}, {&dx}, own);
  check("head_weight_gradient", {&x, &weights, nullptr, &labels, &pairs, &copy, nullptr, nullptr},
        {&dweights}, own);
  CHECK(dweights.all(0));
}

}  // namespace
}  // namespace fastnorm::testing
