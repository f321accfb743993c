// Attention and its gradients, for float32. fastnorm.h gives the formula.
#pragma once

#include <vector>

#include "dropout/noise.h"

namespace fastnorm {

// [batch, tokens, heads, width], whose tokens are `stride` floats apart.
struct Heads {
  float* data;
  int tokens, heads, width;
  int64_t stride;

  float* at(int64_t sample, int64_t token, int64_t head) const {
    return data + (sample * tokens + token) * stride + head * width;
  }
};

// [batch, heads, queries, keys], with a stride of 0 along each broadcast axis.
template <class T>
struct OverScores {
  const T* data = nullptr;
  int64_t strides[4] = {};

  const T* row(int64_t sample, int64_t head, int64_t query) const {
    return data + sample * strides[0] + head * strides[1] + query * strides[2];
  }
};

// No size may be 0.
struct Attention {
  int64_t batch;
  Heads q, k, v;
  OverScores<float> bias;
  std::vector<OverScores<uint8_t>> masks;
  const Noise* noise;
  float scale, fill;
  bool causal, zeroes_unseen;
};

// Either dq, dk and dv have data, or `dscores` does: the gradient of the scores after the bias.
struct AttentionGradients {
  Heads dq, dk, dv;
  float* dscores;
};

void attention_forward(const Attention& attention, const Heads& y);
void attention_backward(const Attention& attention, const Heads& dy,
                        const AttentionGradients& gradients);

}  // namespace fastnorm
