// Matrix products on one thread, with a right operand that is packed once for many of them.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/scratch.h"
#include "core/thread_pool.h"
#include "gemm/table.h"

namespace fastnorm {

struct MatrixView {
  const float* data;
  int64_t row_stride, column_stride = 1;

  MatrixView transposed() const { return {data, column_stride, row_stride}; }
  const float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

// Where a product goes: out = start + a * b. `start` is null, one row for all, or `out` itself.
struct Result {
  float* out;
  int64_t stride;
  const float* start = nullptr;
};

// Regions that a product prefetches for the work after it.
using Ahead = std::array<Region, 3>;

class Packed {
 public:
  // A range of columns must begin at a multiple of this.
  static constexpr int kUnit = 2 * kMaxLanes;
  static int64_t size(int64_t depth, int64_t columns) { return depth * round_up(columns, kUnit); }

  Packed(MatrixView b, int depth, int columns, float* memory);

  // a * b[depths, columns]. One of a's strides is 1, and `depths` is not empty.
  void multiply(MatrixView a, int rows, Range depths, Range columns, Result result,
                const Ahead& ahead = {}) const;
  void multiply(MatrixView a, int rows, Result result, const Ahead& ahead = {}) const {
    multiply(a, rows, {0, depth_}, {0, columns_}, result, ahead);
  }

 private:
  const float* panels_;
  int depth_, columns_;
};

// Some matrices of one depth, packed on all threads. `block(i)` gives the i-th one.
class PackedBlocks {
 public:
  template <class Block>
  PackedBlocks(int depth, const Cut& columns, Block block)
      : memory_(columns.count * Packed::size(depth, columns.length)), packed_(columns.count) {
    parallel_for(columns.count, [&](int64_t i) {
      float* panels = memory_.data() + i * Packed::size(depth, columns.length);
      packed_[i].emplace(block(i), depth, columns.width(i), panels);
    });
  }
  const Packed& operator[](int64_t i) const { return *packed_[i]; }

 private:
  Scratch memory_;
  std::vector<std::optional<Packed>> packed_;
};

inline void add_row(const float* __restrict from, int64_t size, float* __restrict to) {
  for (int64_t i = 0; i < size; ++i) to[i] += from[i];
}

// Copies a matrix into `to`, with its rows `spread(columns)` apart.
MatrixView copy_rows(MatrixView from, int64_t rows, int64_t columns, float* to);

}  // namespace fastnorm
