// The frameworks' dropout masks, element for element. The compiler vectorizes these plain loops.
#pragma once

#include "core/simd.h"
#include "dropout/philox.h"
#include "dropout/table.h"

namespace fastnorm {
namespace {

FASTNORM_INLINE float uniform_of(uint32_t mantissa) {
  return static_cast<float>(static_cast<int32_t>(mantissa)) * 0x1p-23f;
}

// As TensorFlow's `stateless_dropout`.
void philox_factors(const NoiseOperands& operands, int64_t first, int count, float* factors) {
  const NoiseOperands o = operands;
  const uint32_t low = static_cast<uint32_t>(first), high = static_cast<uint32_t>(first >> 32);
  for (int i = 0; i < count; ++i, factors += 4) {
    uint32_t x[4] = {low + i, high + (low + i < low), o.stream[0], o.stream[1]};
    philox_rounds(x, o.key[0], o.key[1]);
    for (int j = 0; j < 4; ++j) factors[j] = uniform_of(x[j] & 0x7fffff) >= o.rate ? o.scale : 0;
  }
}

// As JAX's `bernoulli`, on Threefry2x32-20 of each element's index.
void threefry_factors(const NoiseOperands& operands, int64_t first, int count, float* factors) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const NoiseOperands o = operands;
  const uint32_t keys[] = {o.key[0], o.key[1], o.key[0] ^ o.key[1] ^ 0x1BD11BDA};
  const uint32_t low = static_cast<uint32_t>(first), high = static_cast<uint32_t>(first >> 32);
  for (int i = 0; i < count; ++i) {
    uint32_t a = high + (low + i < low) + keys[0], b = low + i + keys[1];
#pragma GCC unroll 20
    for (int round = 0; round < 20; ++round) {
      const int by = kRotations[round % 8], turn = round / 4 + 1;
      a += b, b = (b << by | b >> (32 - by)) ^ a;
      if (round % 4 == 3) a += keys[turn % 3], b += keys[(turn + 1) % 3] + turn;
    }
    factors[i] = uniform_of((a ^ b) >> 9) < o.keep ? o.scale : 0;
  }
}

void bit_factors(const NoiseOperands& operands, int64_t first, int count, float* factors) {
  using Eight = uint32_t __attribute__((vector_size(32)));
  const NoiseOperands o = operands;
  for (int i = 0; i < count; ++i, factors += 8) {
    const Eight bits = (Eight{} + o.bits[first + i]) >> Eight{0, 1, 2, 3, 4, 5, 6, 7} & 1;
    const Eight values = -bits & bit_cast<uint32_t>(o.scale);
    memcpy(factors, &values, sizeof values);
  }
}

void drop(const float* x, const float* factors, const float* residual, int count, float* y) {
  for_each_vector(count, [&](int i, int n) FASTNORM_LAMBDA {
    const Vec factor = load(factors + i, n), kept = factor == 0 ? Vec{} : load(x + i, n) * factor;
    store(y + i, residual ? kept + load(residual + i, n) : kept, n);
  });
}

constexpr DropoutLoops kDropoutLoops = {philox_factors, threefry_factors, bit_factors, drop};

}  // namespace
}  // namespace fastnorm
