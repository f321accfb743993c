// What the dense convolutions share: their weights as a matrix, and the places of their outputs.
#pragma once

#include <atomic>

#include "conv/conv.h"
#include "conv/panels.h"
#include "conv/table.h"
#include "core/thread_pool.h"

namespace fastnorm {

// A multiple of every instruction set's panel width.
constexpr int kColumnUnit = 2 * kMaxLanes;

// Cuts `size` into at least `pieces`, each of which makes `tasks` tasks, and into more if a thread
// would be idle. The cut follows the thread count, so no sum's order may depend on it.
inline Cut for_all_threads(int64_t size, int64_t pieces, int64_t unit, int64_t tasks) {
  return {size, std::max(pieces, ceil_div(thread_count(), tasks)), unit};
}

// Weights seen as [planes, rows, columns, channels, filters], for each group. Other strides flip,
// subsample and transpose them, which turns an input gradient into convolutions.
struct Weights {
  const float* data;
  int64_t plane_stride, row_stride, column_stride, channel_stride, filter_stride, group_stride;
  fastnorm_panels* kept = nullptr;

  const float* at(int64_t plane, int64_t row, int64_t column) const {
    return data + plane * plane_stride + row * row_stride + column * column_stride;
  }
  // Part of a tap, to be packed into panels of `depth` rows.
  Matrix part(const float* tap, int64_t channel, int channels, int64_t filter, int filters,
              int depth) const {
    const float* first = tap + channel * channel_stride + filter * filter_stride;
    return {first, channel_stride, filter_stride, channels, filters, depth};
  }
};

// The packed weights, in `size` floats: from the cache if there is one, and else packed into `own`.
// `method` tells apart the ways to pack the same weights.
template <class Pack>
const float* packed(const Conv& conv, const Weights& w, int method, int64_t size, Scratch& own,
                    Pack pack) {
  if (!w.kept) return pack(own.reserve(size)), own.data();
  return w.kept->find(
      {method, active_isa().lanes, reinterpret_cast<intptr_t>(w.data), w.plane_stride, w.row_stride,
       w.column_stride, w.channel_stride, conv.planes.kernel, conv.rows.kernel, conv.columns.kernel,
       conv.channels, conv.filters},
      size, pack);
}

// Steps through [images, planes, rows, columns].
struct Cursor {
  int64_t planes, rows, columns, image, plane, row, column;

  Cursor(int64_t depth, int64_t height, int64_t width, int64_t index)
      : planes(depth),
        rows(height),
        columns(width),
        image(index / width / height / depth),
        plane(index / width / height % depth),
        row(index / width % height),
        column(index % width) {}
  // Steps through a convolution's output pixels.
  Cursor(const Conv& conv, int64_t pixel)
      : Cursor(conv.planes.outputs, conv.rows.outputs, conv.columns.outputs, pixel) {}

  // Advances `count` pixels, and calls visit(pixels done, length) for each run within one row.
  template <class Visit>
  void for_each_run(int64_t count, Visit visit) {
    for (int64_t done = 0, length; done < count; done += length) {
      length = std::min(count - done, columns - column);
      visit(done, static_cast<int>(length));
      if ((column += length) < columns) continue;
      column = 0;
      if (++row == rows) row = 0, ++plane;
      if (plane == planes) plane = 0, ++image;
    }
  }
};

// Records whether all sums are finite. Tasks `show` it their sums while those are in the cache.
class FiniteCheck {
 public:
  explicit FiniteCheck(bool needed) : needed_(needed) {}

  void show(const float* sums, int64_t stride, int rows, int width) {
    if (needed_ && !active_isa().all_finite(sums, stride, rows, width)) passed_ = false;
  }
  bool is_needed() const { return needed_; }
  bool passed() const { return passed_; }

 private:
  const bool needed_;
  std::atomic<bool> passed_{true};
};

// Where a convolution's output pixels lie, within its sink.
struct Outputs {
  Sink& sink;
  float* data;
  int64_t image_stride, plane_stride, row_stride, column_stride;

  float* at(int64_t image, int64_t plane, int64_t row, int64_t column) const {
    return data + image * image_stride + plane * plane_stride + row * row_stride +
           column * column_stride;
  }
  float* at(const Cursor& c) const { return at(c.image, c.plane, c.row, c.column); }
};

}  // namespace fastnorm
