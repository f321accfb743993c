// y = patches * weights, and dweights = patches^T * dy. A task copies a few patches at a time into
// a block that fits the cache, so the im2col matrix is never materialized.
#include "conv/direct.h"

#include "conv/blocks.h"
#include "conv/partial_sums.h"
#include "conv/patches.h"
#include "core/thread_pool.h"

namespace fastnorm::direct {
namespace {

constexpr int64_t kBlockPixels = 192, kBlockRows = 192;

// Whether reading the weights costs more than using them. Tasks then split the filters, and each
// packs its own weights. A pointwise convolution has no patches to copy again for each task, so
// there this pays for much smaller weights too: shared panels must travel between cores' caches.
// Cached weights need no packing, so the threads split whichever operand is larger.
bool has_few_pixels(const Conv& conv) {
  const int64_t images = conv.pixels() * (conv.channels + conv.filters);
  const int64_t least = !is_pointwise(conv) ? 2 * images : conv.panels ? images : images / 8;
  return conv.pixels() <= 256 && conv.patch() * conv.filters > least;
}

// Whether x and y are small enough to be in the cache already, where prefetches only cost time.
bool is_in_cache(const Conv& conv) {
  return conv.groups * conv.pixels() * (conv.channels + conv.filters) < 3 << 16;
}

void multiply(const Conv& conv, const Product& product) {
  (conv.tile ? conv.tile->multiply : active_isa().gemm.multiply)(product);
}

// A region without its first rows, which are needed too soon to be worth prefetching.
Region later_rows(Region all) {
  constexpr int kSkip = 2 * kRowUnit;
  if (all.rows <= kSkip) return {};
  return {all.data + kSkip * all.stride, all.stride, all.rows - kSkip, all.width};
}

// Has a product prefetch what the source will read next.
void fetch_inputs(const Source& x, int64_t pixel, int count, int64_t left, int width, Product& p) {
  p.ahead[0] = {x.x(pixel) + left, x.channels(), count, width};
  if (x.residual(0)) p.ahead[2] = {x.residual(pixel) + left, x.channels(), count, width};
}

// Computes one group's outputs. A task takes a run of pixel blocks and a band of filters. No output
// depends on that cut, so it may follow the thread count, unless the epilogue takes moments.
class Forward {
 public:
  Forward(const Conv& conv, const Source& x, const Outputs& y, int group, FiniteCheck& check)
      : conv_(conv),
        x_(x),
        y_(y),
        group_(group),
        check_(check),
        depths_(Cut::at_most(conv.patch(), kBlockDepth, 1)),
        few_(has_few_pixels(conv)),
        pixels_(few_                     ? Cut(conv.pixels(), 1, 1)
                : y.sink.takes_moments() ? cut_pixels(conv.pixels(), 16, 1)
                                         : cut_pixels(conv.pixels(), tasks(), thread_count())),
        columns_(few_ ? cut_filters(conv.filters)
                      : for_all_threads(conv.filters, ceil_div(conv.filters, kBlockColumns),
                                        kColumnUnit, pixels_.count)),
        runs_(pixels_.count, 128, 1),
        bands_(columns_.count, std::min(columns_.count, ceil_div(tasks(), pixels_.count)), 1),
        width_(round_up(conv.filters, kColumnUnit)),
        in_place_(y.row_stride == conv.columns.outputs * y.column_stride &&
                  y.plane_stride == conv.rows.outputs * y.row_stride &&
                  y.image_stride == conv.planes.outputs * y.plane_stride) {}

  void run(const Weights& weights, const float* bias) {
    const auto pack_all = [&](float* to) {
      parallel_for(depths_.count * columns_.count, [&](int64_t i) {
        const int64_t depth = i / columns_.count, column = i % columns_.count;
        pack(weights, depth, column, to + panel_offset(depth, column));
      });
    };
    Scratch own;
    if (!few_ || weights.kept)
      panels_ = packed(conv_, weights, group_, conv_.patch() * width_, own, pack_all);
    y_.sink.open(runs_.count);
    parallel_for(runs_.count * bands_.count, [&](int64_t task) {
      const int64_t run = task % runs_.count;
      for (int64_t block = runs_.begin(run); block < runs_.end(run); ++block) {
        compute(run, block, task / runs_.count, weights, bias);
      }
    });
  }

 private:
  static int64_t tasks() { return 8 * thread_count(); }
  // Cuts pixels into blocks, a multiple of the thread count, so that no thread idles at the end.
  static Cut cut_pixels(int64_t pixels, int64_t tasks, int64_t threads) {
    const int64_t blocks = ceil_div(pixels, std::clamp<int64_t>(pixels / tasks, 48, kBlockPixels));
    return Cut(pixels, blocks < threads ? blocks : blocks / threads * threads, kRowUnit);
  }

  static Cut cut_filters(int64_t filters) {
    const int64_t pieces = round_up(ceil_div(filters, kBlockColumns / 2), thread_count());
    return Cut(filters, pieces, kColumnUnit);
  }

  // The offset of a block's panels. It doesn't depend on how the columns are cut.
  int64_t panel_offset(int64_t depth, int64_t column) const {
    return depths_.begin(depth) * width_ + columns_.begin(column) * depths_.width(depth);
  }

  void pack(const Weights& weights, int64_t depth, int64_t column, float* to) const {
    const GemmLoops& loops = active_isa().gemm;
    const int64_t begin = depths_.begin(depth), end = depths_.end(depth);
    for (int64_t at = begin; at < end;) {
      const Cursor tap(conv_.planes.kernel, conv_.rows.kernel, conv_.columns.kernel,
                       at / conv_.channels);
      const float* first = weights.at(tap.plane, tap.row, tap.column);
      const int64_t channel = at % conv_.channels;
      const int count = static_cast<int>(std::min(conv_.channels - channel, end - at));
      loops.pack(weights.part(first + group_ * weights.group_stride, channel, count,
                              columns_.begin(column), columns_.width(column), depths_.width(depth)),
                 to + (at - begin) * loops.panel_columns, nullptr);
      at += count;
    }
  }

  // What to prefetch for a block: its panels, or else its unpacked weights, if they form a matrix.
  Region region(const Weights& weights, int64_t depth, int64_t column) const {
    if (panels_)
      return {panels_ + panel_offset(depth, column), 0, 1,
              depths_.width(depth) * columns_.width(column)};
    if (weights.filter_stride != 1 || weights.column_stride < 0) return {};
    const int64_t left = group_ * weights.group_stride + columns_.begin(column);
    return {weights.data + depths_.begin(depth) * weights.channel_stride + left,
            weights.channel_stride, depths_.width(depth), columns_.width(column)};
  }

  // Gives the product its left operand.
  void read(int64_t run, int64_t block, int64_t depth, float* patches, Product& product) const {
    const int64_t pixel = pixels_.begin(block), left = int64_t{group_} * conv_.channels;
    // Rows a multiple of 2 KB apart would crowd a few of the cache's sets.
    if (is_pointwise(conv_) && x_.is_plain() && x_.channels() % 512 != 0) {
      product.a = x_.x(pixel) + left + depths_.begin(depth), product.a_stride = x_.channels();
      product.ahead[0] = later_rows({product.a, product.a_stride, product.rows, product.depth});
      return;
    }
    const Patches source(conv_, x_, group_, depths_.begin(depth), depths_.end(depth));
    source.copy(pixel, product.rows, patches);
    product.a = patches, product.a_stride = source.stride();
    if (++depth == depths_.count) depth = 0, ++block;
    if (!is_pointwise(conv_) || block == runs_.end(run)) return;
    fetch_inputs(x_, pixels_.begin(block), pixels_.width(block), left + depths_.begin(depth),
                 depths_.width(depth), product);
  }

  void compute(int64_t run, int64_t block, int64_t band, const Weights& weights,
               const float* bias) const {
    const int64_t pixel = pixels_.begin(block), stride = y_.column_stride;
    const int64_t first = columns_.begin(bands_.begin(band));
    const int64_t left = int64_t{group_} * conv_.filters + first;
    const int width = static_cast<int>(columns_.end(bands_.end(band) - 1) - first);
    const int count = pixels_.width(block);
    const int64_t inputs = count * spread(depths_.length);
    const int64_t room = inputs + (panels_ ? 0 : depths_.length * columns_.length);
    float* const patches = task_scratch(room + (in_place_ ? 0 : count * spread(width)));
    float* const out = in_place_ ? y_.data + pixel * stride + left : patches + room;

    Product product{};
    product.rows = count;
    product.out_stride = in_place_ ? stride : spread(width);
    for (int64_t depth = 0; depth < depths_.count; ++depth) {
      product.depth = depths_.width(depth);
      read(run, block, depth, patches, product);
      for (int64_t column = bands_.begin(band); column < bands_.end(band); ++column) {
        const int64_t offset = columns_.begin(column) - first;
        const bool ends = in_place_ && depth + 1 == depths_.count;
        product.panels = panels_ ? panels_ + panel_offset(depth, column) : patches + inputs;
        if (!panels_) pack(weights, depth, column, patches + inputs);
        product.columns = columns_.width(column);
        product.out = out + offset;
        product.start = depth ? product.out : bias ? bias + left + offset : nullptr;
        product.start_stride = depth ? product.out_stride : 0;
        if (in_place_ && depth == 0) {
          product.ahead[1] = later_rows({product.out, stride, count, product.columns});
        }
        if (ends && y_.sink.residual(product.out)) {
          product.ahead[2] = {y_.sink.residual(product.out), stride, count, product.columns};
        }
        if (is_in_cache(conv_)) std::fill_n(product.ahead, 3, Region{});
        if (few_ && depth + 1 < depths_.count)
          product.ahead[0] = region(weights, depth + 1, column);
        // The check must see the sums before an activation hides an infinity.
        const bool may_clamp = ends && !conv_.tile && !check_.is_needed();
        product.clamp = may_clamp ? y_.sink.clamp(product.out) : Clamp{};
        multiply(conv_, product);
        if (depth + 1 == depths_.count)
          check_.show(product.out, product.out_stride, count, product.columns);
        if (ends && !product.clamp)
          y_.sink.finish(product.out, stride, count, product.columns, run);
        for (Region& fetched : product.ahead) fetched = {};
      }
    }
    if (in_place_) return;
    Cursor at(conv_, pixel);
    at.for_each_run(count, [&](int64_t done, int pixels) {
      float* const to = y_.at(at) + left;
      for (int i = 0; i < pixels; ++i) {
        std::copy_n(out + (done + i) * product.out_stride, width, to + i * stride);
      }
      y_.sink.finish(to, stride, pixels, width, run);
    });
  }

  const Conv& conv_;
  const Source& x_;
  const Outputs& y_;
  const int group_;
  FiniteCheck& check_;
  const Cut depths_;
  const bool few_;
  const Cut pixels_, columns_, runs_, bands_;
  const int64_t width_;
  const bool in_place_;            // whether all pixels of y are one stride apart
  const float* panels_ = nullptr;  // null if each task packs its own
};

}  // namespace

bool convolve(const Conv& conv, const Source& x, const Weights& weights, const float* bias,
              const Outputs& y) {
  FiniteCheck check(conv.patch() > kBlockDepth);
  for (int group = 0; group < conv.groups; ++group)
    Forward(conv, x, y, group, check).run(weights, bias);
  return check.passed();
}

// A task takes one tile of dweights and one part of the pixels.
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                     float* dbias) {
  constexpr int64_t kSummedPixels = 128;  // with more, a tile and its operands outgrow the cache
  const int64_t tall = ceil_div(conv.patch(), kBlockRows), filters = conv.all_filters();
  const int64_t wide = ceil_div(conv.filters, kBlockColumns);
  const Cut parts = parts_of(conv.pixels(), 768, tall * wide * conv.groups);
  const Cut columns =
      for_all_threads(conv.filters, wide, kColumnUnit, tall * conv.groups * parts.count);
  const Cut rows =
      for_all_threads(conv.patch(), tall, kRowUnit, columns.count * conv.groups * parts.count);
  const int64_t tiles = rows.count * columns.count * conv.groups;
  const PartialSums sums(conv.patch(), conv.all_filters(), parts.count, dweights, dbias);
  // Rows that lie far apart, or a multiple of 512 bytes, would crowd a few of the cache's sets.
  const bool in_place =
      is_pointwise(conv) && x.is_plain() && x.channels() <= kBlockRows && x.channels() % 128 != 0;
  FiniteCheck check(conv.pixels() > kSummedPixels || !is_pointwise(conv));
  parallel_for(tiles * parts.count, [&](int64_t task) {
    const Cursor tile(conv.groups, columns.count, rows.count, task);
    const int64_t part = tile.image, group = tile.plane, column = tile.row, row = tile.column;
    const int64_t left = group * conv.filters + columns.begin(column);
    const int64_t top = group * conv.channels + rows.begin(row);
    const Patches source(conv, x, static_cast<int>(group), rows.begin(row), rows.end(row));
    float* const patches = task_scratch(kSummedPixels * (source.stride() + columns.length));
    float* const panels = patches + kSummedPixels * source.stride();
    float* const bias = row == 0 ? sums.bias(part) + left : nullptr;
    if (bias) std::fill_n(bias, columns.width(column), 0.f);

    Product product{};
    product.a = patches, product.a_stride = in_place ? x.channels() : source.stride();
    product.transposed = true;
    product.panels = panels;
    product.out = sums.weights(part) + rows.begin(row) * filters + left;
    product.out_stride = product.start_stride = filters;
    product.rows = rows.width(row), product.columns = columns.width(column);
    const Cut blocks = Cut::at_most(parts.end(part) - parts.begin(part), kSummedPixels, 1);
    for (int64_t i = 0; i < blocks.count; ++i) {
      const int64_t pixel = parts.begin(part) + blocks.begin(i);
      const int count = product.depth = blocks.width(i);
      if (in_place) {
        product.a = x.x(pixel) + top;
      } else {
        source.copy(pixel, count, patches);
      }
      active_isa().gemm.pack(
          {dy + pixel * filters + left, filters, 1, count, product.columns, count}, panels, bias);
      const int next = i + 1 < blocks.count ? blocks.width(i + 1) : 0;
      const int64_t then = next ? pixel + count : pixel;
      product.ahead[1] = {dy + then * filters + left, filters, next, product.columns};
      if (is_pointwise(conv)) fetch_inputs(x, then, next, top, product.rows, product);
      multiply(conv, product);
      product.start = product.out;
    }
    check.show(product.out, filters, product.rows, product.columns);
  });
  sums.merge();
  return check.passed();
}

}  // namespace fastnorm::direct
