// The inner loops, compiled once per instruction set, and the choice among them.
#pragma once

#include <cstdint>

namespace fastnorm {

enum class DType { kFloat32, kFloat16, kBFloat16 };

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

constexpr int kPanelRows = 6, kBlockRows = 192, kBlockColumns = 256, kBlockPixels = 192;
// An odd number of cache lines, so that a column of a block spreads over the cache's sets.
constexpr int kBlockStride = kBlockRows + 16;

// Operands of a matrix product, within the limits above. `patches` has kBlockStride floats a pixel.
// It is read, and `sums` written, to a multiple of kPanelRows rows and 2 * kMaxLanes columns.
struct Block {
  const float *patches, *dy;
  float *panels, *sums;  // the first is scratch, of kBlockPixels * kBlockColumns
  float* column_sums;    // of dy; or null
  int64_t dy_stride;
  int pixels, rows, columns, sums_stride;
};

struct Isa {
  const char* name;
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
  // sums += patches^T * dy.
  void (*multiply_block)(const Block&);
};

// The sets that this CPU runs, widest first, then null.
const Isa* const* supported_isas();
const Isa& active_isa();
bool select_isa(const char* name);

}  // namespace fastnorm
