// The softmax of attention and of the vocabulary's head. table.h gives the formulas.
#pragma once

#include "attention/table.h"
#include "core/simd.h"

namespace fastnorm {
namespace {

FASTNORM_INLINE Vec where_seen(const ScoreRow& row, int i, Vec seen, Vec unseen) {
  return !row.seen ? seen : load_bytes(row.seen + i) != 0 ? seen : unseen;
}

// What dropout and the mask leave of a weight, or of its gradient.
FASTNORM_INLINE Vec kept(const ScoreRow& row, int i, Vec v) {
  if (row.factors) v *= load(row.factors + i);
  return row.zeroes_unseen ? where_seen(row, i, v, Vec{}) : v;
}

// The lanes past the end get minus infinity, so that the later loops needn't know of them.
float prepare_scores(const ScoreRow& given) {
  const ScoreRow row = given;
  const Vec nothing = splat(-__builtin_inff());
  Vec most = nothing, lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for_each_vector(row.count, [&](int i, int n) FASTNORM_LAMBDA {
    Vec v = load(row.scores + i) * row.scale;
    if (row.bias) v += load(row.bias + i, n);
    v = where_seen(row, i, v, splat(row.fill));
    if (n < kLanes) v = lanes < splat(n) ? v : nothing;
    store(row.scores + i, v);
    most = at_least(most, v);
  });
  float largest = most[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = most[lane] > largest ? most[lane] : largest;
  return largest;
}

float exponentiate(const ScoreRow& given, float shift) {
  const ScoreRow row = given;
  Wide total{};
  for (int i = 0; i < row.count;) {
    Vec sum{};  // a long sum in float would drift
    for (const int end = i + 32 * kLanes; i < end && i < row.count; i += kLanes) {
      const Vec e = exp(load(row.scores + i) - shift);
      store(row.scores + i, e);
      sum += e;
    }
    total += low_half(sum) + high_half(sum);
  }
  return static_cast<float>(sum_lanes(total));
}

void normalize(const ScoreRow& given, float inverse_sum) {
  const ScoreRow row = given;
  for (int i = 0; i < row.count; i += kLanes)
    store(row.scores + i, kept(row, i, load(row.scores + i) * inverse_sum));
}

// p * (g - sum(p * g)), where g is the gradient of the probabilities p.
void softmax_backward(const ScoreRow& given, float inverse_sum, float factor, float* gradient) {
  const ScoreRow row = given;
  Vec sum{};
  for (int i = 0; i < row.count; i += kLanes) {
    const Vec e = load(row.scores + i), g = e == 0 ? Vec{} : kept(row, i, load(gradient + i));
    store(gradient + i, g);
    sum = mul_add(e, g, sum);
  }
  const float mean = static_cast<float>(sum_lanes(low_half(sum) + high_half(sum)) * inverse_sum);
  for (int i = 0; i < row.count; i += kLanes) {
    const Vec p = load(row.scores + i) * inverse_sum;
    store(gradient + i, where_seen(row, i, p * (load(gradient + i) - mean) * factor, Vec{}));
    store(row.scores + i, kept(row, i, p));
  }
}

constexpr SoftmaxLoops kSoftmaxLoops = {prepare_scores, exponentiate, normalize, softmax_backward};

}  // namespace
}  // namespace fastnorm
