// The elementwise ops that a prologue or an epilogue can hold. Run there, they save the passes over
// memory that they would make by themselves.
//
// Tensors in this folder are float32, and seen as [pixels, channels].
#pragma once

#include <optional>
#include <vector>

#include "core/scratch.h"
#include "fusion/clamp.h"
#include "norm/table.h"

namespace fastnorm {

// activation((x - mean) / sqrt(variance + epsilon) * gamma + beta + residual). The four vectors
// are all set, or all null.
struct Elementwise {
  const float *mean = nullptr, *variance = nullptr, *gamma = nullptr, *beta = nullptr;
  float epsilon = 0;
  const float* residual = nullptr;
  fastnorm_activation activation = kNoActivation;
};

// Holds the inner loop and its tables. It rounds as the norm's own kernels do.
class ElementwiseKernel {
 public:
  // `bias` is added first, unless it is null.
  ElementwiseKernel(const Elementwise& ops, int64_t channels, const float* bias);

  bool is_idle() const { return idle_; }
  bool is_costly() const { return kernels_.is_costly; }
  // The rows start at channel `left`.
  void run(ElementwiseRows rows, int64_t left) const;
  // These ops as a Clamp, from channel `left` on. It is empty unless the activation only clamps.
  Clamp as_clamp(int64_t left, const float* residual) const;

 private:
  const NormKernels& kernels_;
  const float parameter_;
  const int64_t length_;
  const bool idle_;
  const std::optional<std::pair<float, float>> bounds_;  // if the activation only clamps
  std::vector<float> tables_;
};

}  // namespace fastnorm
