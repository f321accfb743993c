// Philox4x32-10, from "Parallel Random Numbers: As Easy as 1, 2, 3" (Salmon and others, 2011).
#pragma once

#include <cstdint>

namespace fastnorm {
namespace {

// Turns a counter into four random words.
inline __attribute__((always_inline)) void philox_rounds(uint32_t (&x)[4], uint32_t key0,
                                                         uint32_t key1) {
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64_t first = uint64_t{0xD2511F53} * x[0], second = uint64_t{0xCD9E8D57} * x[2];
    x[0] = static_cast<uint32_t>(second >> 32) ^ x[1] ^ key0, x[1] = static_cast<uint32_t>(second);
    x[2] = static_cast<uint32_t>(first >> 32) ^ x[3] ^ key1, x[3] = static_cast<uint32_t>(first);
  }
}

}  // namespace
}  // namespace fastnorm
