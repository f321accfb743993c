// The instructions of AVX-512 BF16 and of AMX that the tiles use, or scalar stand-ins for them.
//
// A pair is two bfloat16 numbers in 32 bits, with the first in the low half.
#pragma once

#include "core/simd.h"

namespace fastnorm {
namespace {

static_assert(kLanes == 16);

#if defined(FASTNORM_AVX512)

// Rounds both vectors to bfloat16: the 16 numbers of `first`, and then those of `second`.
FASTNORM_INLINE Bits round_both(Vec first, Vec second) {
  return bit_cast<Bits>(_mm512_cvtne2ps_pbh(second, first));
}

// Rounds both vectors to bfloat16, and pairs each lane of `first` with that of `second`.
FASTNORM_INLINE Bits round_pairs(Vec first, Vec second) {
  const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return bit_cast<Bits>(
      _mm512_maskz_permutexvar_epi16(~0u, bit_cast<__m512i>(lanes | (lanes + 16) << 16),
                                     bit_cast<__m512i>(round_both(first, second))));
}

// Picks lanes by index: 0 to 15 from `a`, and 16 to 31 from `b`.
FASTNORM_INLINE Bits select_lanes(Bits a, Bits indices, Bits b) {
  return bit_cast<Bits>(_mm512_permutex2var_epi32(bit_cast<__m512i>(a), bit_cast<__m512i>(indices),
                                                  bit_cast<__m512i>(b)));
}

FASTNORM_INLINE Vec dot_pairs(Vec sums, Bits a, Bits b) {
  return _mm512_dpbf16_ps(sums, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

// Some compilers don't know that the tile instructions read and write memory.
FASTNORM_INLINE void fence() { asm volatile("" : : : "memory"); }

// Eight tile registers of 16 rows of 64 bytes, for as long as this lives.
struct TileRegisters {
  TileRegisters() {
    alignas(64) uint8_t layout[64] = {1};
    for (int tile = 0; tile < 8; ++tile) layout[16 + 2 * tile] = 64, layout[48 + tile] = 16;
    asm volatile("ldtilecfg %0" : : "m"(layout));
  }
  ~TileRegisters() { _tile_release(); }
};

// Macros, since each instruction holds its registers' numbers.
#define FASTNORM_TILE_ZERO _tile_zero
#define FASTNORM_TILE_LOAD _tile_loadd
#define FASTNORM_TILE_STORE _tile_stored
#define FASTNORM_TILE_DOT _tile_dpbf16ps

#else

inline Bits round_both(Vec first, Vec second) {
  const Bits16 halves[] = {encode(first, BFloat16{}), encode(second, BFloat16{})};
  Bits both;
  memcpy(&both, halves, sizeof both);
  return both;
}

inline Bits round_pairs(Vec first, Vec second) {
  return widen(encode(first, BFloat16{})) | widen(encode(second, BFloat16{})) << 16;
}

inline Bits select_lanes(Bits a, Bits indices, Bits b) {
  uint32_t both[2 * kLanes], found[kLanes];
  memcpy(both, &a, sizeof a), memcpy(both + kLanes, &b, sizeof b),
      memcpy(found, &indices, sizeof found);
  for (uint32_t& each : found) each = both[each];
  return memcpy(&a, found, sizeof a), a;
}

inline Vec dot_pairs(Vec sums, Bits a, Bits b) {
  sums += bit_cast<Vec>(a & 0xffff0000) * bit_cast<Vec>(b & 0xffff0000);
  return sums + bit_cast<Vec>(a << 16) * bit_cast<Vec>(b << 16);
}

inline void fence() {}

thread_local Bits registers[8][16];

// The emulated registers start as NaNs, so that a test notices one that is never set.
struct TileRegisters {
  TileRegisters() { memset(registers, 0xff, sizeof registers); }
};

inline void tile_zero(int tile) { memset(registers[tile], 0, sizeof registers[tile]); }

inline void tile_load(int tile, const void* from, int stride) {
  for (int i = 0; i < 16; ++i)
    memcpy(&registers[tile][i], static_cast<const char*>(from) + i * stride, sizeof(Bits));
}

inline void tile_store(int tile, void* to, int stride) {
  for (int i = 0; i < 16; ++i)
    memcpy(static_cast<char*>(to) + i * stride, &registers[tile][i], sizeof(Bits));
}

inline void tile_dot(int sums, int a, int b) {
  for (int i = 0; i < 16; ++i) {
    Vec row = bit_cast<Vec>(registers[sums][i]);
    for (int k = 0; k < 16; ++k) row = dot_pairs(row, Bits{} + registers[a][i][k], registers[b][k]);
    registers[sums][i] = bit_cast<Bits>(row);
  }
}

#define FASTNORM_TILE_ZERO tile_zero
#define FASTNORM_TILE_LOAD tile_load
#define FASTNORM_TILE_STORE tile_store
#define FASTNORM_TILE_DOT tile_dot

#endif

}  // namespace
}  // namespace fastnorm
