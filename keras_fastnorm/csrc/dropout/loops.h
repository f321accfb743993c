// The frameworks' dropout masks, element for element.
#pragma once

#include "core/simd.h"
#include "dropout/philox.h"
#include "dropout/table.h"

namespace fastnorm {
namespace {

// Each round depends on the last, so several vectors go through them side by side.
constexpr int kChains = 2;

FASTNORM_INLINE Vec uniform_of(Bits mantissa) { return bit_cast<Vec>(mantissa | 0x3f800000) - 1.f; }

// The low and high 32 bits of first + offset, in each lane.
FASTNORM_INLINE void count_from(int64_t first, Bits offsets, Bits& low, Bits& high) {
  const uint32_t start = static_cast<uint32_t>(first);
  low = offsets + start;
  high = static_cast<uint32_t>(first >> 32) - bit_cast<Bits>(low < start);
}

// As TensorFlow's `stateless_dropout`. A counter gives four neighbours, which is why the lanes take
// the counters in an order that `transpose_fours` then undoes.
void philox_factors(const NoiseOperands& operands, int64_t first, int count, float* factors) {
  const NoiseOperands o = operands;
  Bits order{};
  for (int lane = 0; lane < kLanes; ++lane) order[lane] = lane % 4 * (kLanes / 4) + lane / 4;
  for (int i = 0; i < count; i += kChains * kLanes) {
    Bits x[kChains][4];
    for (int c = 0; c < kChains; ++c) {
      count_from(first + i + c * kLanes, order, x[c][0], x[c][1]);
      x[c][2] = Bits{} + o.stream[0], x[c][3] = Bits{} + o.stream[1];
    }
    philox_rounds(x, o.key, [](Bits a, uint32_t b, Bits& low, Bits& high) FASTNORM_LAMBDA {
      multiply_wide(a, b, low, high);
    });
    for (auto& words : x) {
      transpose_fours(words);
      for (const Bits word : words)
        store(factors, uniform_of(word & 0x7fffff) >= o.rate ? splat(o.scale) : Vec{}),
            factors += kLanes;
    }
  }
}

// As JAX's `bernoulli`, on Threefry2x32-20 of each element's index.
void threefry_factors(const NoiseOperands& operands, int64_t first, int count, float* factors) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const NoiseOperands o = operands;
  const uint32_t keys[] = {o.key[0], o.key[1], o.key[0] ^ o.key[1] ^ 0x1BD11BDA};
  Bits order{};
  for (int lane = 0; lane < kLanes; ++lane) order[lane] = lane;
  for (int i = 0; i < count; i += 2 * kChains * kLanes) {
    Bits a[2 * kChains], b[2 * kChains];
    for (int c = 0; c < 2 * kChains; ++c) {
      count_from(first + i + c * kLanes, order, b[c], a[c]);
      a[c] += keys[0], b[c] += keys[1];
    }
#pragma GCC unroll 20
    for (int round = 0; round < 20; ++round) {
      const int by = kRotations[round % 8], turn = round / 4 + 1;
      for (int c = 0; c < 2 * kChains; ++c) {
        a[c] += b[c], b[c] = (b[c] << by | b[c] >> (32 - by)) ^ a[c];
        if (round % 4 == 3) a[c] += keys[turn % 3], b[c] += keys[(turn + 1) % 3] + turn;
      }
    }
    for (int c = 0; c < 2 * kChains; ++c, factors += kLanes)
      store(factors, uniform_of((a[c] ^ b[c]) >> 9) < o.keep ? splat(o.scale) : Vec{});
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
