// Kernels behind one signature, so that a binding needs no code for each.
#pragma once

#include <string_view>

#include "core/checks.h"

namespace fastnorm {

// A launch's tensors and attributes, checked as they are read.
class Launch {
 public:
  explicit Launch(const fastnorm_launch& launch, fastnorm_panels* kept = nullptr)
      : panels(kept), launch_(launch) {}

  fastnorm_panels* const panels;

  int64_t inputs() const { return launch_.inputs.count; }
  int64_t outputs() const { return launch_.outputs.count; }
  // Null for an input that is marked absent.
  const fastnorm_tensor* in(int i) const;
  const fastnorm_tensor* out(int64_t i) const;
  // These are also null past the end of their list.
  const fastnorm_tensor* optional_in(int i) const { return place(i) < inputs() ? in(i) : nullptr; }
  const fastnorm_tensor* optional_out(int64_t i) const { return i < outputs() ? out(i) : nullptr; }

  // With a `count` of -1, any number of them will do.
  std::vector<int> integers(std::string_view name, int64_t count = -1) const;
  int integer(std::string_view name) const { return integers(name, 1)[0]; }
  bool flag(std::string_view name) const { return integer(name) != 0; }
  std::vector<float> reals(std::string_view name, int64_t count) const;
  float real(std::string_view name) const { return reals(name, 1)[0]; }
  const char* text(std::string_view name) const;

  // Reads the attributes `activation`, `parameter` and `kink_slopes`, each with the prefix.
  fastnorm_activation activation(const std::string& prefix = "") const;

  [[noreturn]] void reject_attribute(std::string_view name, const std::string& expected,
                                     const std::string& received) const;

 private:
  int place(int i) const { return i - __builtin_popcount(launch_.absent & ((1u << i) - 1)); }
  const fastnorm_tensor* at(fastnorm_tensors list, int64_t i, const char* what) const;
  const fastnorm_attribute& find(std::string_view name, int type, int64_t count) const;

  const fastnorm_launch& launch_;
};

struct NamedKernel {
  const char* name;
  int (*run)(const Launch&, fastnorm_error*);
};

// Each is defined in its folder's launches.cc.
using NamedKernels = std::vector<NamedKernel>;
const NamedKernels& norm_kernels();
const NamedKernels& conv_kernels();
const NamedKernels& pool_kernels();
const NamedKernels& update_kernels();
const NamedKernels& dropout_kernels();
const NamedKernels& attention_kernels();
const NamedKernels& head_kernels();
const NamedKernels& recurrent_kernels();

}  // namespace fastnorm
