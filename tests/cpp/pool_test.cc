#include "pool/pool.h"

#include "core/thread_pool.h"
#include "fusion_case.h"

namespace fastnorm::testing {
namespace {

struct Term {
  int64_t input;  // or -1 for a zero
  int tap;
};

std::vector<Term> terms_of(const Pool& pool, int64_t pixel) {
  const PoolAxis* axes[] = {&pool.columns, &pool.rows, &pool.planes};
  std::vector<Term> terms;
  int taps = 1;
  for (const PoolAxis* axis : axes) taps *= axis->window.kernel;
  for (int tap = 0; tap < taps; ++tap) {
    int64_t output = pixel, position = tap, input = 0, step = 1;
    bool counts = true, exists = true;
    for (const PoolAxis* axis : axes) {
      const Window& w = axis->window;
      const int64_t at = output % w.outputs * w.stride - w.before + position % w.kernel;
      counts &= at >= -axis->zeros_before && at < w.inputs + axis->zeros_after;
      exists &= at >= 0 && at < w.inputs;
      input += at * step, step *= w.inputs, output /= w.outputs, position /= w.kernel;
    }
    if (counts) terms.push_back({exists ? output * step + input : -1, tap});
  }
  return terms;
}

void check(const Pool& pool, bool is_max, int kind) {
  const Window &a = pool.planes.window, &b = pool.rows.window, &c = pool.columns.window;
  const int64_t channels = pool.channels, outputs = pool.images * a.outputs * b.outputs * c.outputs;
  const FusionCase fusion(pool.images, a.inputs * b.inputs * c.inputs, channels, kind);
  const Floats raw = uniform(fusion.residual.size(), -1, 1, 1), x = fusion.made(raw);
  const Floats dy = uniform(outputs * channels, -1, 1, 2);
  Floats y(dy.size(), kNan), dx(x.size(), kNan);
  std::vector<uint8_t, Fenced<uint8_t>> choices(y.size());
  uint8_t* chosen = is_max ? choices.data() : nullptr;
  pool_forward(pool, fusion.source(raw), y.data(), chosen);
  pool_backward(pool, dy.data(), chosen, fusion.elementwise.residual, dx.data());

  Exact values(y.size()), gradients(dx.size());
  for (size_t i = 0; fusion.elementwise.residual && i < dx.size(); ++i)
    gradients.add(i, fusion.residual[i]);
  for (int64_t pixel = 0; pixel < outputs; ++pixel) {
    const std::vector<Term> all = terms_of(pool, pixel);
    for (int64_t k = 0, at = pixel * channels; k < channels; ++k, ++at) {
      const auto value = [&](Term t) { return t.input < 0 ? 0. : x[t.input * channels + k]; };
      const auto less = [&](Term s, Term t) { return value(s) < value(t); };
      const auto terms =
          is_max ? std::vector{*std::max_element(all.begin(), all.end(), less)} : all;
      CHECK(!is_max || choices[at] == terms[0].tap);
      for (const Term& term : terms) {
        values.add(at, value(term) / terms.size());
        if (term.input >= 0)
          gradients.add(term.input * channels + k, double{dy[at]} / terms.size());
      }
    }
  }
  values.check(y), gradients.check(dx);
}

ISA_TEST(pools_on_every_tail_and_random_windows) {
  std::minstd_rand engine(1);
  const auto upto = [&](int most) { return 1 + static_cast<int>(engine() % most); };
  const auto axis = [&] {
    const int kernel = upto(4), stride = upto(3), before = upto(3) - 1, after = upto(2) - 1;
    const int inputs = upto(6), outputs = (before + inputs + after - 1) / stride + 1;
    return PoolAxis{{inputs, outputs, kernel, stride, before + upto(kernel) - 1}, before, after};
  };
  set_thread_count(3);
  for (int trial = 0; trial < 140; ++trial) {
    const Context context("trial " + std::to_string(trial));
    const int channels = 1 + trial % (2 * kMaxLanes + 1);
    const PoolAxis planes = trial % 5 ? PoolAxis{} : axis(), rows = trial % 7 ? axis() : PoolAxis{};
    check({trial % 3, channels, planes, rows, axis()}, trial % 2, trial / 2 % 32);
  }
}

ISA_TEST(a_maximum_shows_a_nan_wherever_it_is) {
  for (int place = 0; place < 3; ++place) {
    Floats x{1, 3, 2}, y(1);
    uint8_t choice;
    x[place] = kNan;
    pool_forward({1, 1, {}, {}, {{3, 1, 3}}}, Source(x.data(), 1), y.data(), &choice);
    CHECK(std::isnan(y[0]) && choice == place);
  }
}

ISA_TEST(a_mean_shows_an_infinity_wherever_it_is) {
  for (int place = 0; place < 3; ++place) {
    Floats x{1, 3, 2}, mean(1);
    x[place] = -kInfinity;
    mean_forward({1, 3, 1}, Source(x.data(), 1), mean.data());
    CHECK(mean[0] == -kInfinity);
  }
}

// Returns the sums.
Floats check(const Images& images, int kind) {
  const int64_t channels = images.channels;
  const FusionCase fusion(images.count, images.pixels, channels, kind);
  const Floats raw = uniform(fusion.residual.size(), -1, 1, 1), x = fusion.made(raw);
  const Floats dy = uniform(x.size(), -1, 1, 2), gate = uniform(images.count * channels, -1, 1, 3);
  Floats mean(gate.size(), kNan), dgate = mean, spread(x.size(), kNan), dx = spread;
  mean_forward(images, fusion.source(raw), mean.data());
  mean_backward(images, gate.data(), fusion.elementwise.residual, spread.data());
  gate_backward(images, fusion.source(raw), gate.data(), dy.data(), dx.data(), dgate.data());

  Exact means(mean.size()), products(mean.size()), shares(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const int64_t own = i / channels / images.pixels * channels + i % channels;
    means.add(own, double{x[i]} / images.pixels);
    products.add(own, double{x[i]} * dy[i]);
    shares.add(i, double{gate[own]} / images.pixels);
    if (fusion.elementwise.residual) shares.add(i, fusion.residual[i]);
    CHECK(dx[i] == dy[i] * gate[own]);
  }
  means.check(mean), products.check(dgate), shares.check(spread);
  mean.insert(mean.end(), dgate.begin(), dgate.end());
  return mean;
}

ISA_TEST(means_and_gates_on_every_tail_and_any_thread_count) {
  for (int trial = 0; trial < 40; ++trial)
    check({trial % 4, 1 + trial * 5 % 23, 1 + trial}, trial % 32);
  for (const Images& images : {Images{2, 1500, 7}, Images{1, 70, 1030}, Images{300, 1, 77}}) {
    set_thread_count(1);
    const Floats alone = check(images, 17);
    set_thread_count(5);
    CHECK(same_bits(alone, check(images, 17)));
  }
}

}  // namespace
}  // namespace fastnorm::testing
