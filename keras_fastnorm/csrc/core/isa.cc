#include "core/isa.h"

#include <atomic>
#include <cstring>
#include <vector>

namespace fastnorm {

#if defined(__x86_64__)
extern const Isa isa_avx512, isa_avx2, isa_sse2;
#elif defined(__aarch64__)
extern const Isa isa_neon;
#else
extern const Isa isa_generic;
#endif

namespace {

std::vector<const Isa*> detect() {
#if defined(__x86_64__)
  std::vector<const Isa*> found;
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&isa_avx512);
  }
  if (avx2) found.push_back(&isa_avx2);
  found.push_back(&isa_sse2);
  found.push_back(nullptr);
  return found;
#elif defined(__aarch64__)
  return {&isa_neon, nullptr};
#else
  return {&isa_generic, nullptr};
#endif
}

std::atomic<const Isa*> selected{nullptr};

}  // namespace

const Isa* const* supported_isas() {
  static const auto* found = new std::vector<const Isa*>(detect());
  return found->data();
}

const Isa& active_isa() {
  const Isa* isa = selected;
  return isa ? *isa : *supported_isas()[0];
}

bool select_isa(const char* name) {
  for (const Isa* const* isa = supported_isas(); *isa; ++isa) {
    if (std::strcmp((*isa)->name, name) == 0) {
      selected = *isa;
      return true;
    }
  }
  return false;
}

}  // namespace fastnorm
