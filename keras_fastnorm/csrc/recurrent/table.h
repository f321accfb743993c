// The gates of the recurrent cells, as each instruction set offers them. Each takes one sample.
#pragma once

#include "core/isa.h"

namespace fastnorm {

// What a step keeps for the backward pass, as rows of `units` floats. The gates are in Keras'
// order.
enum LstmTrace {
  kOldHidden,
  kInputGate,
  kForgetGate,
  kCandidate,
  kOutputGate,
  kOldCarry,
  kLstmRows
};
enum GruTrace { kUpdateGate = 1, kResetGate, kNewHidden, kRecurrentSum, kGruRows };

struct CellStep {
  int units;
  bool relu;         // or else tanh
  bool reset_after;  // whether a GRU's reset gate scales the recurrent product, or its operand
  float *x, *sums;   // the input's and the hidden state's products, gate after gate
  float *h, *c;      // the states, which are changed in place
  float* trace;
};

// In the backward pass, `x`, `sums`, `h` and `c` are gradients, and the first two are written.
struct RecurrentLoops {
  void (*lstm)(const CellStep&);
  void (*lstm_backward)(const CellStep&);
  // A GRU's first two gates, and then the rest.
  void (*gru_gates)(const CellStep&);
  void (*gru_output)(const CellStep&);
  void (*gru_backward)(const CellStep&);
  // Only without `reset_after`, from the gradient of the third product's operand.
  void (*gru_reset_backward)(const CellStep&, const float* gradient);
};

}  // namespace fastnorm
