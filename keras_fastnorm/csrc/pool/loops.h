// The pools' inner loops. table.h gives their formulas.
#pragma once

#include "core/simd.h"
#include "pool/table.h"

namespace fastnorm {
namespace {

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr int kPoolAhead = 512;  // floats

void take_maximum(const PoolTerm* terms, int count, int channels, float* y, uint8_t* choices) {
  for_each_vector(channels, [&](int c, int n) FASTNORM_LAMBDA {
    Vec best = load(terms[0].values + c, n);
    Bits choice = Bits{} + static_cast<uint32_t>(terms[0].tap);
    for (int i = 1; i < count; ++i) {
      fetch(terms[i].values, c + kPoolAhead);
      const Vec v = load(terms[i].values + c, n);
      const auto wins = (v > best) | (v != v);
      best = wins ? v : best;
      choice = wins ? Bits{} + static_cast<uint32_t>(terms[i].tap) : choice;
    }
    store(y + c, best, n);
    const Bytes bytes = __builtin_convertvector(narrow(choice), Bytes);
    memcpy(choices + c, &bytes, n);
  });
}

void take_average(const PoolTerm* terms, int count, int channels, float* y) {
  for_each_vector(channels, [&](int c, int n) FASTNORM_LAMBDA {
    Vec sum{};
    for (int i = 0; i < count; ++i) {
      fetch(terms[i].values, c + kPoolAhead);
      sum += load(terms[i].values + c, n);
    }
    store(y + c, sum / static_cast<float>(count), n);
  });
}

void share_out(const PoolShare* shares, int count, int channels, const float* skip, float* dx) {
  for_each_vector(channels, [&](int c, int n) FASTNORM_LAMBDA {
    fetch(dx, c + kPoolAhead);
    if (skip) fetch(skip, c + kPoolAhead);
    Vec sum = skip ? load(skip + c, n) : Vec{};
    for (const PoolShare* s = shares; s < shares + count; ++s) {
      const Vec dy = load(s->gradients + c, n);
      if (!s->choices) {
        sum = mul_add(dy, splat(s->weight), sum);
        continue;
      }
      Bytes bytes{};
      memcpy(&bytes, s->choices + c, n);
      const Bits choice = widen(__builtin_convertvector(bytes, Bits16));
      sum += choice == static_cast<uint32_t>(s->tap) ? dy : Vec{};
    }
    store(dx + c, sum, n);
  });
}

}  // namespace
}  // namespace fastnorm
