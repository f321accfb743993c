// What the dense convolutions share: cuts, scratch memory, and their weights as a matrix.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "conv/conv.h"
#include "conv/table.h"

namespace fastnorm {

// A multiple of every instruction set's panel width.
constexpr int kColumnUnit = 2 * kMaxLanes;

inline int64_t round_up(int64_t size, int64_t unit) { return ceil_div(size, unit) * unit; }

// An odd number of cache lines: rows this far apart spread over the cache's sets.
inline int64_t spread(int64_t size) { return (ceil_div(size, kMaxLanes) | 1) * kMaxLanes; }

// [0, size) in `count` pieces of nearly equal length, a multiple of `unit`.
struct Cut {
  int64_t size, length, count;

  Cut(int64_t total, int64_t pieces, int64_t unit)
      : size(total),
        length(round_up(ceil_div(total, pieces), unit)),
        count(ceil_div(total, length)) {}
  static Cut at_most(int64_t total, int64_t longest, int64_t unit) {
    return Cut(total, ceil_div(total, longest), unit);
  }
  int64_t begin(int64_t i) const { return i * length; }
  int64_t end(int64_t i) const { return std::min(size, (i + 1) * length); }
  int width(int64_t i) const { return static_cast<int>(end(i) - begin(i)); }
};

// Uninitialized, and aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t size = 0) { reserve(size); }
  // Loses the contents if it has to grow.
  float* reserve(int64_t size) {
    if (size > size_) storage_.reset(new float[size + kMaxLanes]), size_ = size;
    return data();
  }
  float* data() const {
    return storage_.get() + (-reinterpret_cast<uintptr_t>(storage_.get()) % 64) / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> storage_;
  int64_t size_ = 0;
};

// For use within one task.
inline float* task_scratch(int64_t size) {
  static thread_local Scratch scratch;
  return scratch.reserve(size);
}

// Weights seen as [rows, columns, channels, filters]. Other strides flip, thin and transpose
// them, which turns an input gradient into convolutions.
struct Weights {
  const float* data;
  int64_t row_stride, column_stride, channel_stride, filter_stride;

  // Part of one tap, to be packed into panels of `depth` rows.
  Matrix part(int64_t row, int64_t column, int64_t channel, int channels, int64_t filter,
              int filters, int depth) const {
    const int64_t tap = row * row_stride + column * column_stride;
    const float* first = data + tap + channel * channel_stride + filter * filter_stride;
    return {first, channel_stride, filter_stride, channels, filters, depth};
  }
};

// Where a convolution's output pixels lie.
struct Outputs {
  float* data;
  int64_t image_stride, row_stride, column_stride;

  float* at(int64_t image, int64_t row, int64_t column) const {
    return data + image * image_stride + row * row_stride + column * column_stride;
  }
};

// Steps through [images, rows, columns].
struct Cursor {
  int64_t rows, columns, image, row, column;

  Cursor(int64_t height, int64_t width, int64_t index)
      : rows(height),
        columns(width),
        image(index / width / height),
        row(index / width % height),
        column(index % width) {}
  void advance() {
    if (++column < columns) return;
    column = 0;
    if (++row == rows) row = 0, ++image;
  }
};

}  // namespace fastnorm
