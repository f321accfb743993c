// Compiled once per instruction set, with FASTNORM_ISA as its name.
#include "pool/loops.h"

#include "conv/depthwise_loops.h"
#include "conv/product_loops.h"
#include "conv/winograd_loops.h"
#include "norm/kernels.h"
#include "update/loops.h"

#define FASTNORM_DEFINE_ISA(name) \
  extern const Isa isa_##name;    \
  const Isa isa_##name = {#name, kLanes, kNormLoops, kConvLoops, kPoolLoops, kUpdateLoops};
#define FASTNORM_EXPAND(macro, name) macro(name)

namespace fastnorm {
namespace {

constexpr NormLoops kNormLoops = {find_norm<FASTNORM_ACTIVATIONS>};
constexpr ConvLoops kConvLoops = {weigh_taps,    correlate_taps, pack,
                                  kPanelColumns, multiply,       kWinograd};
constexpr PoolLoops kPoolLoops = {take_maximum, take_average, share_out};
constexpr UpdateLoops kUpdateLoops = {find_rule<FASTNORM_RULES>, gradient_squares, accumulate,
                                      all_finite, average};

}  // namespace

FASTNORM_EXPAND(FASTNORM_DEFINE_ISA, FASTNORM_ISA)

}  // namespace fastnorm
