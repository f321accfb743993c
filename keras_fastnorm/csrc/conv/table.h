// The convolutions' inner loops, as each instruction set offers them.
#pragma once

#include "gemm/table.h"

namespace fastnorm {

// Where one term of a depthwise convolution's sum finds its operands.
struct Tap {
  int64_t source, weight;
};

// Pixels in a row that have the same taps, which are given for the first of them.
struct Strip {
  const Tap* taps;
  int count, pixels, channels;
  int source_pixels, target_pixels;  // from each to the next
  int64_t source_step, target_step;  // the same, in floats
  const float* unread;               // the source row to prefetch, which no earlier row has read
};

struct Planes {
  float* data;
  int64_t stride;
};

// Winograd's transforms of one tile. Pixels are in row order; `later` is the prefetch distance.
struct WinogradKernels {
  // Writes whole vectors.
  void (*inputs)(const float* const* pixels, int64_t later, int channels, Planes to);
  // `size`, in floats, is a multiple of the vector width.
  void (*weights)(Planes from, int size, Planes to);
  // Adds 0 times the outputs to the one vector `total`, which is NaN once any isn't finite.
  void (*outputs)(Planes from, const float* bias, int64_t later, int filters, float* const* pixels,
                  float* total);
  // Writes one row of panels, and adds whole vectors to `column_sums`.
  void (*output_gradients)(const float* const* pixels, int64_t later, int filters, Planes panels,
                           int depth, int row, float* column_sums);
  void (*weight_gradients)(Planes from, int filters, Planes to);
};

struct ConvLoops {
  // For each pixel and channel, target = clamp(the sum over taps of source * weight).
  void (*weigh_taps)(const Strip&, const float* source, const float* weights, const Clamp&,
                     float* target);
  // For each tap and channel, sums[weight] += the sum over pixels of source * target.
  void (*correlate_taps)(const Strip&, const float* source, const float* target, float* sums);
  WinogradKernels winograd;
};

}  // namespace fastnorm
