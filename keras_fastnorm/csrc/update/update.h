// An optimizer's passes over many variables at once, in place.
#pragma once

#include <utility>
#include <vector>

#include "update/table.h"

namespace fastnorm {

// One variable and all that belongs to it. A pass uses only the pointers it needs.
struct Parameter {
  int64_t size = 0;
  float* weights = nullptr;
  const float* gradient = nullptr;
  float* accumulator = nullptr;
  float* slots[kMaxSlots] = {};
  bool decays = false;
  // A sparse gradient is slices of this many elements. With 0, it is dense.
  int64_t slice = 0;
  std::vector<std::pair<int64_t, int64_t>> places;  // each slice's (row, index), sorted
};

enum class Clipping { kNone, kValue, kNorm, kGlobalNorm };

struct Update {
  const char* rule;
  std::vector<float> coefficients;
  float learning_rate;
  float loss_scale = 1;
  float weight_decay = 0;
  Clipping clipping = Clipping::kNone;
  float clip = 0;
  float other_squares = 0;  // of gradients that count toward the global norm but aren't here
  int accumulation_steps = 1;
};

// Unscales, adds the accumulator, clips, decays and updates, in one pass. Clipping by a norm
// reads the gradients once before it, and a trust ratio needs one more pass after it.
// Returns the factor by which the global norm scaled the gradients.
float apply_update(const Update& update, const std::vector<Parameter>& parameters);

void accumulate_gradients(float loss_scale, const std::vector<Parameter>& parameters);

bool gradients_finite(const std::vector<Parameter>& parameters);

// Moves slots[0] toward the weights, and overwrites the weights with it if asked.
void update_averages(float momentum, bool overwrite, const std::vector<Parameter>& parameters);

}  // namespace fastnorm
