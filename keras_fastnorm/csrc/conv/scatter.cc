// Each pixel of dy times the weights gives the gradient of its whole patch. So the product has a
// column for each tap and channel, however few the channels are, and reads no padding.
//
// A task owns a band of dx, and takes every pixel of dy that reaches it, in order.
#include "conv/scatter.h"

#include "conv/blocks.h"
#include "gemm/packed.h"

namespace fastnorm::scatter {
namespace {

// dx and dy as slices along their outermost axis that has any extent, image after image.
struct Slices {
  explicit Slices(const Conv& conv) {
    for (const Window& w : {conv.columns, conv.rows, conv.planes}) {
      if (w.inputs > 1 || w.outputs > 1) inputs *= axis.inputs, outputs *= axis.outputs, axis = w;
    }
  }
  int64_t reach() const { return int64_t{axis.kernel - 1} * axis.dilation; }
  // The first pixel of dy that reaches a slice of dx, and the one after the last.
  int64_t begin(int64_t slice) const { return from(slice, slice % axis.inputs - reach()); }
  int64_t end(int64_t slice) const { return from(slice, slice % axis.inputs + 1); }

  Window axis;
  int64_t inputs = 1, outputs = 1;  // pixels in a slice

 private:
  // The first pixel of dy in the slice's image whose window starts at `input` or later.
  int64_t from(int64_t slice, int64_t input) const {
    const int64_t output = ceil_div(std::max<int64_t>(input + axis.before, 0), axis.stride);
    return (slice / axis.inputs * axis.outputs + std::min<int64_t>(output, axis.outputs)) * outputs;
  }
};

// Adds a run of patches along one row of dy to those pixels of dx that are in [first, last).
void add_patches(const Conv& conv, const Cursor& at, int count, MatrixView patches, int64_t first,
                 int64_t last, float* dx) {
  const Window &planes = conv.planes, &rows = conv.rows, &columns = conv.columns;
  // Without dilation, a kernel row's inputs are contiguous in dx.
  const int64_t channels = conv.channels, run = columns.dilation == 1 ? columns.kernel : 1;
  for (int64_t tap = 0; tap < conv.taps(); tap += run) {
    const Cursor own(planes.kernel, rows.kernel, columns.kernel, tap);
    const int64_t plane = planes.input(at.plane, own.plane), row = rows.input(at.row, own.row);
    if (!planes.has(plane) || !rows.has(row)) continue;
    const int64_t line = ((at.image * planes.inputs + plane) * rows.inputs + row) * columns.inputs;
    const int64_t low = std::max(first, line), high = std::min(last, line + columns.inputs);
    for (int i = 0; i < count && low < high; ++i) {
      const int64_t pixel = line + columns.input(at.column + i, own.column);
      const int64_t begin = std::max(pixel, low), end = std::min(pixel + run, high);
      if (begin >= end) continue;
      add_row(patches.at(i, (tap + begin - pixel) * channels), (end - begin) * channels,
              dx + begin * channels);
    }
  }
}

}  // namespace

bool pays(const Conv& conv) {
  // Columns come in vectors, and to copy or add an element costs about 8 multiplications.
  const auto columns = [](int64_t count) {
    return static_cast<double>(round_up(count, kMaxLanes));
  };
  double taps = 1;  // that reach one input
  for (const Window& w : {conv.planes, conv.rows, conv.columns}) taps *= 1. * w.kernel / w.stride;
  const double by_phase = taps * conv.input_pixels() * conv.filters * (columns(conv.channels) + 8);
  const double ours = columns(conv.patch()) * conv.pixels() * (conv.filters + 8);
  return conv.groups == 1 && conv.taps() > 1 && conv.pixels() > 0 && conv.patch() <= 1 << 20 &&
         3 * ours < 2 * by_phase;
}

bool input_gradient(const Conv& conv, const Source& dy, const float* weights, const float* bias,
                    Sink& dx) {
  const Cut columns = Cut::at_most(conv.patch(), kBlockColumns, Packed::kUnit);
  const PackedBlocks packed(conv.filters, columns, [&](int64_t i) {
    return MatrixView{weights + columns.begin(i) * conv.filters, 1, conv.filters};
  });
  // Pixels of dy that reach across a band's edge are computed twice, so bands must not be thin.
  const Slices slices(conv);
  const int64_t total = conv.images * slices.axis.inputs;
  const int64_t most = std::min(conv.pixels() / (2 * kRowUnit), total / (3 * slices.reach() + 1));
  const Cut bands(total, std::clamp<int64_t>(most, 1, 128), 1);
  const int64_t stride = spread(conv.patch()), in_stride = spread(conv.filters);
  const int64_t rows = kRowUnit * std::clamp<int64_t>(4096 / stride, 2, 8);
  const std::vector<double> totals = dx.totals();
  FiniteCheck check(true);
  dx.open(bands.count);
  parallel_for(bands.count, [&](int64_t band) {
    const int64_t first = bands.begin(band) * slices.inputs, last = bands.end(band) * slices.inputs;
    float *const own = dx.y() + first * conv.channels, *const patches = task_scratch(
                                                           rows * (stride + in_stride));
    std::fill_n(own, (last - first) * conv.channels, 0.f);
    for (int64_t i = 0; bias && i < last - first; ++i)
      add_row(bias, conv.channels, own + i * conv.channels);
    const int64_t end = slices.end(bands.end(band) - 1);
    for (int64_t pixel = slices.begin(bands.begin(band)); pixel < end; pixel += rows) {
      const int count = static_cast<int>(std::min(rows, end - pixel));
      dy.read(pixel, 1, count, 0, conv.filters, patches + rows * stride, in_stride);
      for (int64_t i = 0; i < columns.count; ++i)
        packed[i].multiply({patches + rows * stride, in_stride}, count,
                           {patches + columns.begin(i), stride});
      Cursor at(conv, pixel);
      at.for_each_run(count, [&](int64_t done, int pixels) {
        add_patches(conv, at, pixels, {patches + done * stride, stride}, first, last, dx.y());
      });
    }
    const Cut pieces = Cut::at_most(last - first, (1 << 14) / conv.channels + 1, 1);
    for (int64_t i = 0; i < pieces.count; ++i) {
      float* const sums = own + pieces.begin(i) * conv.channels;
      check.show(sums, 0, 1, pieces.width(i) * conv.channels);
      dx.finish(sums, conv.channels, pieces.width(i), conv.channels, band);
    }
  });
  if (!check.passed()) dx.rewind(totals);
  return check.passed();
}

}  // namespace fastnorm::scatter
