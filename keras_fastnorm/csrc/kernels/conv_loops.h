// The matrix product in a convolution's weight gradient, over one block. isa.h gives its formula.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd.h"

namespace fastnorm {
namespace {

constexpr int kPanelColumns = 2 * kLanes;

// Copies dy into panels of [pixels, kPanelColumns], which the product reads in order.
void pack_panels(const Block b) {
  Vec totals[kBlockColumns / kLanes] = {};
  const int vectors = (b.columns + kLanes - 1) / kLanes;
  for (int p = 0; p < b.pixels; ++p) {
    const float* row = b.dy + p * b.dy_stride;
    const auto put = [&](unsigned at, Vec v) FASTNORM_LAMBDA {
      store(b.panels + (at / 2 * b.pixels + p) * kPanelColumns + at % 2 * kLanes, v);
    };
    for_each_vector(b.columns, [&](int j, int n) FASTNORM_LAMBDA {
      fetch(row + j, 4 * b.dy_stride);
      const Vec v = load(row + j, n);
      put(static_cast<unsigned>(j) / kLanes, v);
      if (b.column_sums) totals[static_cast<unsigned>(j) / kLanes] += v;
    });
    if (vectors % 2) put(vectors, Vec{});
  }
  for (int i = 0; b.column_sums && i < vectors; ++i) {
    store(b.column_sums + i * kLanes, load(b.column_sums + i * kLanes) + totals[i]);
  }
}

// Twelve sums, two operands and a broadcast fill the sixteen registers of AVX2.
FASTNORM_INLINE void multiply_panel(int pixels, const float* a, const float* b, float* sums,
                                    int stride) {
  Vec left[kPanelRows] = {}, right[kPanelRows] = {};
#pragma GCC unroll 4
  for (int p = 0; p < pixels; ++p, a += kBlockStride, b += kPanelColumns) {
    const Vec first = load(b), second = load(b + kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kPanelRows; ++i) {
      const Vec x = splat(a[i]);
      left[i] = mul_add(x, first, left[i]);
      right[i] = mul_add(x, second, right[i]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kPanelRows; ++i, sums += stride) {
    store(sums, load(sums) + left[i]);
    store(sums + kLanes, load(sums + kLanes) + right[i]);
  }
}

void multiply_block(const Block& block) {
  const Block b = block;
  pack_panels(b);
  for (int i = 0; i < b.rows; i += kPanelRows) {
    for (int j = 0; j < b.columns; j += kPanelColumns) {
      multiply_panel(b.pixels, b.patches + i, b.panels + j * b.pixels,
                     b.sums + i * b.sums_stride + j, b.sums_stride);
    }
  }
}

}  // namespace
}  // namespace fastnorm
