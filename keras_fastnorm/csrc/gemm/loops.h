// The matrix product in float32, over one block. table.h gives its formula.
#pragma once

#include "fusion/clamp_loops.h"
#include "gemm/fetcher.h"

namespace fastnorm {
namespace {

constexpr int kPanelColumns = 2 * kLanes;
// A panel's sums take three quarters of the registers: AVX-512 and NEON have 32, the others 16.
#if defined(FASTNORM_NEON)
constexpr int kPanelRows = 12;
#else
constexpr int kPanelRows = kLanes == 16 ? 12 : 6;
#endif
static_assert(kRowUnit % kPanelRows == 0);

// Where column j, the first of a vector, of row k lies in panels of `depth` rows.
FASTNORM_INLINE float* in_panels(float* panels, int depth, int k, unsigned j) {
  return panels + (j / kPanelColumns * depth + k) * kPanelColumns + j % kPanelColumns;
}

void pack_columns(const Matrix m, float* panels) {
  const int vectors = pieces(m.columns, kLanes);
  for (int j = 0; j < vectors * kLanes; ++j) {
    float* to = in_panels(panels, m.depth, 0, j);
    if (j >= m.columns) {
      for (int k = 0; k < m.rows; ++k) to[k * kPanelColumns] = 0;
      continue;
    }
    const float* from = m.data + j * m.column_stride;
#pragma GCC unroll 4
    for (int k = 0; k < m.rows; ++k) to[k * kPanelColumns] = from[k * m.row_stride];
  }
}

void pack(const Matrix& matrix, float* panels, float* column_sums) {
  const Matrix m = matrix;
  if (m.column_stride != 1) return pack_columns(m, panels);
  Vec totals[kBlockColumns / kLanes] = {};
  for (int k = 0; k < m.rows; ++k) {
    const float* row = m.data + k * m.row_stride;
    for_each_vector(m.columns, [&](int j, int n) FASTNORM_LAMBDA {
      fetch(row + j, 4 * m.row_stride);
      const Vec v = load(row + j, n);
      store(in_panels(panels, m.depth, k, j), v);
      if (column_sums) totals[static_cast<unsigned>(j) / kLanes] += v;
    });
  }
  if (!column_sums) return;
  for_each_vector(m.columns, [&](int j, int n) FASTNORM_LAMBDA {
    store(column_sums + j, load(column_sums + j, n) + totals[j / kLanes], n);
  });
}

constexpr int kStepDepth = 16;  // rows of a panel between two fetches

template <int Rows, int Vectors, bool Transposed>
FASTNORM_INLINE void multiply_panel(const Product& p, const float* a, int column, float* out,
                                    int columns, Fetcher* fetchers) {
  const int64_t across = Transposed ? 1 : p.a_stride, along = Transposed ? p.a_stride : 1;
  const int64_t stride = p.out_stride;
  const float* b = p.panels + int64_t{column} * p.depth;
  Vec sums[Vectors][Rows] = {};
  for (int left = p.depth; left > 0; left -= kStepDepth) {
    if (fetchers) fetchers[0].step(), fetchers[1].step(), fetchers[2].step();
#pragma GCC unroll 2
    for (int k = left < kStepDepth ? left : kStepDepth; k > 0;
         --k, a += along, b += kPanelColumns) {
      const Vec right[2] = {load(b), load(b + (Vectors - 1) * kLanes)};
#pragma GCC unroll 12
      for (int i = 0; i < Rows; ++i) {
        const Vec factor = splat(a[i * across]);
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v) sums[v][i] = mul_add(factor, right[v], sums[v][i]);
      }
    }
  }
  const float* start = p.start;
  const int64_t start_stride = p.start_stride;
  if (start) start += start_stride ? out - p.out : column;
#pragma GCC unroll 2
  for (int v = 0; v < Vectors; ++v) {
    const int n = v + 1 < Vectors ? kLanes : columns - v * kLanes, j = v * kLanes;
    if (start) {
#pragma GCC unroll 12
      for (int i = 0; i < Rows; ++i) sums[v][i] += load(start + i * start_stride + j, n);
    }
    if (!Transposed && p.clamp) apply(p.clamp, sums[v], column + j, n, out - p.out + j, stride);
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) store(out + i * stride + j, sums[v][i], n);
  }
}

template <int Rows, bool Transposed>
void multiply_rows(const Product& p, int row, Fetcher* f) {
  const float* a = p.a + (Transposed ? row : row * p.a_stride);
  float* out = p.out + row * p.out_stride;
  for (int j = 0; j < p.columns; j += kPanelColumns) {
    const int left = p.columns - j;
    if (left >= kPanelColumns) {
      multiply_panel<Rows, 2, Transposed>(p, a, j, out + j, kPanelColumns, f);
    } else if (left > kLanes) {
      multiply_panel<Rows, 2, Transposed>(p, a, j, out + j, kLanes + (left & (kLanes - 1)), f);
    } else if (left == kLanes) {
      multiply_panel<Rows, 1, Transposed>(p, a, j, out + j, kLanes, f);
    } else {
      multiply_panel<Rows, 1, Transposed>(p, a, j, out + j, left & (kLanes - 1), f);
    }
  }
}

template <bool Transposed>
void multiply_all(const Product p) {
  const int steps =
      pieces(p.rows, kPanelRows) * pieces(p.columns, kPanelColumns) * pieces(p.depth, kStepDepth);
  Fetcher all[] = {{p.ahead[0], steps}, {p.ahead[1], steps}, {p.ahead[2], steps}};
  Fetcher* const f = p.ahead[0].rows || p.ahead[1].rows || p.ahead[2].rows ? all : nullptr;
  int row = 0;
  for (; row + kPanelRows <= p.rows; row += kPanelRows)
    multiply_rows<kPanelRows, Transposed>(p, row, f);
  if (kPanelRows > 8 && row + 8 <= p.rows) multiply_rows<8, Transposed>(p, row, f), row += 8;
  if (row + 4 <= p.rows) multiply_rows<4, Transposed>(p, row, f), row += 4;
  if (row + 2 <= p.rows) multiply_rows<2, Transposed>(p, row, f), row += 2;
  if (row < p.rows) multiply_rows<1, Transposed>(p, row, f);
}

void multiply(const Product& p) { p.transposed ? multiply_all<true>(p) : multiply_all<false>(p); }

constexpr GemmLoops kGemmLoops = {pack, kPanelColumns, multiply};

}  // namespace
}  // namespace fastnorm
