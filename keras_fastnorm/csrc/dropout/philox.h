// Philox4x32-10, from "Parallel Random Numbers: As Easy as 1, 2, 3" (Salmon and others, 2011).
#pragma once

#include <cstdint>

namespace fastnorm {
namespace {

// Turns each of some counters into four random words. `multiply` gives both halves of a product.
template <class Word, int Count, class Multiply>
inline __attribute__((always_inline)) void philox_rounds(Word (&counters)[Count][4],
                                                         const uint32_t (&key)[2],
                                                         Multiply multiply) {
#pragma GCC unroll 10
  for (uint32_t round = 0; round < 10; ++round) {
    for (auto& x : counters) {
      Word low[2], high[2];
      multiply(x[0], 0xD2511F53, low[0], high[0]), multiply(x[2], 0xCD9E8D57, low[1], high[1]);
      x[0] = high[1] ^ x[1] ^ (key[0] + round * 0x9E3779B9), x[1] = low[1];
      x[2] = high[0] ^ x[3] ^ (key[1] + round * 0xBB67AE85), x[3] = low[0];
    }
  }
}

}  // namespace
}  // namespace fastnorm
