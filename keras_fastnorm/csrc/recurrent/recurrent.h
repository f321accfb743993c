// An LSTM or a GRU over whole sequences, for float32. fastnorm.h gives the formulas.
#pragma once

#include "fastnorm.h"
#include "gemm/packed.h"
#include "recurrent/table.h"

namespace fastnorm {

// Only `batch` may be 0.
struct Recurrent {
  int64_t batch, steps;
  int units, gates;
  float* x;
  const float *weights, *bias, *h, *c, *factors;
  const uint8_t* mask;
  bool relu, reset_after, backwards, sequences, states;
  int masked_output;

  bool is_lstm() const { return gates == 4; }
  bool resets_before() const { return !is_lstm() && !reset_after; }
  int64_t width() const { return int64_t{gates} * units; }
  int64_t trace_width() const { return int64_t{is_lstm() ? int{kLstmRows} : kGruRows} * units; }
  int64_t output_steps() const { return sequences ? steps : 1; }
  int64_t output_rows() const { return output_steps() + states * (1 + is_lstm()); }
  // Where x, the mask and the trace hold a sample's n-th step.
  int64_t place(int64_t sample, int64_t n) const {
    return sample * steps + (backwards ? steps - 1 - n : n);
  }
  bool is_masked(int64_t at) const { return mask && !mask[at]; }
  // Dropout's factors for one gate and sample, or null.
  const float* factors_of(int gate, int64_t sample) const {
    return factors ? factors + (gate * batch + sample) * units : nullptr;
  }
};

// to = from * first * second, where a null factor is 1.
inline void multiply_rows(const float* from, const float* first, const float* second, int size,
                          float* to) {
  if (from != to) std::copy_n(from, size, to);
  for (const float* factor : {first, second}) {
    for (int i = 0; factor && i < size; ++i) to[i] *= factor[i];
  }
}

// The trace may be null.
void recurrent_forward(const Recurrent& layer, float* y, float* trace);
void recurrent_backward(const Recurrent& layer, float* trace, const float* dy, float* dx, float* dh,
                        float* dc);
// `dbias` may be null.
void recurrent_weight_gradient(const Recurrent& layer, const float* trace, const float* dx,
                               float* dweights, float* dbias);

}  // namespace fastnorm
