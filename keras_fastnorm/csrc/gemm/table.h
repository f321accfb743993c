// The matrix product that every op uses, over one block, as each instruction set offers it.
#pragma once

#include "core/isa.h"
#include "fusion/clamp.h"

namespace fastnorm {

// A product is quickest with a multiple of kRowUnit rows.
constexpr int kRowUnit = 12, kBlockColumns = 256, kBlockDepth = 256;

// The right operand of a product, or some of its `depth` rows. It has at most kBlockColumns
// columns.
struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;
  int rows, columns, depth;
};

// `rows` runs of `width` floats.
struct Region {
  const float* data;
  int64_t stride;
  int rows, width;
};

// out = clamp(start + a * b), where b has been packed into `panels`.
struct Product {
  const float *a, *panels;
  const float* start;  // null; one row, with a stride of 0; or `out`
  float* out;
  int64_t a_stride, start_stride, out_stride;
  int rows, depth, columns;
  bool transposed;  // whether a is stored as [depth, rows]
  Region ahead[3];  // needed soon, and fetched from memory meanwhile
  Clamp clamp;      // not with `transposed`, nor for a RoundedTile
};

struct GemmLoops {
  // Copies a matrix into panels of [depth, panel_columns], which a product reads in order. Adds
  // to `column_sums`, if it is set; the columns must then lie side by side.
  void (*pack)(const Matrix&, float* panels, float* column_sums);
  int panel_columns;
  void (*multiply)(const Product&);
};

// A microkernel for a Product that rounds the operands to bfloat16, and sums in float32. It takes a
// depth of at most kBlockDepth.
struct RoundedTile {
  const char* name;
  void (*multiply)(const Product&);
  bool beats_winograd;  // Winograd must stay in float32, since its transforms magnify rounding
};

// The tiles that this CPU runs, the fastest first, then null. The last two are emulations.
const RoundedTile* const* supported_tiles();

}  // namespace fastnorm
