// The optimizer's inner loops, over one chunk. table.h gives their formulas.
#pragma once

#include "update/rules.h"
#include "update/table.h"

namespace fastnorm {
namespace {

// The loops below copy their arguments, so that stores can't alias them.

FASTNORM_INLINE Vec gradient(const UpdateOperands& o, const Chunk& c, int i, int n) {
  const Vec g = load(c.gradient + i, n) * o.unscale;
  return c.accumulator ? (g + load(c.accumulator + i, n)) * o.average : g;
}

double gradient_squares(const UpdateOperands& operands, const Chunk& chunk) {
  const UpdateOperands o = operands;
  const Chunk c = chunk;
  Vec sum{}, other{};  // two chains hide the latency of the addition
  for_each_vector(c.size, [&](int i, int n) FASTNORM_LAMBDA {
    const Vec g = gradient(o, c, i, n),
              next = c.squares ? other + load(c.squares + i, n) : mul_add(g, g, other);
    other = sum;
    sum = next;
  });
  return sum_lanes(sum + other);
}

void accumulate(const UpdateOperands& operands, const Chunk& chunk) {
  const float unscale = operands.unscale;
  const Chunk c = chunk;
  for_each_vector(c.size, [&](int i, int n) FASTNORM_LAMBDA {
    store(c.accumulator + i, load(c.gradient + i, n) * unscale + load(c.accumulator + i, n), n);
  });
}

void average(const Chunk& chunk, float momentum, bool overwrite) {
  const Chunk c = chunk;
  for_each_vector(c.size, [&](int i, int n) FASTNORM_LAMBDA {
    const Vec mean = load(c.slots[0] + i, n) * momentum + load(c.weights + i, n) * (1 - momentum);
    store(c.slots[0] + i, mean, n);
    if (overwrite) store(c.weights + i, mean, n);
  });
}

template <class R>
FASTNORM_INLINE R rule_from(const UpdateOperands& o) {
  static_assert(R::kSlots <= kMaxSlots && R::kCoefficients <= kMaxCoefficients);
  static_assert(sizeof(R) / sizeof(float) == R::kCoefficients);
  R rule;
  memcpy(static_cast<void*>(&rule), o.coefficients, R::kCoefficients * sizeof(float));
  return rule;
}

template <class R>
Norms update(const UpdateOperands& operands, const Chunk& chunk) {
  const UpdateOperands o = operands;
  const R rule = rule_from<R>(o);
  const Chunk c = chunk;
  Vec weight_squares{}, direction_squares{};
  for_each_vector(c.size, [&](int i, int n) FASTNORM_LAMBDA {
    const Vec g = clamp(gradient(o, c, i, n) * o.clip_factor, -o.clip_value, o.clip_value);
    const Vec square = c.squares ? load(c.squares + i, n) * o.clip_factor * o.clip_factor : g * g;
    if (c.accumulator) store(c.accumulator + i, Vec{}, n);
    Vec w = load(c.weights + i, n), state[kMaxSlots];
    if (o.decay != 0) w -= w * o.decay * o.learning_rate;
    for (int s = 0; s < R::kSlots; ++s) state[s] = load(c.slots[s] + i, n);
    const Vec step = rule.step({g, square}, state, o.learning_rate);
    for (int s = 0; s < R::kSlots; ++s) store(c.slots[s] + i, state[s], n);
    if constexpr (R::kTrustRatio) {
      Vec direction{};  // the lanes past the end may hold 0 / 0
      memcpy(&direction, &step, n * sizeof(float));
      weight_squares = mul_add(w, w, weight_squares);
      direction_squares = mul_add(direction, direction, direction_squares);
    } else {
      w -= step;
    }
    store(c.weights + i, w, n);
  });
  return {sum_lanes(weight_squares), sum_lanes(direction_squares)};
}

// The direction is computed again from the state, so that it needs no buffer.
template <class R>
void finish(const UpdateOperands& operands, const Chunk& chunk, float trust_ratio) {
  if constexpr (R::kTrustRatio) {
    const R rule = rule_from<R>(operands);
    const Chunk c = chunk;
    const float rate = trust_ratio * operands.learning_rate;
    for_each_vector(c.size, [&](int i, int n) FASTNORM_LAMBDA {
      Vec state[kMaxSlots];
      for (int s = 0; s < R::kSlots; ++s) state[s] = load(c.slots[s] + i, n);
      store(c.weights + i, load(c.weights + i, n) - rule.direction(state) * rate, n);
    });
  }
}

template <class... R>
const RuleKernels* find_rule(const char* name) {
  static constexpr RuleKernels kTable[] = {
      {R::kName, R::kSlots, R::kCoefficients, update<R>, R::kTrustRatio ? finish<R> : nullptr}...};
  for (const RuleKernels& rule : kTable) {
    if (strcmp(rule.name, name) == 0) return &rule;
  }
  return nullptr;
}

}  // namespace
}  // namespace fastnorm
