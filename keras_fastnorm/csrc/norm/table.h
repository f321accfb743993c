// The norm's inner loops, as each instruction set offers them.
#pragma once

#include "core/isa.h"
#include "fastnorm.h"

namespace fastnorm {

enum class DType { kFloat32, kFloat16, kBFloat16 };

constexpr int kMaxTileWidth = 1024;

constexpr fastnorm_activation kNoActivation = {"linear", 0, {}};

// `rows` runs of `width` elements, `stride` apart. Element j of each run takes its per-channel
// values from entry `column + j` of the tables.
struct Tile {
  int64_t offset, stride, column;
  int rows, width;
};

// With d = x - mean, z = d * scale + offset (+ residual) and g = dy * activation'(z).
// Tables may be read up to kMaxLanes past their end.
struct NormOperands {
  const void *x, *residual, *dy;
  const void* y;  // if set, stands in for z in the backward pass
  void* out;
  const float *mean, *scale, *offset;
  const float *dx_slope, *dx_offset;
  fastnorm_activation activation;
  bool streams;  // whether `out` bypasses the cache; each of its rows must then be aligned
};

// Two sums per column, which a kernel adds to.
struct Sums {
  double *first, *second;
};

// out = activation((x - mean) * scale + offset + residual) * gate, in float32, for `count` runs of
// `width` channels. The residual has x's stride. It and the gate may be null.
struct ElementwiseRows {
  const float *x, *residual, *gate;
  float* out;
  int64_t x_stride, out_stride, count;
  int width;
};

struct ElementwiseTables {
  const float *mean, *scale, *offset;
  float parameter;  // the activation's
};

// Rows that are each normalized by themselves: z = (x - mean) * inverse * gamma + beta + residual.
// Pointers are to whole tensors, and those of fastnorm.h's optional ones may be null.
struct RowNorm {
  const void *x, *residual;
  const float *gamma, *beta;
  float* statistics;  // the mean and the inverse deviation of each row
  int width;
  bool centered;
  float epsilon;
  fastnorm_activation activation;
};

struct RowOutputs {
  const void* addend;
  void *sum, *y;
};

struct RowGradients {
  const void *dy, *skip;
  void *dx, *dresidual;
};

struct NormKernels {
  // Sums of x and x^2.
  void (*moments)(const NormOperands&, const Tile&, Sums);
  // out = activation(z).
  void (*forward)(const NormOperands&, const Tile&);
  // Sums of g and g * d; out = g, if `residual` or `y` is set, or `out` is and `keeps_g`.
  void (*backward_sums)(const NormOperands&, const Tile&, Sums);
  // out = g * scale + d * dx_slope + dx_offset.
  void (*backward_input)(const NormOperands&, const Tile&);
  bool keeps_g;
  bool takes_y;  // whether `y` may be set
  void (*elementwise)(const ElementwiseRows&, const ElementwiseTables&);
  bool is_costly;  // whether the activation is costly to compute
  void (*rows_forward)(const RowNorm&, const RowOutputs&, int64_t first, int64_t end);
  // Adds to dgamma and dbeta. Both, and `spare`, must be padded to whole vectors.
  void (*rows_backward)(const RowNorm&, const RowGradients&, int64_t first, int64_t end,
                        float* dgamma, float* dbeta, float* spare);
};

struct NormLoops {
  // Null for an unknown activation.
  const NormKernels* (*find)(const fastnorm_activation&, DType);
};

}  // namespace fastnorm
