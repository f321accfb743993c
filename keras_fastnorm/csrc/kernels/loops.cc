// Compiled once per instruction set, with FASTNORM_ISA as its name.
#include "kernels/depthwise_loops.h"
#include "kernels/norm_loops.h"
#include "kernels/product_loops.h"
#include "kernels/update_loops.h"
#include "kernels/winograd_loops.h"

#define FASTNORM_DEFINE_ISA(name)                          \
  extern const Isa isa_##name;                             \
  const Isa isa_##name = {#name,                           \
                          kLanes,                          \
                          find_norm<FASTNORM_ACTIVATIONS>, \
                          find_rule<FASTNORM_RULES>,       \
                          gradient_squares,                \
                          accumulate,                      \
                          all_finite,                      \
                          average,                         \
                          weigh_taps,                      \
                          correlate_taps,                  \
                          pack,                            \
                          kPanelColumns,                   \
                          multiply,                        \
                          kWinograd};
#define FASTNORM_EXPAND(macro, name) macro(name)

namespace fastnorm {
FASTNORM_EXPAND(FASTNORM_DEFINE_ISA, FASTNORM_ISA)
}  // namespace fastnorm
