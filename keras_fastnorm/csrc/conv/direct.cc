// y = patches * weights, and dweights = patches^T * dy, where each output pixel has a patch of
// the inputs that it reads. A task copies a few patches at a time into a block that fits the
// cache, so they are never made whole.
#include "conv/direct.h"

#include <cstring>
#include <vector>

#include "conv/partial_sums.h"
#include "core/thread_pool.h"

namespace fastnorm::direct {
namespace {

constexpr int64_t kBlockPixels = 192, kBlockDepth = 256, kBlockRows = 192;

// An image's runs are a few floats long, and a call to memcpy would take longer than the copy.
inline void copy_floats(const float* from, int64_t size, float* to) {
  constexpr int kPiece = 8;
  if (size < kPiece || size > 4 * kPiece) {
    std::memcpy(to, from, size * sizeof(float));
    return;
  }
  for (int64_t i : {int64_t{0}, size - kPiece})
    std::memcpy(to + i, from + i, kPiece * sizeof(float));
  if (size <= 2 * kPiece) return;
  for (int64_t i : {int64_t{kPiece}, size - 2 * kPiece})
    std::memcpy(to + i, from + i, kPiece * sizeof(float));
}

// Copies elements [begin, end) of patches.
class Patches {
 public:
  Patches(const Conv& conv, int64_t begin, int64_t end)
      : conv_(conv), stride_(spread(end - begin)) {
    const int64_t row = int64_t{conv.columns.kernel} * conv.channels;
    for (int64_t at = begin; at < end; at += runs_.back().length) {
      runs_.push_back({at / row, at % row, std::min(row - at % row, end - at), at - begin});
    }
  }

  int64_t stride() const { return stride_; }

  void copy(const float* x, int64_t pixel, int count, float* block) const {
    const Window &rows = conv_.rows, &columns = conv_.columns;
    const int64_t line = int64_t{columns.inputs} * conv_.channels;
    for (int done = 0, pixels; done < count; done += pixels) {
      const Cursor at(rows.outputs, columns.outputs, pixel + done);
      pixels = static_cast<int>(std::min<int64_t>(count - done, columns.outputs - at.column));
      const int64_t left = (at.column * columns.stride - columns.before) * conv_.channels;
      for (const Run& run : runs_) {
        const int64_t y = at.row * rows.stride - rows.before + run.kernel_row;
        const bool inside = y >= 0 && y < rows.inputs;
        copy_along(inside ? x + (at.image * rows.inputs + y) * line : x, inside ? line : 0,
                   left + run.offset, run.length, pixels, block + done * stride_ + run.place);
      }
    }
  }

 private:
  // Elements that lie side by side in x: part of one row of the kernel.
  struct Run {
    int64_t kernel_row, offset, length, place;
  };

  // Copies one run for each of some pixels in a row, with zeros outside [0, size).
  void copy_along(const float* line, int64_t size, int64_t start, int64_t length, int pixels,
                  float* to) const {
    const int64_t step = int64_t{conv_.columns.stride} * conv_.channels, stride = stride_;
    for (; pixels > 0; --pixels, start += step, to += stride) {
      if (start >= 0 && start + length <= size) {
        copy_floats(line + start, length, to);
        continue;
      }
      std::fill_n(to, length, 0.f);
      const int64_t first = std::max<int64_t>(start, 0), end = std::min(start + length, size);
      if (first < end) std::copy(line + first, line + end, to + (first - start));
    }
  }

  const Conv& conv_;
  const int64_t stride_;
  std::vector<Run> runs_;
};

// Whether x is its own patches.
bool is_pointwise(const Conv& conv) {
  const auto plain = [](const Window& w) {
    return w.kernel == 1 && w.stride == 1 && w.before == 0 && w.inputs == w.outputs;
  };
  return plain(conv.rows) && plain(conv.columns);
}

// The first rows are needed too soon to be worth fetching.
Region later_rows(Region all) {
  constexpr int kSkip = 2 * kRowUnit;
  if (all.rows <= kSkip) return {};
  return {all.data + kSkip * all.stride, all.stride, all.rows - kSkip, all.width};
}

// A task takes a block of pixels and a group of filters. No sum's order depends on that cut, so
// it may follow the number of threads.
class Forward {
 public:
  explicit Forward(const Conv& conv)
      : conv_(conv),
        depths_(Cut::at_most(conv.patch(), kBlockDepth, 1)),
        columns_(Cut::at_most(conv.filters, kBlockColumns, kColumnUnit)),
        pixels_(cut_pixels(conv.pixels())),
        groups_(columns_.count, std::min(columns_.count, ceil_div(tasks(), pixels_.count)), 1),
        width_(round_up(conv.filters, kColumnUnit)),
        panels_(conv.patch() * width_) {}

  void run(const float* x, const Weights& weights, const float* bias, const Outputs& y) const {
    parallel_for(depths_.count * columns_.count,
                 [&](int64_t i) { pack(weights, i / columns_.count, i % columns_.count); });
    parallel_for(pixels_.count * groups_.count, [&](int64_t task) { compute(task, x, bias, y); });
  }

 private:
  static int64_t tasks() { return 8 * thread_count(); }
  static Cut cut_pixels(int64_t pixels) {
    return Cut::at_most(pixels, std::clamp<int64_t>(pixels / tasks(), 48, kBlockPixels), kRowUnit);
  }

  float* panels(int64_t depth, int64_t column) const {
    return panels_.data() + depths_.begin(depth) * width_ +
           columns_.begin(column) * depths_.width(depth);
  }

  void pack(const Weights& weights, int64_t depth, int64_t column) const {
    const ConvLoops& loops = active_isa().conv;
    const int64_t begin = depths_.begin(depth), end = depths_.end(depth);
    for (int64_t at = begin; at < end;) {
      const int64_t tap = at / conv_.channels, channel = at % conv_.channels;
      const int count = static_cast<int>(std::min(conv_.channels - channel, end - at));
      loops.pack(
          weights.part(tap / conv_.columns.kernel, tap % conv_.columns.kernel, channel, count,
                       columns_.begin(column), columns_.width(column), depths_.width(depth)),
          panels(depth, column) + (at - begin) * loops.panel_columns, nullptr);
      at += count;
    }
  }

  void compute(int64_t task, const float* x, const float* bias, const Outputs& y) const {
    const int64_t block = task % pixels_.count, group = task / pixels_.count;
    const int64_t pixel = pixels_.begin(block), filters = conv_.filters;
    const int64_t left = columns_.begin(groups_.begin(group));
    const int64_t width = columns_.end(groups_.end(group) - 1) - left;
    const int count = pixels_.width(block);
    const bool in_place = y.column_stride == filters &&
                          y.row_stride == conv_.columns.outputs * filters &&
                          y.image_stride == conv_.rows.outputs * y.row_stride;
    const int64_t room = count * spread(depths_.length);
    float* const patches = task_scratch(room + (in_place ? 0 : count * spread(width)));
    float* const out = in_place ? y.data + pixel * filters + left : patches + room;

    Product product{};
    product.rows = count;
    product.out_stride = in_place ? filters : spread(width);
    for (int64_t depth = 0; depth < depths_.count; ++depth) {
      product.depth = depths_.width(depth);
      if (is_pointwise(conv_)) {
        product.a = x + pixel * conv_.channels + depths_.begin(depth);
        product.a_stride = conv_.channels;
      } else {
        const Patches source(conv_, depths_.begin(depth), depths_.end(depth));
        source.copy(x, pixel, count, patches);
        product.a = patches;
        product.a_stride = source.stride();
      }
      for (int64_t column = groups_.begin(group); column < groups_.end(group); ++column) {
        product.panels = panels(depth, column);
        product.columns = columns_.width(column);
        product.out = out + (columns_.begin(column) - left);
        product.start = depth ? product.out : bias ? bias + columns_.begin(column) : nullptr;
        product.start_stride = depth ? product.out_stride : 0;
        const bool new_x = is_pointwise(conv_) && column == groups_.begin(group);
        const bool new_y = in_place && depth == 0;
        product.ahead[0] = later_rows({product.a, product.a_stride, new_x * count, product.depth});
        product.ahead[1] = later_rows({product.out, filters, new_y * count, product.columns});
        active_isa().conv.multiply(product);
      }
    }
    if (in_place) return;
    Cursor at(conv_.rows.outputs, conv_.columns.outputs, pixel);
    for (int i = 0; i < count; ++i, at.advance()) {
      std::copy_n(out + i * product.out_stride, width, y.at(at.image, at.row, at.column) + left);
    }
  }

  const Conv& conv_;
  const Cut depths_, columns_, pixels_, groups_;
  const int64_t width_;
  const Scratch panels_;
};

}  // namespace

void convolve(const Conv& conv, const float* x, const Weights& weights, const float* bias,
              const Outputs& y) {
  Forward(conv).run(x, weights, bias, y);
}

// A task takes one tile of dweights and one part of the pixels.
void weight_gradient(const Conv& conv, const float* x, const float* dy, float* dweights,
                     float* dbias) {
  const Cut rows = Cut::at_most(conv.patch(), kBlockRows, kRowUnit);
  const Cut columns = Cut::at_most(conv.filters, kBlockColumns, kColumnUnit);
  const int64_t tiles = rows.count * columns.count, filters = conv.filters;
  const Cut parts = parts_of(conv.pixels(), 768, tiles);
  const PartialSums sums(conv, parts.count, dweights, dbias);
  // Rows that lie far apart, or a multiple of 512 bytes, would crowd a few of the cache's sets.
  const bool in_place = is_pointwise(conv) && rows.count == 1 && conv.channels % 128 != 0;
  parallel_for(tiles * parts.count, [&](int64_t task) {
    const int64_t part = task / tiles, row = task % rows.count, column = task % tiles / rows.count;
    const int64_t left = columns.begin(column);
    const Patches source(conv, rows.begin(row), rows.end(row));
    float* const patches = task_scratch(kBlockPixels * (source.stride() + columns.length));
    float* const panels = patches + kBlockPixels * source.stride();
    float* const bias = row == 0 ? sums.bias(part) + left : nullptr;
    if (bias) std::fill_n(bias, columns.width(column), 0.f);

    Product product{};
    product.a = patches, product.a_stride = in_place ? conv.channels : source.stride();
    product.transposed = true;
    product.panels = panels;
    product.out = sums.weights(part) + rows.begin(row) * filters + left;
    product.out_stride = product.start_stride = filters;
    product.rows = rows.width(row), product.columns = columns.width(column);
    const Cut blocks = Cut::at_most(parts.end(part) - parts.begin(part), kBlockPixels, 1);
    for (int64_t i = 0; i < blocks.count; ++i) {
      const int64_t pixel = parts.begin(part) + blocks.begin(i);
      const int count = product.depth = blocks.width(i);
      if (in_place) {
        product.a = x + pixel * conv.channels + rows.begin(row);
      } else {
        source.copy(x, pixel, count, patches);
      }
      active_isa().conv.pack(
          {dy + pixel * filters + left, filters, 1, count, product.columns, count}, panels, bias);
      const int next = i + 1 < blocks.count ? blocks.width(i + 1) : 0;
      const int64_t then = next ? pixel + count : pixel;
      product.ahead[0] = {dy + then * filters + left, filters, next, product.columns};
      if (is_pointwise(conv)) {
        const float* inputs = x + then * conv.channels + rows.begin(row);
        product.ahead[1] = {inputs, conv.channels, next, product.rows};
      }
      active_isa().conv.multiply(product);
      product.start = product.out;
    }
  });
  sums.merge();
}

}  // namespace fastnorm::direct
