// A convolution and its gradients, for float32 images with channels last.
#pragma once

#include "core/window.h"
#include "fusion/epilogue.h"
#include "fusion/prologue.h"
#include "gemm/table.h"

namespace fastnorm {

// x is [images, the windows' inputs, groups * channels], y is [images, their outputs,
// groups * filters], and the weights are [their kernels, channels, groups * filters].
struct Conv {
  int64_t images;
  int channels, filters;  // of one group
  Window planes, rows, columns;
  int groups = 1;
  const RoundedTile* tile = nullptr;  // set if products may round to bfloat16
  fastnorm_panels* panels = nullptr;  // a cache, set if the weights never change

  int64_t pixels() const { return images * planes.outputs * rows.outputs * columns.outputs; }
  int64_t input_pixels() const { return images * planes.inputs * rows.inputs * columns.inputs; }
  int64_t taps() const { return int64_t{planes.kernel} * rows.kernel * columns.kernel; }
  // How many inputs each output reads.
  int64_t patch() const { return taps() * channels; }
  int64_t all_filters() const { return int64_t{groups} * filters; }
  bool is_flat() const { return planes.is_plain() && planes.inputs == 1; }
  bool is_depthwise() const { return groups > 1 && channels == 1 && is_flat(); }
};

// `bias` and `dbias` may be null. A depthwise convolution's bias belongs in its sink.
void conv_forward(const Conv& conv, const Source& x, const float* weights, const float* bias,
                  Sink& y);
// No axis may have both a stride and a dilation.
void conv_input_gradient(const Conv& conv, const Source& dy, const float* weights, Sink& dx);
void conv_weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                          float* dbias);

}  // namespace fastnorm
