// The norms' inner loops for each activation and dtype.
#pragma once

#include "norm/loops.h"
#include "norm/row_loops.h"

namespace fastnorm {
namespace {

template <class T, class A>
constexpr NormKernels kNormKernels = {
    moments<T>,     forward<T, A>, backward_sums<T, A>, backward_input<T, A>, kKeepsG<T, A>,
    elementwise<A>, kCostly<A>,    rows_forward<T, A>,  rows_backward<T, A>};

template <class... A>
const NormKernels* find_norm(const char* activation, DType dtype) {
  static constexpr struct {
    const char* name;
    NormKernels by_dtype[3];
  } kTable[] = {
      {A::kName, {kNormKernels<float, A>, kNormKernels<Half, A>, kNormKernels<BFloat16, A>}}...};
  for (const auto& entry : kTable) {
    if (strcmp(entry.name, activation) == 0) return &entry.by_dtype[static_cast<int>(dtype)];
  }
  return nullptr;
}

}  // namespace
}  // namespace fastnorm
