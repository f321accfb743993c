#include "core/thread_pool.h"
#include "norm/samples.h"
#include "norm_case.h"

namespace fastnorm::testing {
namespace {

struct Shape {
  int64_t samples, rows;  // of each sample, which has one unless there are groups
  int width, groups;
};

// The bits of `options` choose an addend, a residual, a skip, and an RMS norm.
// Returns the gradients of gamma and beta.
Floats check(Shape s, Format format, const Activation& activation, int options, float level = 1) {
  const int64_t size = s.samples * s.rows * s.width, groups = std::max(s.groups, 1);
  const Context context(describe({s.samples * s.rows, s.width, groups}, format) + " " +
                        activation.name + " " + std::to_string(options));
  const bool centered = s.groups || !(options & 8);
  Tensor x(format, uniform(size, level - 2, level + 2, 1)), addend(format, uniform(size, -1, 1, 2));
  Tensor residual(format, uniform(size, -1, 1, 3)), skip(format, uniform(size, -1, 1, 4));
  Tensor dy(format, uniform(size, -1, 2, 5)), y(format, size), sum = y, dx = y, dresidual = y;
  const Floats gamma = uniform(s.width, -2, 2, 6), beta = uniform(s.width, -1, 1, 7);
  Floats statistics(2 * s.samples * groups, kNan), dgamma(s.width, kNan), dbeta = dgamma;
  const auto optional = [&](int bit, Tensor& t) { return options & bit ? t.data() : nullptr; };
  SampleNorm norm{{x.data(), optional(2, residual), gamma.data(), beta.data(), statistics.data(),
                   s.width, centered, .1f, activation.given()},
                  s.samples * s.rows,
                  s.samples,
                  s.groups,
                  format.dtype};
  normalize_samples(norm, {optional(1, addend), optional(1, sum), y.data()});
  for (int64_t i = 0; options & 1 && i < size; ++i) {
    CHECK_NEAR(sum[i], x[i] + addend[i], format.rounding(x[i] + addend[i]));
  }
  if (options & 1) x = sum;
  norm.own.x = x.data();

  // The mean of `value` over each group.
  const auto group_of = [&](int64_t i) {
    return i / s.width / s.rows * groups + i % s.width * groups / s.width;
  };
  const auto means = [&](auto value) {
    std::vector<double> found(s.samples * groups);
    for (int64_t i = 0; i < size; ++i) found[group_of(i)] += value(i) * groups / s.rows / s.width;
    return [found, &group_of](int64_t i) { return found[group_of(i)]; };
  };
  const auto mean = means([&](int64_t i) { return centered ? x[i] : 0; });
  const auto variance = means([&](int64_t i) { return std::pow(x[i] - mean(i), 2); });
  const auto inverse = [&](int64_t i) { return 1 / std::sqrt(variance(i) + .1); };
  const auto unit = [&](int64_t i) { return (x[i] - mean(i)) * inverse(i); };
  const auto z = [&](int64_t i) {
    return unit(i) * gamma[i % s.width] + beta[i % s.width] + (options & 2 ? residual[i] : 0);
  };
  // A float holds the mean only so well.
  const double bound = 16 * kUlp * (2 + level);
  for (int64_t i = 0; i < size; ++i) {
    CHECK_NEAR(y[i], activation.value(z(i)), bound + format.rounding(y[i]));
    for (double kink : activation.kinks) {
      if (std::abs(z(i) - kink) < 0.01) dy.set(i, 0);
    }
  }

  normalize_samples_backward(norm,
                             {dy.data(), optional(4, skip), dx.data(), optional(2, dresidual)},
                             dgamma.data(), dbeta.data());
  const auto dz = [&](int64_t i) { return dy[i] * activation.slope(z(i)); };
  const auto offset = means([&](int64_t i) { return centered ? dz(i) * gamma[i % s.width] : 0; });
  const auto slope = means([&](int64_t i) { return dz(i) * gamma[i % s.width] * unit(i); });
  std::vector<double> sums(2 * s.width);
  for (int64_t i = 0; i < size; ++i) {
    const double own = inverse(i) * (dz(i) * gamma[i % s.width] - offset(i) - unit(i) * slope(i));
    // A group norm stores dz and its own dx before it goes on with them.
    const double rounding =
        format.rounding(dx[i]) + format.rounding(own) + format.rounding(2 * dz(i) * inverse(i));
    CHECK_NEAR(dx[i], own + (options & 4 ? skip[i] : 0), 4 * bound + rounding);
    if (options & 2) CHECK_NEAR(dresidual[i], dz(i), bound + format.rounding(dz(i)));
    sums[i % s.width] += dz(i) * unit(i), sums[s.width + i % s.width] += dz(i);
  }
  dgamma.insert(dgamma.end(), dbeta.begin(), dbeta.end());
  for (size_t j = 0; j < sums.size(); ++j)
    CHECK_NEAR(dgamma[j], sums[j], bound * s.samples * s.rows);
  return dgamma;
}

ISA_TEST(sample_norms_on_every_tail_activation_and_format) {
  int trial = 0;
  for (Format format : kFormats) {
    for (const Activation& activation : kActivations) {
      for (int repeat = 0; repeat < 5; ++repeat, ++trial) {
        const int width = 1 + trial % (2 * kMaxLanes + 1), groups = 1 + trial % 3;
        check({trial % 4, 1, width, 0}, format, activation, trial % 16);
        check({trial % 3, 1 + trial % 7, width * groups, groups}, format, activation, trial % 8);
      }
    }
  }
}

ISA_TEST(sample_norms_at_a_large_mean) {
  check({3, 1, 100, 0}, kFloat32, kLinear, 0, 1e4);
  check({2, 30, 12, 3}, kFloat32, kLinear, 0, 1e4);
}

ISA_TEST(sample_norms_give_the_same_bits_on_any_thread_count) {
  for (const Shape& shape : {Shape{2001, 1, 35, 0}, Shape{2, 2000, 34, 2}}) {
    set_thread_count(1);
    const Floats alone = check(shape, kFloat32, kRelu, 7);
    set_thread_count(5);
    CHECK(same_bits(alone, check(shape, kFloat32, kRelu, 7)));
  }
}

}  // namespace
}  // namespace fastnorm::testing
