// Bounds are a few float ulps of the terms that make up a result, plus its format's rounding.
#include <thread>

#include "core/thread_pool.h"
#include "norm_case.h"

namespace fastnorm::testing {
namespace {

// Each has many tasks: joined short rows, several groups of columns, short and long planes.
constexpr Extent kLarge[] = {{23003, 3, 1}, {261, 1043, 1}, {301, 9, 25}, {3, 2, 12001}};

void check_moments(Extent extent, Format format, Tensor& x) {
  const Moments actual = moments_of(extent, format, x);
  const double count = static_cast<double>(extent.per_channel());
  std::vector<double> mean(extent.channels), variance(extent.channels);
  for (int64_t i = 0; i < extent.size(); ++i) mean[channel_of(extent, i)] += x[i];
  for (double& sum : mean) sum /= count;
  for (int64_t i = 0; i < extent.size(); ++i) {
    const double d = x[i] - mean[channel_of(extent, i)];
    variance[channel_of(extent, i)] += d * d / count;
  }
  for (int64_t c = 0; c < extent.channels; ++c) {
    CHECK_NEAR(actual.mean[c], mean[c], kUlp * (std::abs(mean[c]) + std::sqrt(variance[c])));
    CHECK_NEAR(actual.variance[c], variance[c], 2 * kUlp * variance[c]);
  }
}

void check_forward(NormCase& test) {
  const Tensor y = test.forward();
  for (int64_t i = 0; i < test.extent.size(); ++i) {
    const double z = test.z(i), expected = test.activation.value(z);
    CHECK_NEAR(y[i], expected, 4 * kUlp * (std::abs(z) + 2) + test.format.rounding(expected));
  }
}

void check_backward(NormCase& test, bool batch_statistics) {
  const Extent extent = test.extent;
  const Gradients actual = test.backward(batch_statistics);
  struct Channel {
    double dbeta, dgamma, error;
  };
  std::vector<Channel> sums(extent.channels);
  std::vector<double> g(extent.size()), unit(extent.size());
  for (int64_t i = 0; i < extent.size(); ++i) {
    g[i] = test.dy[i] * test.activation.slope(test.z(i));
    unit[i] = test.unit(i);
    Channel& sum = sums[channel_of(extent, i)];
    sum.dbeta += g[i];
    sum.dgamma += g[i] * unit[i];
    sum.error += 4 * kUlp * std::abs(test.dy[i]) * (1 + std::abs(unit[i]));
  }
  for (int64_t c = 0; c < extent.channels; ++c) {
    CHECK_NEAR(actual.dbeta[c], sums[c].dbeta, sums[c].error);
    CHECK_NEAR(actual.dgamma[c], sums[c].dgamma, sums[c].error);
  }
  const double share = batch_statistics ? 1 / static_cast<double>(extent.per_channel()) : 0;
  for (int64_t i = 0; i < extent.size(); ++i) {
    const int64_t c = channel_of(extent, i);
    double error = 8 * kUlp * std::abs(test.dy[i]);
    if (test.shortcut != Shortcut::kNone) {
      error += test.format.rounding(g[i]);  // dx is computed from the stored g
      CHECK_NEAR(actual.dresidual[i], g[i], error);
    }
    error += share * sums[c].error * (1 + std::abs(unit[i]));
    const double scale = test.gamma[c] * test.inverse(c);
    const double dx = scale * (g[i] - share * (sums[c].dbeta + unit[i] * sums[c].dgamma));
    error *= std::abs(scale);
    CHECK_NEAR(actual.dx[i], dx, error + test.format.rounding(std::abs(dx) + error));
  }
}

void check(NormCase test) {
  const Context context(test.name());
  check_moments(test.extent, test.format, test.x);
  check_forward(test);
  check_backward(test, true);
  check_backward(test, false);
}

ISA_TEST(norm_with_every_format_activation_and_shortcut) {
  for (Extent extent : {Extent{7, 83, 1}, Extent{3, 2, 77}}) {
    for (Format format : kFormats) {
      for (const Activation& activation : kActivations) {
        check({extent, format, activation, Shortcut::kNone});
        check({extent, format, activation, Shortcut::kResidual});
        if (activation.slope_from_output) check({extent, format, activation, Shortcut::kOutput});
      }
    }
  }
}

ISA_TEST(norm_with_every_tail_length) {
  for (Format format : kFormats) {
    for (int64_t n = 1; n <= 64 + kMaxLanes + 1; ++n) {
      const Shortcut shortcut = static_cast<Shortcut>(n % 3);
      check({{5, n, 1}, format, kRelu, shortcut});
      check({{2, 3, n}, format, kRelu, shortcut});
    }
  }
}

ISA_TEST(norm_at_the_edges_of_tiles) {
  for (int64_t rows : {1, 2, 127, 128, 129}) {
    check({{rows, 65, 1}, kFloat32, kRelu, Shortcut::kNone});
  }
  for (int64_t channels : {1, kMaxTileWidth - 1, kMaxTileWidth, kMaxTileWidth + 1}) {
    check({{1, channels, 1}, kFloat32, kLinear, Shortcut::kNone});
    check({{3, channels, 1}, kFloat16, kRelu, Shortcut::kResidual});
  }
}

ISA_TEST(norm_of_many_tasks) {
  set_thread_count(3);
  for (Extent extent : kLarge) check({extent, kFloat32, kRelu, Shortcut::kResidual});
}

// Outputs of 2^21 floats or more, in aligned rows, are stored past the cache.
ISA_TEST(norm_with_streaming_stores) {
  check({{43691, 48, 1}, kFloat32, kRelu, Shortcut::kResidual});
  check({{2017, 1040, 1}, kFloat32, kRelu, Shortcut::kNone});
}

ISA_TEST(moments_survive_a_large_mean_and_an_outlier) {
  for (Extent extent : {Extent{2048, 19, 1}, Extent{2, 3, 1024}}) {
    const Context context(describe(extent, kFloat32));
    Tensor outlier(kFloat32, uniform(extent.size(), -2, 2, 1));
    outlier.set(0, 1e4);
    check_moments(extent, kFloat32, outlier);
    Tensor far(kFloat32, uniform(extent.size(), 1e4 - 2, 1e4 + 2, 1));
    check_moments(extent, kFloat32, far);
  }
}

ISA_TEST(activations_of_extreme_values) {
  const Floats values = {-1e30f, -200, -88.5, -87, -20, 0, 20, 87, 88.5, 200, 1e30f, kNan};
  const int64_t size = static_cast<int64_t>(values.size());
  for (const Activation& activation : kActivations) {
    NormCase test({size, 1, 1}, kFloat32, activation, Shortcut::kResidual);
    const Context context(test.name());
    test.gamma[0] = test.beta[0] = 0;
    test.residual = Tensor(kFloat32, values);
    const Tensor y = test.forward(), g = test.backward(false).dresidual;
    for (int64_t i = 0; i < size - 1; ++i) {
      const double expected = activation.value(values[i]);
      CHECK_NEAR(y[i], expected, 4 * kUlp * std::abs(expected) + 1e-30);
      CHECK_NEAR(g[i], test.dy[i] * activation.slope_at(values[i]), 8 * kUlp);
    }
    CHECK(std::isnan(y[size - 1]));
  }
}

ISA_TEST(results_may_overwrite_operands) {
  set_thread_count(3);
  for (Extent extent : {Extent{7, 83, 1}, Extent{3, 2, 77}, kLarge[0]}) {
    for (Format format : {kFloat32, kBFloat16}) {
      for (Shortcut shortcut : {Shortcut::kNone, Shortcut::kResidual, Shortcut::kOutput}) {
        NormCase test(extent, format, kActivations[3], shortcut);
        const Context context(test.name());
        for (bool batch_statistics : {true, false}) {
          const Gradients apart = test.backward(batch_statistics);
          CHECK(test.backward(batch_statistics, &Gradients::dx) == apart);
          if (shortcut == Shortcut::kNone) continue;
          CHECK(test.backward(batch_statistics, &Gradients::dresidual) == apart);
        }
        const Tensor y = test.forward();
        for (Tensor NormCase::* operand : {&NormCase::x, &NormCase::residual}) {
          NormCase copy = test;
          normalize(copy.norm(), (copy.*operand).data());
          CHECK(copy.*operand == y);
        }
      }
    }
  }
}

// A function that tells whether every pass still gives the bits that it gives now.
auto repeats(NormCase& test) {
  return [&test, y = test.forward(), gradients = test.backward(true)] {
    const Moments moments = moments_of(test.extent, test.format, test.x);
    return same_bits(moments.mean, test.moments.mean) &&
           same_bits(moments.variance, test.moments.variance) && test.forward() == y &&
           test.backward(true) == gradients;
  };
}

ISA_TEST(norm_gives_the_same_bits_on_any_thread_count) {
  for (Extent extent : kLarge) {
    set_thread_count(1);
    NormCase test(extent, kFloat32, kRelu, Shortcut::kResidual);
    const Context context(test.name());
    const auto same = repeats(test);
    for (int threads : {2, 3, 8}) {
      set_thread_count(threads);
      CHECK(same());
    }
  }
}

TEST(norms_may_run_at_once) {
  NormCase test(kLarge[0], kFloat32, kRelu, Shortcut::kNone);
  const auto same = repeats(test);
  set_thread_count(3);
  bool results[4] = {};
  std::vector<std::thread> callers;
  for (bool& result : results) callers.emplace_back([&same, out = &result] { *out = same(); });
  for (std::thread& caller : callers) caller.join();
  for (bool result : results) CHECK(result);
}

ISA_TEST(a_bad_value_stays_in_its_channel) {
  for (Extent extent : {Extent{9, 5, 1}, Extent{2, 5, 40}}) {
    for (float bad : {kInfinity, kNan}) {
      NormCase test(extent, kFloat32, kLinear, Shortcut::kNone);
      const Context context(test.name());
      const Tensor clean = test.forward(), fixed_dx = test.backward(false).dx;
      const int64_t at = 2 * extent.inner;
      test.x.set(at, bad);
      CHECK(test.backward(false).dx == fixed_dx);
      test.moments = moments_of(extent, kFloat32, test.x);
      const Tensor y = test.forward();
      for (int64_t i = 0; i < extent.size(); ++i) {
        CHECK(channel_of(extent, i) == 2 ? std::isnan(y[i]) : y[i] == clean[i]);
      }
    }
  }
}

TEST(an_empty_batch_has_no_moments_and_zero_gradients) {
  for (Extent extent : {Extent{0, 3, 1}, Extent{2, 3, 0}}) {
    NormCase test(extent, kFloat32, kRelu, Shortcut::kNone);
    test.forward();
    const Gradients gradients = test.backward(true);
    for (int c = 0; c < 3; ++c) {
      CHECK(std::isnan(test.moments.mean[c]) && std::isnan(test.moments.variance[c]));
      CHECK(gradients.dgamma[c] == 0 && gradients.dbeta[c] == 0);
    }
  }
}

TEST(moving_statistics_skip_channels_that_are_not_finite) {
  const Floats mean = {8, kNan, 8, kInfinity}, variance = {12, 12, kInfinity, 12};
  Floats moving_mean(4, 4), moving_variance(4, 8);
  update_moving(4, mean.data(), variance.data(), 0.75, 0.25, moving_mean.data(),
                moving_variance.data());
  CHECK(same_bits(moving_mean, {5, 4, 4, 4}));
  CHECK(same_bits(moving_variance, {9, 8, 8, 8}));
}

}  // namespace
}  // namespace fastnorm::testing
