// A softmax's inner loops, as each instruction set offers them. Each takes one row.
//
// They read and write whole vectors, so all rows but `bias` need room for kMaxLanes more.
#pragma once

#include "core/isa.h"

namespace fastnorm {

// Each pointer but the first may be null.
struct ScoreRow {
  float* scores;
  int count;
  const float* bias = nullptr;
  const uint8_t* seen = nullptr;   // not 0 where the mask lets a key be seen
  const float* factors = nullptr;  // dropout's
  float scale = 1, fill = 0;
  bool zeroes_unseen = false;
};

struct SoftmaxLoops {
  // scores = seen ? scores * scale + bias : fill. Returns the largest.
  float (*prepare)(const ScoreRow&);
  // After `prepare`: scores = exp(scores - shift). Returns their sum.
  float (*exponentiate)(const ScoreRow&, float shift);
  // After `exponentiate`: scores *= inverse_sum * factors, which gives the attention weights.
  void (*normalize)(const ScoreRow&, float inverse_sum);
  // Does `normalize`, and turns the weights' gradient into `factor` times the prepared scores'.
  void (*backward)(const ScoreRow&, float inverse_sum, float factor, float* gradient);
};

}  // namespace fastnorm
