// Cuts a tensor into tasks, and tasks into tiles.
//
// The cut depends on the shape alone, and partial sums are merged in a fixed order, so results
// don't depend on the number of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "norm/table.h"

namespace fastnorm {

// A tensor seen as [outer, channels, inner].
struct Extent {
  int64_t outer, channels, inner;

  int64_t per_channel() const { return outer * inner; }
  int64_t size() const { return per_channel() * channels; }
};

// Two layouts:
// - Interleaved (channels last, or short planes): rows of `columns()` elements that repeat the
//   same channels. Short rows are joined, to fill whole vectors.
// - Planar: each plane is read as rows of kPlaneWidth elements of its one channel.
// A task is one part of the rows (or of a channel's elements), in one group of columns.
class Tiling {
 public:
  explicit Tiling(Extent extent) : extent_(extent), planar_(extent.inner >= kPlaneWidth) {
    int64_t least;
    if (planar_) {
      repeat_ = kPlaneWidth;
      columns_ = extent.channels * kPlaneWidth;
      groups_ = extent.channels;
      length_ = extent.per_channel();
      least = kTaskElements;
    } else {
      repeat_ = extent.inner;
      columns_ = extent.channels * extent.inner;
      if (columns_ < kShortRow) {
        columns_ = std::lcm<int64_t>(columns_, kMaxLanes);
        columns_ *= ceil_div(kShortRow, columns_);
      }
      groups_ = ceil_div(columns_, kMaxTileWidth);
      length_ = ceil_div(extent.size(), columns_);
      least = std::max<int64_t>(kTileRows, kTaskElements / columns_);
    }
    part_length_ = std::max(least, ceil_div(length_, ceil_div(kMaxTasks, groups_)));
    parts_ = ceil_div(length_, part_length_);
  }

  int64_t columns() const { return columns_; }
  int64_t parts() const { return parts_; }
  int64_t tasks() const { return parts_ * groups_; }
  int64_t part_of(int64_t task) const { return task / groups_; }
  // Waking a thread costs more than a small tensor does.
  bool worth_threads() const { return extent_.size() >= 2 * kTaskElements; }

  // Calls visit(column, channel) for every column, in order.
  template <class Visit>
  void for_each_column(Visit visit) const {
    for (int64_t column = 0; column < columns_;) {
      for (int64_t channel = 0; channel < extent_.channels; ++channel) {
        for (int64_t i = 0; i < repeat_; ++i) visit(column++, channel);
      }
    }
  }

  template <class Visit>
  void for_each_tile(int64_t task, Visit visit) const {
    const int64_t group = task % groups_, begin = part_of(task) * part_length_;
    const int64_t end = std::min(begin + part_length_, length_);
    if (!planar_) {
      const int64_t column = group * kMaxTileWidth;
      cut(begin * columns_ + column, std::min(end * columns_, extent_.size()), columns_, column,
          std::min<int64_t>(kMaxTileWidth, columns_ - column), visit);
      return;
    }
    for (int64_t at = begin; at < end;) {
      const int64_t plane = at / extent_.inner, within = at % extent_.inner;
      const int64_t count = std::min(extent_.inner - within, end - at);
      const int64_t offset = (plane * extent_.channels + group) * extent_.inner + within;
      cut(offset, offset + count, kPlaneWidth, group * kPlaneWidth, kPlaneWidth, visit);
      at += count;
    }
  }

 private:
  static constexpr int64_t kPlaneWidth = 32;
  static constexpr int64_t kShortRow = 64;
  static constexpr int64_t kTileRows = 128;  // bounds the error of float sums
  static constexpr int64_t kTaskElements = 1 << 15;
  static constexpr int64_t kMaxTasks = 256;

  // Tiles the rows that start at `offset`, `stride` apart, up to element `end`.
  template <class Visit>
  static void cut(int64_t offset, int64_t end, int64_t stride, int64_t column, int64_t width,
                  Visit visit) {
    while (offset + width <= end) {
      const int64_t rows = std::min(kTileRows, (end - offset - width) / stride + 1);
      visit(Tile{offset, stride, column, static_cast<int>(rows), static_cast<int>(width)});
      offset += rows * stride;
    }
    if (offset < end) visit(Tile{offset, stride, column, 1, static_cast<int>(end - offset)});
  }

  Extent extent_;
  bool planar_;
  int64_t repeat_, columns_, groups_, length_, part_length_, parts_;
};

}  // namespace fastnorm
