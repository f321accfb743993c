// The inner loops, compiled once per instruction set, and the choice among them.
#pragma once

#include <cstdint>

namespace fastnorm {

enum class DType { kFloat32, kFloat16, kBFloat16 };

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int kMaxLanes = 16;
constexpr int kMaxTileWidth = 1024;
constexpr int kMaxSlots = 3;
constexpr int kMaxCoefficients = 8;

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
  float parameter;  // the activation's
  bool streams;     // whether `out` bypasses the cache; each of its rows must then be aligned
};

// Two sums per column, which a kernel adds to.
struct Sums {
  double *first, *second;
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
};

// A piece of one variable, with the same piece of all that belongs to it.
struct Chunk {
  float* weights;
  const float* gradient;
  float* accumulator;  // or null
  float* slots[kMaxSlots];
  int size;
};

// g = clamp((gradient * unscale + accumulator) * average * clip_factor, +-clip_value);
// w -= w * decay * learning_rate; then the rule. The accumulator is left at zero.
struct UpdateOperands {
  float unscale, average, clip_factor, clip_value, decay, learning_rate;
  float coefficients[kMaxCoefficients];
};

// Sums of squares.
struct Norms {
  double weights, direction;
};

struct RuleKernels {
  const char* name;
  int slots, coefficients;
  Norms (*update)(const UpdateOperands&, const Chunk&);
  // Set for rules that scale their step by |w| / |direction|: `update` then only advances the
  // state and measures, and this takes the step.
  void (*finish)(const UpdateOperands&, const Chunk&, float trust_ratio);
};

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
};

// A product is quickest with a multiple of kRowUnit rows.
constexpr int kRowUnit = 12, kBlockColumns = 256;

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

// out = start + a * b, where b has been packed into `panels`.
struct Product {
  const float *a, *panels;
  const float* start;  // null; one row, with a stride of 0; or `out`
  float* out;
  int64_t a_stride, start_stride, out_stride;
  int rows, depth, columns;
  bool transposed;  // whether a is stored as [depth, rows]
  Region ahead[2];  // needed soon, and fetched from memory meanwhile
};

struct Planes {
  float* data;
  int64_t stride;
};

// Each takes one tile's pixels, row by row, and fetches what lies `later` floats after them.
struct WinogradKernels {
  // Writes whole vectors.
  void (*inputs)(const float* const* pixels, int64_t later, int channels, Planes to);
  // `size` is a number of whole vectors.
  void (*weights)(Planes from, int size, Planes to);
  void (*outputs)(Planes from, const float* bias, int64_t later, int filters, float* const* pixels);
  // Writes one row of panels, and adds whole vectors to `column_sums`.
  void (*output_gradients)(const float* const* pixels, int64_t later, int filters, Planes panels,
                           int depth, int row, float* column_sums);
  void (*weight_gradients)(Planes from, int filters, Planes to);
};

struct Isa {
  const char* name;
  int lanes;
  // These two give null for an unknown name.
  const NormKernels* (*norm)(const char* activation, DType);
  const RuleKernels* (*rule)(const char* name);
  // Of g before clipping.
  double (*gradient_squares)(const UpdateOperands&, const Chunk&);
  // accumulator += gradient * unscale.
  void (*accumulate)(const UpdateOperands&, const Chunk&);
  bool (*all_finite)(const float* values, int size);
  // slots[0] = momentum * slots[0] + (1 - momentum) * weights, then weights = slots[0] if asked.
  void (*average)(const Chunk&, float momentum, bool overwrite);
  // For each pixel and channel, target = the sum over taps of source * weight.
  void (*weigh_taps)(const Strip&, const float* source, const float* weights, float* target);
  // For each tap and channel, sums[weight] += the sum over pixels of source * target.
  void (*correlate_taps)(const Strip&, const float* source, const float* target, float* sums);
  // Copies a matrix into panels of [depth, panel_columns], which a product reads in order. Adds
  // to `column_sums`, if it is set; the columns must then lie side by side.
  void (*pack)(const Matrix&, float* panels, float* column_sums);
  int panel_columns;
  void (*multiply)(const Product&);
  WinogradKernels winograd;
};

// The sets that this CPU runs, widest first, then null.
const Isa* const* supported_isas();
const Isa& active_isa();
bool select_isa(const char* name);

}  // namespace fastnorm
