// The inner loops, compiled once per instruction set, and the choice among them.
#pragma once

#include <cstdint>

namespace fastnorm {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int kMaxLanes = 16;

// Each is defined in its folder's table.h.
struct NormLoops;
struct ConvLoops;
struct PoolLoops;
struct UpdateLoops;
struct DropoutLoops;
struct SoftmaxLoops;
struct RecurrentLoops;
struct GemmLoops;

struct Isa {
  const char* name;
  int lanes;
  // Whether `rows` runs of `width` floats, `stride` apart, are all finite.
  bool (*all_finite)(const float* values, int64_t stride, int rows, int width);
  const NormLoops& norm;
  const ConvLoops& conv;
  const PoolLoops& pool;
  const UpdateLoops& update;
  const DropoutLoops& dropout;
  const SoftmaxLoops& softmax;
  const RecurrentLoops& recurrent;
  const GemmLoops& gemm;
};

// The sets that this CPU runs, widest first, then null.
const Isa* const* supported_isas();
const Isa& active_isa();
bool select_isa(const char* name);

}  // namespace fastnorm
