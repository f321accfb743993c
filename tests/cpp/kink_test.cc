// Exactly at a kink, each backward pass takes the slope that it was given.
#include "norm/samples.h"
#include "norm_case.h"

namespace fastnorm::testing {
namespace {

constexpr int kWidth = 2 * kMaxLanes + 3;

// Every kink, and a neighbour on each side, in whole vectors and in a tail.
Tensor around_the_kinks(Format format) {
  constexpr float kKinks[] = {0, -0.f, 1.5, -3, 3};
  Floats values(kWidth);
  for (int i = 0; i < kWidth; ++i) {
    values[i] = kKinks[i % 5];
    const double ulp = format.ulp() * (std::abs(values[i]) < 2 ? 1 : 2);
    if (i % 3) values[i] += static_cast<float>(i % 3 == 1 ? ulp : -ulp);
  }
  return {format, values};
}

// With a gamma and a beta of zero, z is the residual.
NormCase case_of(Format format, const Activation& activation, Shortcut shortcut) {
  NormCase test({1, kWidth, 1}, format, activation, shortcut);
  test.gamma = test.beta = Floats(kWidth, 0);
  test.residual = around_the_kinks(format);
  test.dy = Tensor(format, Floats(kWidth, 2));
  return test;
}

void check_slopes(const NormCase& test, const Tensor& dz) {
  for (int i = 0; i < kWidth; ++i) {
    const double z = test.residual[i];
    const Context context(test.name() + " at " + std::to_string(z));
    const double expected = 2 * test.activation.slope_at(z);
    CHECK_NEAR(dz[i], expected, 8 * kUlp + test.format.rounding(expected));
  }
}

ISA_TEST(batch_norms_and_activations_at_the_kinks) {
  for (Format format : kFormats) {
    for (const Activation& activation : kActivations) {
      NormCase test = case_of(format, activation, Shortcut::kResidual);
      check_slopes(test, test.backward(true).dresidual);

      Tensor dx(format, kWidth);
      normalize_backward(
          activation_alone(kWidth, format.dtype, test.residual.data(), activation.given()),
          {test.dy.data(), nullptr, false, dx.data(), nullptr, nullptr, nullptr});
      check_slopes(test, dx);

      if (!activation.slope_from_output) continue;
      test.shortcut = Shortcut::kOutput;
      check_slopes(test, test.backward(true).dresidual);
    }
  }
}

ISA_TEST(sample_norms_at_the_kinks) {
  for (const int groups : {0, 5}) {
    for (const Activation& activation : kActivations) {
      NormCase test = case_of(kFloat32, activation, Shortcut::kResidual);
      Floats statistics(2 * std::max(groups, 1)), dgamma(kWidth), dbeta(kWidth);
      const SampleNorm norm{
          {test.x.data(), test.residual.data(), test.gamma.data(), test.beta.data(),
           statistics.data(), kWidth, true, .1f, activation.given()},
          1,
          1,
          groups,
          DType::kFloat32};
      Tensor y(kFloat32, kWidth), dx = y, dz = y;
      normalize_samples(norm, {nullptr, nullptr, y.data()});
      normalize_samples_backward(norm, {test.dy.data(), nullptr, dx.data(), dz.data()},
                                 dgamma.data(), dbeta.data());
      check_slopes(test, dz);
    }
  }
}

ISA_TEST(a_flat_part_stops_an_infinite_gradient) {
  for (const Activation& activation : kActivations) {
    if (std::string(activation.name) != "capped_relu") continue;
    const Shortcut shortcut =
        activation.slope_from_output ? Shortcut::kOutput : Shortcut::kResidual;
    NormCase test = case_of(kFloat32, activation, shortcut);
    test.dy = Tensor(kFloat32, Floats(kWidth, kInfinity));
    const Tensor dz = test.backward(false).dresidual;
    for (int i = 0; i < kWidth; ++i)
      CHECK(dz[i] == (activation.slope_at(test.residual[i]) ? kInfinity : 0));
  }
}

}  // namespace
}  // namespace fastnorm::testing
