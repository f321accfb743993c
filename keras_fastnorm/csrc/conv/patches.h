// Each output pixel of a convolution has a patch: the inputs that it reads, in the weights' order.
#pragma once

#include <cstring>
#include <vector>

#include "conv/blocks.h"

namespace fastnorm {

// Whether it is 1x1 with no stride or padding, so that x already is the matrix of patches.
inline bool is_pointwise(const Conv& conv) {
  return conv.planes.is_plain() && conv.rows.is_plain() && conv.columns.is_plain();
}

// Copies elements [begin, end) of one group's patches.
class Patches {
 public:
  Patches(const Conv& conv, const Source& x, int group, int64_t begin, int64_t end)
      : conv_(conv), x_(x), left_(int64_t{group} * conv.channels), stride_(spread(end - begin)) {
    // A kernel row's inputs are contiguous in x, unless there are groups, dilation or a prologue.
    const bool rows = conv.groups == 1 && conv.columns.dilation == 1 && x.is_plain();
    const int64_t longest = int64_t{rows ? conv.columns.kernel : 1} * conv.channels;
    for (int64_t at = begin; at < end; at += runs_.back().length) {
      const int64_t tap = at / conv.channels, line = tap / conv.columns.kernel;
      runs_.push_back({line / conv.rows.kernel, line % conv.rows.kernel, tap % conv.columns.kernel,
                       left_ + at % conv.channels, at - begin,
                       static_cast<int>(std::min(longest - at % longest, end - at))});
    }
  }

  int64_t stride() const { return stride_; }

  void copy(int64_t pixel, int count, float* block) const {
    if (is_pointwise(conv_)) {
      return x_.read(pixel, 1, count, runs_[0].channel, runs_[0].length, block, stride_);
    }
    const Window &planes = conv_.planes, &rows = conv_.rows, &columns = conv_.columns;
    Cursor at(conv_, pixel);
    at.for_each_run(count, [&](int64_t done, int pixels) {
      for (const Run& run : runs_) {
        float* to = block + done * stride_ + run.place;
        const int64_t plane = planes.input(at.plane, run.plane), row = rows.input(at.row, run.row);
        if (!planes.has(plane) || !rows.has(row)) {
          clear(run, pixels, to);
          continue;
        }
        const int64_t line = (at.image * planes.inputs + plane) * rows.inputs + row;
        const auto along = x_.is_plain() ? &Patches::copy_along : &Patches::read_along;
        (this->*along)(run, line * columns.inputs, columns.input(at.column, run.column), pixels,
                       to);
      }
    });
  }

 private:
  // Elements that lie side by side in x, from one tap on.
  struct Run {
    int64_t plane, row, column, channel, place;
    int length;
  };

  // With few channels a run is a few floats, and a call to memcpy would outlast the copy.
  static void copy_floats(const float* from, int64_t size, float* to) {
    constexpr int kPiece = 8;
    if (size < kPiece) {
      for (int i = 0; i < kPiece - 1; ++i) {
        if (i < size) to[i] = from[i];
      }
      return;
    }
    if (size > 4 * kPiece) {
      std::memcpy(to, from, size * sizeof(float));
      return;
    }
    for (int64_t i : {int64_t{0}, size - kPiece})
      std::memcpy(to + i, from + i, kPiece * sizeof(float));
    if (size <= 2 * kPiece) return;
    for (int64_t i : {int64_t{kPiece}, size - 2 * kPiece})
      std::memcpy(to + i, from + i, kPiece * sizeof(float));
  }

  void clear(const Run& run, int64_t pixels, float* to) const {
    for (int64_t i = 0; i < pixels; ++i) std::fill_n(to + i * stride_, run.length, 0.f);
  }

  // copy_along and read_along copy one run for `pixels` outputs in a row, with zeros as padding.

  void copy_along(const Run& run, int64_t line, int64_t column, int pixels, float* to) const {
    const int64_t channels = x_.channels(), size = conv_.columns.inputs * channels;
    const int64_t step = conv_.columns.stride * channels, stride = stride_, length = run.length;
    const float* from = x_.x(line);
    int64_t start = column * channels + run.channel;
    for (; pixels > 0; --pixels, start += step, to += stride) {
      if (start >= 0 && start + length <= size) {
        copy_floats(from + start, length, to);
        continue;
      }
      std::fill_n(to, length, 0.f);
      const int64_t first = std::max<int64_t>(start, 0), end = std::min(start + length, size);
      if (first < end) std::copy(from + first, from + end, to + (first - start));
    }
  }

  void read_along(const Run& run, int64_t line, int64_t column, int pixels, float* to) const {
    const int64_t step = conv_.columns.stride;
    const auto reaching = [&](int64_t at) {
      return std::clamp<int64_t>(ceil_div(at - column, step), 0, pixels);
    };
    const int64_t first = reaching(0), end = reaching(conv_.columns.inputs);
    clear(run, first, to);
    x_.read(line + column + first * step, step, end - first, run.channel, run.length,
            to + first * stride_, stride_);
    clear(run, pixels - end, to + end * stride_);
  }

  const Conv& conv_;
  const Source& x_;
  const int64_t left_, stride_;
  std::vector<Run> runs_;
};

}  // namespace fastnorm
