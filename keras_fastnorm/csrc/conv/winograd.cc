// Winograd's minimal filtering F(2x2, 3x3). For a tile d of 4x4 inputs and a kernel g,
//   y = A^T [(G g G^T) . (B^T d B)] A,    dg = G^T [(B^T d B) . (A dy A^T)] G,
// where . multiplies element by element. Summed over channels (or over tiles), each of the 16
// elements is a matrix product of its own, in a "plane".
//
// Larger tiles would save more, and round worse. This one only adds and halves, so it is as
// accurate as the direct sum, and an output still depends on its own 3x3 inputs alone.
#include "conv/winograd.h"

#include <vector>

#include "conv/blocks.h"
#include "conv/partial_sums.h"
#include "core/thread_pool.h"

namespace fastnorm::winograd {
namespace {

constexpr int kPlanes = 16;
constexpr int64_t kBlockWidth = 128;  // of channels or filters: all planes must fit the cache

// The outputs in tiles of 2x2. Pixels beyond an edge are read from zeros.
class Tiles {
 public:
  explicit Tiles(const Conv& conv) : conv_(conv), zeros_(std::max(conv.channels, conv.filters)) {}

  static int64_t count(const Conv& conv) {
    return conv.images * ceil_div(conv.rows.outputs, 2) * ceil_div(conv.columns.outputs, 2);
  }

  // The floats of scratch memory that `read_inputs` needs.
  static int64_t strip_size(int64_t tiles, int64_t channels) {
    return 4 * (2 * tiles + 2) * spread(channels);
  }

  // Transforms `count` tiles of some channels of x into rows of the planes.
  void read_inputs(const Source& x, int64_t tile, int count, int64_t channel, int channels,
                   Planes to, int64_t row_stride, float* spare) const {
    const auto kernel = active_isa().conv.winograd.inputs;
    Cursor at = from(tile);
    at.for_each_run(count, [&](int64_t done, int tiles) {
      View view = inputs(x, at, tiles, channel, channels, spare);
      for (int i = 0; i < tiles; ++i, view.left += 2) {
        const float* pixels[16];
        find<4>(view, pixels);
        kernel(pixels, later(view.stride), channels,
               {to.data + (done + i) * row_stride, to.stride});
      }
    });
  }

  // Transforms `count` tiles of some filters of dy into panels, and adds up their columns.
  void read_gradients(const float* dy, int64_t tile, int count, int64_t filter, int filters,
                      Planes panels, float* column_sums) const {
    const auto kernel = active_isa().conv.winograd.output_gradients;
    const int64_t height = conv_.rows.outputs, width = conv_.columns.outputs;
    Cursor at = from(tile);
    at.for_each_run(count, [&](int64_t done, int tiles) {
      const float* image = dy + at.image * height * width * conv_.filters + filter;
      View view{image, conv_.filters, height, width, 2 * at.row, 2 * at.column};
      for (int i = 0; i < tiles; ++i, view.left += 2) {
        const float* pixels[4];
        find<2>(view, pixels);
        kernel(pixels, later(conv_.filters), filters, panels, count, static_cast<int>(done + i),
               column_sums);
      }
    });
  }

  // Transforms rows of the planes into `count` tiles of some filters of y. Pixels beyond an edge
  // go to `spare`.
  void write_outputs(Planes from, int64_t row_stride, const float* bias, int64_t tile, int count,
                     int64_t filter, int filters, const Outputs& y, int64_t part,
                     FiniteCheck& check, float* spare) const {
    const auto kernel = active_isa().conv.winograd.outputs;
    alignas(64) float total[kMaxLanes] = {};
    Cursor at = this->from(tile);
    at.for_each_run(count, [&](int64_t, int tiles) {
      float* const first = y.at(at.image, 0, 2 * at.row, 2 * at.column) + filter;
      const int64_t height = std::min<int64_t>(2, conv_.rows.outputs - 2 * at.row);
      const int64_t width = std::min<int64_t>(2 * tiles, conv_.columns.outputs - 2 * at.column);
      for (int i = 0; i < tiles; ++i, from.data += row_stride) {
        float* pixels[4];
        for (int p = 0; p < 4; ++p) {
          const int64_t row = p / 2, column = 2 * i + p % 2;
          const bool inside = row < height && column < width;
          pixels[p] = inside ? first + row * y.row_stride + column * y.column_stride : spare;
        }
        kernel(from, bias ? bias + filter : nullptr, later(y.column_stride), filters, pixels,
               total);
      }
      for (int64_t row = 0; row < height; ++row) {
        y.sink.finish(first + row * y.row_stride, y.column_stride, static_cast<int>(width), filters,
                      part);
      }
    });
    check.show(total, 0, 1, kMaxLanes);
  }

 private:
  // The prefetch distance: two tiles, in floats.
  static int64_t later(int64_t pixel) { return 4 * pixel; }

  // An image whose pixels are `stride` apart, and the place of a tile in it.
  struct View {
    const float* data;
    int64_t stride, height, width, top, left;
  };

  Cursor from(int64_t tile) const {
    return {1, ceil_div(conv_.rows.outputs, 2), ceil_div(conv_.columns.outputs, 2), tile};
  }

  // The inputs of some tiles in a row: x itself, or the prologue's result for them in `spare`.
  View inputs(const Source& x, const Cursor& at, int tiles, int64_t channel, int channels,
              float* spare) const {
    const int64_t height = conv_.rows.inputs, width = conv_.columns.inputs;
    const int64_t image = at.image * height * width;
    const int64_t top = conv_.rows.input(2 * at.row, 0);
    const int64_t left = conv_.columns.input(2 * at.column, 0);
    if (x.is_plain()) return {x.x(image) + channel, x.channels(), height, width, top, left};
    const int64_t row = std::max<int64_t>(top, 0), rows = std::min(top + 4, height) - row;
    const int64_t column = std::max<int64_t>(left, 0), stride = spread(channels);
    const int64_t columns = std::min(left + 2 * tiles + 2, width) - column;
    for (int64_t i = 0; i < rows && columns > 0; ++i) {
      x.read(image + (row + i) * width + column, 1, columns, channel, channels,
             spare + i * columns * stride, stride);
    }
    return {spare, stride, rows, columns, top - row, left - column};
  }

  template <int Size>
  void find(const View& v, const float** pixels) const {
    for (int64_t row = v.top; row < v.top + Size; ++row) {
      for (int64_t column = v.left; column < v.left + Size; ++column) {
        const bool inside = row >= 0 && row < v.height && column >= 0 && column < v.width;
        *pixels++ = inside ? v.data + (row * v.width + column) * v.stride : zeros_.data();
      }
    }
  }

  const Conv& conv_;
  const std::vector<float> zeros_;
};

// Transforms the weights, and packs each plane as the panels of a [channels, filters] matrix.
void pack_weights(const Conv& conv, const Weights& weights, Planes to) {
  const GemmLoops& loops = active_isa().gemm;
  const int width = loops.panel_columns;
  const Cut channels = Cut::at_most(conv.channels, 32, 1);
  const Cut filters = Cut::at_most(conv.filters, kBlockWidth, kColumnUnit);
  parallel_for(channels.count * filters.count, [&](int64_t task) {
    const int64_t row = task / filters.count, column = task % filters.count;
    const int64_t top = channels.begin(row), left = filters.begin(column);
    const int depth = channels.width(row);
    const int64_t stride = spread(depth * filters.length);
    float* const taps = task_scratch(9 * stride);
    std::fill_n(taps, 9 * stride, 0.f);
    for (int tap = 0; tap < 9; ++tap) {
      loops.pack(weights.part(weights.at(0, tap / 3, tap % 3), top, depth, left,
                              filters.width(column), depth),
                 taps + tap * stride, nullptr);
    }
    for (int64_t j = 0; j < filters.width(column); j += width) {
      active_isa().conv.winograd.weights(
          {taps + j * depth, stride}, depth * width,
          {to.data + (left + j) * conv.channels + top * width, to.stride});
    }
  });
}

}  // namespace

bool pays(const Conv& conv) {
  if (conv.tile && conv.tile->beats_winograd) return false;
  const auto fits = [](const Window& w) {
    return w.kernel == 3 && w.stride == 1 && w.dilation == 1;
  };
  // Products for each pair of a channel and a filter. The weights' transform costs a few hundred.
  const int64_t direct = 9 * conv.pixels(), ours = kPlanes * Tiles::count(conv) + 512;
  return conv.groups == 1 && conv.is_flat() && fits(conv.rows) && fits(conv.columns) &&
         std::min(conv.channels, conv.filters) >= 16 && 5 * ours <= 4 * direct;
}

// A task takes blocks of tiles, and a band of filters. The blocks may follow the number of threads,
// unless moments are taken.
bool convolve(const Conv& conv, const Source& x, const Weights& weights, const float* bias,
              const Outputs& y) {
  const int64_t channels = conv.channels, total = Tiles::count(conv);
  const int64_t plane = spread(channels * round_up(conv.filters, kColumnUnit));
  Scratch own;
  const float* const panels = packed(conv, weights, -1, kPlanes * plane, own,
                                     [&](float* to) { pack_weights(conv, weights, {to, plane}); });

  // Small weights stay in the cache beside a few tiles. Large ones are worth more tiles a pass.
  const int64_t most = std::clamp<int64_t>(plane / 1024, kRowUnit, 4 * kRowUnit);
  const int64_t threads = y.sink.takes_moments() ? 4 : thread_count();
  const int64_t share = std::max<int64_t>(ceil_div(total, threads), kRowUnit);
  const Cut blocks = Cut::at_most(total, std::min(most, share), kRowUnit);
  const Cut columns =
      for_all_threads(conv.filters, ceil_div(conv.filters, kBlockWidth), kColumnUnit, blocks.count);
  const Cut bands = for_all_threads(columns.count, 1, 1, blocks.count);
  const int64_t in_row = spread(channels), out_row = spread(columns.length);
  const int64_t in_plane = spread(blocks.length * in_row),
                out_plane = spread(blocks.length * out_row);
  const Tiles tiles(conv);
  // Neighbours share inputs, so a task takes several blocks in a row.
  const Cut tasks(blocks.count, std::min<int64_t>(blocks.count, 32 * threads), 1);
  FiniteCheck check(true);
  y.sink.open(tasks.count);
  parallel_for(tasks.count * bands.count, [&](int64_t index) {
    const int64_t task = index % tasks.count, band = index / tasks.count;
    float* const inputs = task_scratch(kPlanes * (in_plane + out_plane) +
                                       Tiles::strip_size(blocks.length, channels) + out_row);
    float* const outputs = inputs + kPlanes * in_plane;
    float* const spare = outputs + kPlanes * out_plane;
    for (int64_t block = tasks.begin(task); block < tasks.end(task); ++block) {
      Product product{};
      product.a_stride = in_row, product.out_stride = out_row;
      product.rows = blocks.width(block), product.depth = conv.channels;
      tiles.read_inputs(x, blocks.begin(block), product.rows, 0, conv.channels, {inputs, in_plane},
                        in_row, spare);
      for (int64_t column = bands.begin(band); column < bands.end(band); ++column) {
        product.columns = columns.width(column);
        for (int i = 0; i < kPlanes; ++i) {
          product.a = inputs + i * in_plane;
          product.panels = panels + i * plane + columns.begin(column) * channels;
          product.out = outputs + i * out_plane;
          active_isa().gemm.multiply(product);
        }
        tiles.write_outputs({outputs, out_plane}, out_row, bias, blocks.begin(block), product.rows,
                            columns.begin(column), product.columns, y, task, check, spare);
      }
    }
  });
  return check.passed();
}

// A task takes some channels, some filters and one part of the tiles.
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights,
                     float* dbias) {
  constexpr int64_t kBlockTiles = 64;
  const int64_t filters = conv.filters;
  const int64_t tall = ceil_div(conv.channels, kBlockWidth), wide = ceil_div(filters, kBlockWidth);
  const Cut parts = parts_of(Tiles::count(conv), 3 * kBlockTiles, tall * wide);
  const Cut rows = for_all_threads(conv.channels, tall, kMaxLanes, wide * parts.count);
  const Cut columns = for_all_threads(filters, wide, kColumnUnit, rows.count * parts.count);
  const int64_t pieces = rows.count * columns.count;
  const PartialSums sums(conv.patch(), conv.all_filters(), parts.count, dweights, dbias);
  const int64_t in_row = spread(rows.length), in_plane = spread(kBlockTiles * in_row);
  const int64_t dy_plane = spread(kBlockTiles * columns.length);
  const int64_t sum_plane = spread(rows.length * columns.length);
  const Tiles tiles(conv);
  FiniteCheck check(true);
  parallel_for(pieces * parts.count, [&](int64_t task) {
    const int64_t part = task / pieces, row = task % rows.count,
                  column = task % pieces / rows.count;
    const int64_t top = rows.begin(row), left = columns.begin(column);
    float* const inputs =
        task_scratch(kPlanes * (in_plane + dy_plane + sum_plane) + columns.length +
                     Tiles::strip_size(kBlockTiles, rows.length));
    float* const panels = inputs + kPlanes * in_plane;
    float* const totals = panels + kPlanes * dy_plane;
    float* const bias = totals + kPlanes * sum_plane;
    std::fill_n(bias, columns.length, 0.f);

    Product product{};
    product.a_stride = in_row, product.transposed = true;
    product.out_stride = product.start_stride = columns.length;
    product.rows = rows.width(row), product.columns = columns.width(column);
    const Cut blocks = Cut::at_most(parts.end(part) - parts.begin(part), kBlockTiles, 1);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const int64_t tile = parts.begin(part) + blocks.begin(block);
      const int count = product.depth = blocks.width(block);
      tiles.read_inputs(x, tile, count, top, product.rows, {inputs, in_plane}, in_row,
                        bias + columns.length);
      tiles.read_gradients(dy, tile, count, left, product.columns, {panels, dy_plane}, bias);
      for (int i = 0; i < kPlanes; ++i) {
        product.a = inputs + i * in_plane;
        product.panels = panels + i * dy_plane;
        product.out = totals + i * sum_plane;
        product.start = block ? product.out : nullptr;
        active_isa().gemm.multiply(product);
      }
    }
    for (int i = 0; i < product.rows; ++i) {
      const Planes taps{sums.weights(part) + (top + i) * filters + left, conv.channels * filters};
      active_isa().conv.winograd.weight_gradients({totals + i * columns.length, sum_plane},
                                                  product.columns, taps);
      check.show(taps.data, taps.stride, 9, product.columns);
    }
    if (row == 0) std::copy_n(bias, product.columns, sums.bias(part) + left);
  });
  sums.merge();
  return check.passed();
}

}  // namespace fastnorm::winograd
