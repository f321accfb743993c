// Applies a Clamp inside another kernel's loop. It rounds as the elementwise loop does.
#pragma once

#include "core/simd.h"
#include "fusion/clamp.h"

namespace fastnorm {
namespace {

// Each sum holds `n` channels from `channel` on. Pixel i's residual is at `element + i * stride`.
template <int Pixels>
FASTNORM_INLINE void apply(const Clamp& c, Vec (&sums)[Pixels], int channel, int n, int64_t element,
                           int64_t stride) {
  const Vec mean = load(c.mean + channel), scale = load(c.scale + channel);
  const Vec offset = load(c.offset + channel);
#pragma GCC unroll 12
  for (Vec& sum : sums) sum = mul_add(sum - mean, scale, offset);
  if (c.residual) {
#pragma GCC unroll 12
    for (int i = 0; i < Pixels; ++i) sums[i] += load(c.residual + element + i * stride, n);
  }
  const Vec low = splat(c.low), high = splat(c.high);
#pragma GCC unroll 12
  for (Vec& sum : sums) sum = at_most(at_least(sum, low), high);
}

}  // namespace
}  // namespace fastnorm
