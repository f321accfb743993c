// A depthwise convolution's inner loops, over one strip. table.h gives their formulas.
#pragma once

#include "conv/table.h"
#include "fusion/clamp_loops.h"

namespace fastnorm {
namespace {

// The hardware prefetcher loses track of pixels taken side by side, so this fetches the next ones
// in memory order.
template <int Pixels>
FASTNORM_INLINE void fetch_next(const Strip& s, const float* target, int64_t from, int64_t to,
                                int channel) {
  constexpr int kLine = 16, kAhead = 256;
  const int64_t sources = s.source_pixels, targets = s.target_pixels;
  from += Pixels * (s.source_step + channel * sources) + kAhead;
  to += Pixels * (s.target_step + channel * targets) + kAhead;
  for (int i = 0; i < Pixels * kLanes * sources; i += kLine) fetch(s.unread, from + i);
  for (int i = 0; i < Pixels * kLanes * targets; i += kLine) fetch(target, to + i);
}

// Pixels side by side share each load of a weight, and hide the latency of each other's sums.
template <int Pixels>
FASTNORM_INLINE void weigh_pixels(const Strip s, int first, const float* source,
                                  const float* weights, const Clamp clamp, float* target) {
  const int64_t from = first * s.source_step, to = first * s.target_step;
  for_each_vector(s.channels, [&](int c, int n) FASTNORM_LAMBDA {
    fetch_next<Pixels>(s, target, from, to, c);
    Vec sums[Pixels] = {};
    for (int t = 0; t < s.count; ++t) {
      const Vec weight = load(weights + s.taps[t].weight + c, n);
      const float* x = source + (from + s.taps[t].source + c);
#pragma GCC unroll 8
      for (int p = 0; p < Pixels; ++p) {
        sums[p] = mul_add(load(x + p * s.source_step, n), weight, sums[p]);
      }
    }
    if (clamp) apply(clamp, sums, c, n, to + c, s.target_step);
#pragma GCC unroll 8
    for (int p = 0; p < Pixels; ++p) store(target + (to + p * s.target_step + c), sums[p], n);
  });
}

void weigh_taps(const Strip& strip, const float* source, const float* weights, const Clamp& clamp,
                float* target) {
  int p = 0;
  const auto take = [&](auto count) FASTNORM_LAMBDA {
    for (; p + count.kValue <= strip.pixels; p += count.kValue)
      weigh_pixels<count.kValue>(strip, p, source, weights, clamp, target);
  };
  take(Constant<6>{}), take(Constant<4>{}), take(Constant<2>{}), take(Constant<1>{});
}

// The pixels' gradients stay in registers while the taps go by.
template <int Pixels>
FASTNORM_INLINE void correlate_pixels(const Strip s, int first, const float* source,
                                      const float* target, float* sums) {
  const int64_t from = first * s.source_step, to = first * s.target_step;
  for_each_vector(s.channels, [&](int c, int n) FASTNORM_LAMBDA {
    fetch_next<Pixels>(s, target, from, to, c);
    Vec dy[Pixels];
#pragma GCC unroll 8
    for (int p = 0; p < Pixels; ++p) dy[p] = load(target + (to + p * s.target_step + c), n);
    for (int t = 0; t < s.count; ++t) {
      const float* x = source + (from + s.taps[t].source + c);
      Vec sum = load(x, n) * dy[0];
#pragma GCC unroll 8
      for (int p = 1; p < Pixels; ++p) sum = mul_add(load(x + p * s.source_step, n), dy[p], sum);
      float* total = sums + s.taps[t].weight + c;
      store(total, load(total, n) + sum, n);
    }
  });
}

void correlate_taps(const Strip& strip, const float* source, const float* target, float* sums) {
  int p = 0;
  for (; p + 4 <= strip.pixels; p += 4) correlate_pixels<4>(strip, p, source, target, sums);
  if (p + 2 <= strip.pixels) correlate_pixels<2>(strip, p, source, target, sums), p += 2;
  if (p < strip.pixels) correlate_pixels<1>(strip, p, source, target, sums);
}

}  // namespace
}  // namespace fastnorm
