// The norms' inner loops for each activation and dtype.
#pragma once

#include "norm/loops.h"
#include "norm/row_loops.h"

namespace fastnorm {
namespace {

template <class T, class A, class Backward>
constexpr NormKernels kNormKernels = {moments<T>,
                                      forward<T, A>,
                                      backward_sums<T, Backward>,
                                      backward_input<T, Backward>,
                                      kKeepsG<T, Backward>,
                                      A::kOutputGivesSlope,
                                      elementwise<A>,
                                      A::kCostly,
                                      rows_forward<T, A>,
                                      rows_backward<T, Backward>};

template <class A, class Backward>
constexpr NormKernels kByDType[] = {kNormKernels<float, A, Backward>,
                                    kNormKernels<Half, A, Backward>,
                                    kNormKernels<BFloat16, A, Backward>};

template <class A>
const NormKernels* by_dtype(const fastnorm_activation& activation) {
  if (strcmp(A::kName, activation.name) != 0) return nullptr;
  if constexpr (A::kKinks > 0) {
    if (!A::gives_slopes(activation)) return kByDType<A, WithAnySlopes<A>>;
  }
  return kByDType<A, A>;
}

template <class... A>
const NormKernels* find_norm(const fastnorm_activation& activation, DType dtype) {
  const NormKernels* found = nullptr;
  return ((found = by_dtype<A>(activation)) || ...) ? found + static_cast<int>(dtype) : nullptr;
}

}  // namespace
}  // namespace fastnorm
