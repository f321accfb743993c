// Winograd's minimal filtering F(2x2, 3x3). For a tile d of 4x4 inputs and a kernel g,
//   y = A^T [(G g G^T) . (B^T d B)] A,    dg = G^T [(B^T d B) . (A dy A^T)] G,
// where . multiplies element by element. Summed over channels (or over tiles), each of the 16
// elements is a matrix product of its own, in a "plane".
//
// Larger tiles would save more, and round worse. This one only adds and halves, so it is as
// accurate as the direct sum, and an output still depends on its own 3x3 inputs alone.
#include "conv/winograd.h"

#include <vector>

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

  Cursor from(int64_t tile) const {
    return {ceil_div(conv_.rows.outputs, 2), ceil_div(conv_.columns.outputs, 2), tile};
  }

  // Transforms `count` tiles of some channels of x into rows of the planes.
  void read_inputs(const float* x, int64_t tile, int count, int64_t channel, int channels,
                   Planes to, int64_t row_stride) const {
    const Window &rows = conv_.rows, &columns = conv_.columns;
    const auto kernel = active_isa().conv.winograd.inputs;
    Cursor at = from(tile);
    for (int i = 0; i < count; ++i, at.advance(), to.data += row_stride) {
      const float* pixels[16];
      find<4>(x + channel, at.image, 2 * at.row - rows.before, 2 * at.column - columns.before,
              rows.inputs, columns.inputs, conv_.channels, pixels);
      kernel(pixels, later(conv_.channels), channels, to);
    }
  }

  // Transforms `count` tiles of some filters of dy into panels, and adds up their columns.
  void read_gradients(const float* dy, int64_t tile, int count, int64_t filter, int filters,
                      Planes panels, float* column_sums) const {
    const auto kernel = active_isa().conv.winograd.output_gradients;
    Cursor at = from(tile);
    for (int i = 0; i < count; ++i, at.advance()) {
      const float* pixels[4];
      find<2>(dy + filter, at.image, 2 * at.row, 2 * at.column, conv_.rows.outputs,
              conv_.columns.outputs, conv_.filters, pixels);
      kernel(pixels, later(conv_.filters), filters, panels, count, i, column_sums);
    }
  }

  // Transforms rows of the planes into `count` tiles of some filters of y. Pixels beyond an edge
  // go to `spare`.
  void write_outputs(Planes from, int64_t row_stride, const float* bias, int64_t tile, int count,
                     int64_t filter, int filters, const Outputs& y, float* spare) const {
    const auto kernel = active_isa().conv.winograd.outputs;
    Cursor at = this->from(tile);
    for (int i = 0; i < count; ++i, at.advance(), from.data += row_stride) {
      float* pixels[4];
      for (int p = 0; p < 4; ++p) {
        const int64_t row = 2 * at.row + p / 2, column = 2 * at.column + p % 2;
        const bool inside = row < conv_.rows.outputs && column < conv_.columns.outputs;
        pixels[p] = inside ? y.at(at.image, row, column) + filter : spare;
      }
      kernel(from, bias ? bias + filter : nullptr, later(y.column_stride), filters, pixels);
    }
  }

 private:
  // Two tiles on, in floats.
  static int64_t later(int64_t pixel) { return 4 * pixel; }

  template <int Size>
  void find(const float* data, int64_t image, int64_t top, int64_t left, int64_t height,
            int64_t width, int64_t channels, const float** pixels) const {
    for (int64_t row = top; row < top + Size; ++row) {
      for (int64_t column = left; column < left + Size; ++column) {
        const bool inside = row >= 0 && row < height && column >= 0 && column < width;
        *pixels++ =
            inside ? data + ((image * height + row) * width + column) * channels : zeros_.data();
      }
    }
  }

  const Conv& conv_;
  const std::vector<float> zeros_;
};

// Each plane is the panels of a [channels, filters] matrix.
void pack_weights(const Conv& conv, const Weights& weights, Planes to) {
  const ConvLoops& loops = active_isa().conv;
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
      loops.pack(weights.part(tap / 3, tap % 3, top, depth, left, filters.width(column), depth),
                 taps + tap * stride, nullptr);
    }
    for (int64_t j = 0; j < filters.width(column); j += width) {
      loops.winograd.weights({taps + j * depth, stride}, depth * width,
                             {to.data + (left + j) * conv.channels + top * width, to.stride});
    }
  });
}

}  // namespace

bool pays(const Conv& conv) {
  const auto fits = [](const Window& w) { return w.kernel == 3 && w.stride == 1; };
  // Products for each pair of a channel and a filter. The weights' transform costs a few hundred.
  const int64_t direct = 9 * conv.pixels(), ours = kPlanes * Tiles::count(conv) + 512;
  return fits(conv.rows) && fits(conv.columns) && std::min(conv.channels, conv.filters) >= 16 &&
         5 * ours <= 4 * direct;
}

// A task takes a block of tiles. No sum's order depends on that cut.
void convolve(const Conv& conv, const float* x, const Weights& weights, const float* bias,
              const Outputs& y) {
  const int64_t channels = conv.channels, total = Tiles::count(conv);
  const int64_t plane = spread(channels * round_up(conv.filters, kColumnUnit));
  const Scratch panels(kPlanes * plane);
  pack_weights(conv, weights, {panels.data(), plane});

  // Small weights stay in the cache beside a few tiles. Large ones are worth more tiles a pass.
  const int64_t most = std::clamp<int64_t>(plane / 1024, kRowUnit, 4 * kRowUnit);
  const int64_t share = std::max<int64_t>(ceil_div(total, thread_count()), kRowUnit);
  const Cut blocks = Cut::at_most(total, std::min(most, share), kRowUnit);
  const Cut columns = Cut::at_most(conv.filters, kBlockWidth, kColumnUnit);
  const int64_t in_row = spread(channels), out_row = spread(columns.length);
  const int64_t in_plane = spread(blocks.length * in_row),
                out_plane = spread(blocks.length * out_row);
  const Tiles tiles(conv);
  // Neighbours share inputs, so a task takes several blocks in a row.
  const Cut tasks(blocks.count, std::min<int64_t>(blocks.count, 32 * thread_count()), 1);
  parallel_for(tasks.count, [&](int64_t task) {
    float* const inputs = task_scratch(kPlanes * (in_plane + out_plane) + out_row);
    float* const outputs = inputs + kPlanes * in_plane;
    for (int64_t block = tasks.begin(task); block < tasks.end(task); ++block) {
      Product product{};
      product.a_stride = in_row, product.out_stride = out_row;
      product.rows = blocks.width(block), product.depth = conv.channels;
      tiles.read_inputs(x, blocks.begin(block), product.rows, 0, conv.channels, {inputs, in_plane},
                        in_row);
      for (int64_t column = 0; column < columns.count; ++column) {
        product.columns = columns.width(column);
        for (int i = 0; i < kPlanes; ++i) {
          product.a = inputs + i * in_plane;
          product.panels = panels.data() + i * plane + columns.begin(column) * channels;
          product.out = outputs + i * out_plane;
          active_isa().conv.multiply(product);
        }
        tiles.write_outputs({outputs, out_plane}, out_row, bias, blocks.begin(block), product.rows,
                            columns.begin(column), product.columns, y,
                            outputs + kPlanes * out_plane);
      }
    }
  });
}

// A task takes some channels, some filters and one part of the tiles.
void weight_gradient(const Conv& conv, const float* x, const float* dy, float* dweights,
                     float* dbias) {
  constexpr int64_t kBlockTiles = 64;
  const Cut rows = Cut::at_most(conv.channels, kBlockWidth, kMaxLanes);
  const Cut columns = Cut::at_most(conv.filters, kBlockWidth, kColumnUnit);
  const int64_t pieces = rows.count * columns.count, filters = conv.filters;
  const Cut parts = parts_of(Tiles::count(conv), 3 * kBlockTiles, pieces);
  const PartialSums sums(conv, parts.count, dweights, dbias);
  const int64_t in_row = spread(rows.length), in_plane = spread(kBlockTiles * in_row);
  const int64_t dy_plane = spread(kBlockTiles * columns.length);
  const int64_t sum_plane = spread(rows.length * columns.length);
  const Tiles tiles(conv);
  parallel_for(pieces * parts.count, [&](int64_t task) {
    const int64_t part = task / pieces, row = task % rows.count,
                  column = task % pieces / rows.count;
    const int64_t top = rows.begin(row), left = columns.begin(column);
    float* const inputs =
        task_scratch(kPlanes * (in_plane + dy_plane + sum_plane) + columns.length);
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
      tiles.read_inputs(x, tile, count, top, product.rows, {inputs, in_plane}, in_row);
      tiles.read_gradients(dy, tile, count, left, product.columns, {panels, dy_plane}, bias);
      for (int i = 0; i < kPlanes; ++i) {
        product.a = inputs + i * in_plane;
        product.panels = panels + i * dy_plane;
        product.out = totals + i * sum_plane;
        product.start = block ? product.out : nullptr;
        active_isa().conv.multiply(product);
      }
    }
    for (int i = 0; i < product.rows; ++i) {
      active_isa().conv.winograd.weight_gradients(
          {totals + i * columns.length, sum_plane}, product.columns,
          {sums.weights(part) + (top + i) * filters + left, conv.channels * filters});
    }
    if (row == 0) std::copy_n(bias, product.columns, sums.bias(part) + left);
  });
  sums.merge();
}

}  // namespace fastnorm::winograd
