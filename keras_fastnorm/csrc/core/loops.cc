// Compiled once per instruction set, with FASTNORM_ISA as its name.
#include "pool/loops.h"

#include "attention/loops.h"
#include "conv/depthwise_loops.h"
#include "conv/winograd_loops.h"
#include "dropout/loops.h"
#include "gemm/loops.h"
#include "norm/kernels.h"
#include "recurrent/loops.h"
#include "update/loops.h"

#define FASTNORM_DEFINE_ISA(name)                                                      \
  extern const Isa isa_##name;                                                         \
  const Isa isa_##name = {#name,         kLanes,          all_finite,   kNormLoops,    \
                          kConvLoops,    kPoolLoops,      kUpdateLoops, kDropoutLoops, \
                          kSoftmaxLoops, kRecurrentLoops, kGemmLoops};
#define FASTNORM_EXPAND(macro, name) macro(name)

namespace fastnorm {
namespace {

bool all_finite(const float* values, int64_t stride, int rows, int width) {
  Bits seen{};
  for (int row = 0; row < rows; ++row) {
    for_each_vector(width, [&](int i, int n) FASTNORM_LAMBDA {
      // Only an exponent of all ones carries into the top bit.
      seen |= (bit_cast<Bits>(load(values + row * stride + i, n)) & 0x7f800000) + 0x00800000;
    });
  }
  uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= seen[lane];
  return any >> 31 == 0;
}

constexpr NormLoops kNormLoops = {find_norm<FASTNORM_ACTIVATIONS>};
constexpr ConvLoops kConvLoops = {weigh_taps, correlate_taps, kWinograd};
constexpr PoolLoops kPoolLoops = {take_maximum, take_average, share_out};
constexpr UpdateLoops kUpdateLoops = {find_rule<FASTNORM_RULES>, gradient_squares, accumulate,
                                      average};

}  // namespace

FASTNORM_EXPAND(FASTNORM_DEFINE_ISA, FASTNORM_ISA)

}  // namespace fastnorm
