// Which tiles for bfloat16 this CPU runs.
#include <vector>

#include "gemm/table.h"

#if defined(FASTNORM_REAL_TILES)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fastnorm {

extern const RoundedTile amx_tile, dot_tile, amx_stand_in, dot_stand_in;

namespace {

std::vector<const RoundedTile*> detect() {
  std::vector<const RoundedTile*> found;
#if defined(FASTNORM_REAL_TILES)
  if (supported_isas()[0]->lanes == 16 && __builtin_cpu_supports("avx512bf16")) {
    constexpr unsigned kAmx = 1u << 22 | 1u << 24;  // AMX-BF16 and AMX-TILE
    // Linux gives a process the tile registers only if it asks for them.
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned a, b, c, d;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmx) == kAmx &&
        syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
      found.push_back(&amx_tile);
    }
    found.push_back(&dot_tile);
  }
#endif
  found.push_back(&amx_stand_in), found.push_back(&dot_stand_in), found.push_back(nullptr);
  return found;
}

}  // namespace

const RoundedTile* const* supported_tiles() {
  static const auto* found = new std::vector<const RoundedTile*>(detect());
  return found->data();
}

}  // namespace fastnorm
