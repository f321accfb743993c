// dweights = patches^T * dy, where each output pixel has a patch of the inputs that it read.
//
// A task takes one tile of dweights and one part of the pixels. It copies a few pixels at a time
// into blocks that fit the cache, so the patches are never made whole. The cut depends on the
// shape alone and the parts are summed in order, so results don't depend on the thread count.
#include "kernels/conv.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels/isa.h"
#include "kernels/thread_pool.h"

namespace fastnorm {
namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// [0, size) in `count` pieces of nearly equal length, a multiple of `unit`.
struct Cut {
  int64_t size, length, count;

  Cut(int64_t total, int64_t pieces, int64_t unit)
      : size(total),
        length(ceil_div(ceil_div(total, pieces), unit) * unit),
        count(ceil_div(total, length)) {}
  int64_t begin(int64_t i) const { return i * length; }
  int64_t end(int64_t i) const { return std::min(size, (i + 1) * length); }
};

// Uninitialized, and aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t size) : storage_(new float[size + kMaxLanes]) {}
  float* data() const {
    return storage_.get() + (-reinterpret_cast<uintptr_t>(storage_.get()) % 64) / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> storage_;
};

// A run of a patch's elements that lie side by side in x: part of one row of the kernel.
struct Run {
  int64_t kernel_row, offset, length, place;
};

std::vector<Run> runs_of(const Conv& conv, int64_t begin, int64_t end) {
  const int64_t row = int64_t{conv.columns.kernel} * conv.channels;
  std::vector<Run> runs;
  for (int64_t at = begin; at < end; at += runs.back().length) {
    runs.push_back({at / row, at % row, std::min(row - at % row, end - at), at - begin});
  }
  return runs;
}

void copy_patches(const Conv& conv, const float* x, const std::vector<Run>& runs, int64_t pixel,
                  int count, float* block) {
  const Window &rows = conv.rows, &columns = conv.columns;
  const int64_t line = int64_t{columns.inputs} * conv.channels;
  int64_t column = pixel % columns.outputs, row = pixel / columns.outputs % rows.outputs;
  int64_t image = pixel / columns.outputs / rows.outputs;
  for (int i = 0; i < count; ++i, block += kBlockStride) {
    const int64_t top = row * rows.stride - rows.before;
    const int64_t left = (column * columns.stride - columns.before) * conv.channels;
    for (const Run& run : runs) {
      const int64_t y = top + run.kernel_row, start = left + run.offset;
      const int64_t from = std::max<int64_t>(start, 0), to = std::min(start + run.length, line);
      const bool inside = y >= 0 && y < rows.inputs && from < to;
      if (!inside || to - from < run.length) std::fill_n(block + run.place, run.length, 0.f);
      if (inside) {
        std::memcpy(block + run.place + (from - start), x + (image * rows.inputs + y) * line + from,
                    (to - from) * sizeof(float));
      }
    }
    if (++column < columns.outputs) continue;
    column = 0;
    if (++row == rows.outputs) row = 0, ++image;
  }
}

class WeightGradient {
 public:
  explicit WeightGradient(const Conv& conv)
      : conv_(conv),
        rows_(patch(), ceil_div(patch(), kBlockRows), kPanelRows),
        columns_(conv.filters, ceil_div(conv.filters, kBlockColumns), 2 * kMaxLanes),
        parts_(pixels(), std::clamp<int64_t>(pixels() / kLeastPixels, 1, ceil_div(kTasks, tiles())),
               1),
        tile_size_((rows_.length + 1) * columns_.length),  // the last row is the bias's
        sums_(tiles() * parts_.count * tile_size_) {}

  void run(const float* x, const float* dy, float* dweights, float* dbias) const {
    parallel_for(tiles() * parts_.count, [&](int64_t task) { multiply(task, x, dy); });
    parallel_for(tiles(), [&](int64_t tile) { merge(tile, dweights, dbias); });
  }

 private:
  static constexpr int64_t kTasks = 32, kLeastPixels = 768;

  int64_t patch() const {
    return int64_t{conv_.rows.kernel} * conv_.columns.kernel * conv_.channels;
  }
  int64_t pixels() const { return conv_.images * conv_.rows.outputs * conv_.columns.outputs; }
  int64_t tiles() const { return rows_.count * columns_.count; }

  void multiply(int64_t task, const float* x, const float* dy) const {
    static thread_local const Scratch patches(kBlockPixels * kBlockStride);
    static thread_local const Scratch panels(kBlockPixels * kBlockColumns);
    const int64_t part = task / tiles(), row = task % rows_.count;
    const int64_t column = task % tiles() / rows_.count;
    const std::vector<Run> runs = runs_of(conv_, rows_.begin(row), rows_.end(row));
    float* sums = sums_.data() + task * tile_size_;
    std::fill_n(sums, tile_size_, 0.f);
    Block block{patches.data(),
                nullptr,
                panels.data(),
                sums,
                nullptr,
                conv_.filters,
                0,
                static_cast<int>(rows_.end(row) - rows_.begin(row)),
                static_cast<int>(columns_.end(column) - columns_.begin(column)),
                static_cast<int>(columns_.length)};
    if (row == 0) block.column_sums = sums + rows_.length * columns_.length;
    for (int i = 0; i < kBlockPixels; ++i) {
      std::fill_n(patches.data() + i * kBlockStride + block.rows, kPanelRows, 0.f);
    }
    const int64_t begin = parts_.begin(part), size = parts_.end(part) - begin;
    const Cut blocks(size, ceil_div(size, kBlockPixels), 1);
    for (int64_t i = 0; i < blocks.count; ++i) {
      const int64_t pixel = begin + blocks.begin(i);
      block.pixels = static_cast<int>(blocks.end(i) - blocks.begin(i));
      block.dy = dy + pixel * conv_.filters + columns_.begin(column);
      copy_patches(conv_, x, runs, pixel, block.pixels, patches.data());
      active_isa().multiply_block(block);
    }
  }

  void merge(int64_t tile, float* dweights, float* dbias) const {
    float* total = sums_.data() + tile * tile_size_;
    for (int64_t part = 1; part < parts_.count; ++part) {
      const float* sums = total + part * tiles() * tile_size_;
      for (int64_t i = 0; i < tile_size_; ++i) total[i] += sums[i];
    }
    const int64_t row = tile % rows_.count, column = tile / rows_.count;
    const int64_t left = columns_.begin(column), width = columns_.end(column) - left;
    for (int64_t i = rows_.begin(row); i < rows_.end(row); ++i) {
      std::copy_n(total + (i - rows_.begin(row)) * columns_.length, width,
                  dweights + i * conv_.filters + left);
    }
    if (row == 0) std::copy_n(total + rows_.length * columns_.length, width, dbias + left);
  }

  const Conv& conv_;
  const Cut rows_, columns_, parts_;
  const int64_t tile_size_;
  const Scratch sums_;
};

}  // namespace

void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dweights,
                          float* dbias) {
  if (conv.images > 0) return WeightGradient(conv).run(x, dy, dweights, dbias);
  const int64_t patch = int64_t{conv.rows.kernel} * conv.columns.kernel * conv.channels;
  std::fill_n(dweights, patch * conv.filters, 0.f);
  std::fill_n(dbias, conv.filters, 0.f);
}

}  // namespace fastnorm
