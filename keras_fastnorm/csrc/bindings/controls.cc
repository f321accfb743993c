// The library's settings, which Python reaches through ctypes.
#include "kernels/isa.h"
#include "kernels/thread_pool.h"

#define FASTNORM_EXPORT extern "C" __attribute__((visibility("default")))

FASTNORM_EXPORT void fastnorm_set_threads(int count) { fastnorm::set_thread_count(count); }

FASTNORM_EXPORT int fastnorm_threads() { return fastnorm::thread_count(); }

FASTNORM_EXPORT const char* fastnorm_isa() { return fastnorm::active_isa().name; }

FASTNORM_EXPORT bool fastnorm_select_isa(const char* name) { return fastnorm::select_isa(name); }

// Null past the last one.
FASTNORM_EXPORT const char* fastnorm_supported_isa(int index) {
  for (const fastnorm::Isa* const* isa = fastnorm::supported_isas(); *isa; ++isa) {
    if (index-- == 0) return (*isa)->name;
  }
  return nullptr;
}
