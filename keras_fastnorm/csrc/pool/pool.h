// Pools of float32 images with channels last: over windows, and over whole images.
#pragma once

#include "core/window.h"
#include "fusion/prologue.h"

namespace fastnorm {

// One axis of a pool. Each window must hold an input in [-zeros_before, inputs + zeros_after).
struct PoolAxis {
  Window window;
  int zeros_before = 0, zeros_after = 0;

  bool counts(int64_t input) const {
    return input >= -zeros_before && input < window.inputs + zeros_after;
  }
};

struct Pool {
  int64_t images;
  int channels;
  PoolAxis planes, rows, columns;
};

// The maximum with `choices`, and the average without. `skip` may be null.
void pool_forward(const Pool& pool, const Source& x, float* y, uint8_t* choices);
void pool_backward(const Pool& pool, const float* dy, const uint8_t* choices, const float* skip,
                   float* dx);

// [images, pixels, channels]
struct Images {
  int64_t count, pixels;
  int channels;
};

void mean_forward(const Images& images, const Source& x, float* y);
void mean_backward(const Images& images, const float* dy, const float* skip, float* dx);
// The gradients of y = x * gate, as in a squeeze-and-excite block.
void gate_backward(const Images& images, const Source& x, const float* gate, const float* dy,
                   float* dx, float* dgate);

}  // namespace fastnorm
