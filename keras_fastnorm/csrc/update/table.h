// The optimizer's inner loops, as each instruction set offers them.
#pragma once

#include "core/isa.h"

namespace fastnorm {

constexpr int kMaxSlots = 3;
constexpr int kMaxCoefficients = 8;

// A piece of one variable, with the matching piece of its gradient and its state.
struct Chunk {
  float* weights;
  const float* gradient;
  float* accumulator;  // or null
  float* slots[kMaxSlots];
  int size;
  const float* squares = nullptr;  // if set, used in place of the unscaled gradient's squares
};

// g = clamp((gradient * unscale + accumulator) * average * clip_factor, +-clip_value);
// w -= w * decay * learning_rate; then the rule. The accumulator is left at zero.
struct UpdateOperands {
  float unscale, average, clip_factor, clip_value, decay, learning_rate;
  float coefficients[kMaxCoefficients];
};

// Sums of squares.
struct Norms {
  double weights, direction;
};

struct RuleKernels {
  const char* name;
  int slots, coefficients;
  Norms (*update)(const UpdateOperands&, const Chunk&);
  // Set for rules that scale their step by |w| / |direction|: `update` then only advances the
  // state and measures, and this takes the step.
  void (*finish)(const UpdateOperands&, const Chunk&, float trust_ratio);
};

struct UpdateLoops {
  // Null for an unknown rule.
  const RuleKernels* (*find)(const char* rule);
  // The sum of the squares of g, before clipping.
  double (*gradient_squares)(const UpdateOperands&, const Chunk&);
  // accumulator += gradient * unscale.
  void (*accumulate)(const UpdateOperands&, const Chunk&);
  // slots[0] = momentum * slots[0] + (1 - momentum) * weights, then weights = slots[0] if asked.
  void (*average)(const Chunk&, float momentum, bool overwrite);
};

}  // namespace fastnorm
