// The pools' inner loops, as each instruction set offers them. Each takes one pixel.
#pragma once

#include "core/isa.h"

namespace fastnorm {

// An input that an output reads.
struct PoolTerm {
  const float* values;
  int tap;
};

// An output that reads an input. A max pool passes its gradient on in the channels that chose
// `tap`. An average pool, with null `choices`, passes it on in all, times `weight`.
struct PoolShare {
  const float* gradients;
  const uint8_t* choices;
  int tap;
  float weight;
};

struct PoolLoops {
  // These take at least one term.
  void (*take_maximum)(const PoolTerm*, int count, int channels, float* y, uint8_t* choices);
  void (*take_average)(const PoolTerm*, int count, int channels, float* y);
  // dx = skip + the shares. `skip` may be null.
  void (*share_out)(const PoolShare*, int count, int channels, const float* skip, float* dx);
};

}  // namespace fastnorm
