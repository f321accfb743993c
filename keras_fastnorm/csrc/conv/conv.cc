// Chooses each convolution's method, by its shape alone.
#include "conv/conv.h"

#include "conv/depthwise.h"
#include "conv/direct.h"
#include "conv/winograd.h"
#include "core/thread_pool.h"
#include "norm/norm.h"

namespace fastnorm {
namespace {

// The direct method runs the prologue again for each tap that reads it.
template <class Body>
void with_cheap_prologue(const Conv& conv, const Source& x, Body body) {
  const bool often = conv.taps() * conv.pixels() > 2 * conv.input_pixels();
  if (!x.is_costly() || !often || winograd::pays(conv)) return body(x);
  const Scratch whole(conv.input_pixels() * x.channels());
  x.read_all(conv.input_pixels(), whole.data());
  body(Source(whole.data(), x.channels()));
}

void convolve(const Conv& conv, const Source& source, const Weights& weights, const float* bias,
              const Outputs& y) {
  with_cheap_prologue(conv, source, [&](const Source& x) {
    (winograd::pays(conv) ? winograd::convolve : direct::convolve)(conv, x, weights, bias, y);
  });
}

Outputs dense(Sink& sink, int64_t planes, int64_t rows, int64_t columns, int64_t channels) {
  const int64_t line = columns * channels;
  return {sink, sink.y(), planes * rows * line, rows * line, line, channels};
}

Weights dense(const Conv& conv, const float* data) {
  const int64_t tap = conv.channels * conv.all_filters(), row = conv.columns.kernel * tap;
  return {data, conv.rows.kernel * row, row, tap, conv.all_filters(), 1, conv.filters};
}

// The inputs first, first + stride, ... all meet the same taps. Their gradient is a convolution
// of dy, with stride 1, by those taps from the last one backwards.
struct Phase {
  Window window;
  int last_tap;

  Phase(const Window& w, int first) {
    const int64_t at = int64_t{first} + w.before, tap = at % w.stride;
    const int taps = static_cast<int>(ceil_div(w.kernel - tap, w.stride));
    const int before = (taps - 1) * w.dilation - static_cast<int>(at / w.stride);
    const int outputs = static_cast<int>(ceil_div(w.inputs - first, w.stride));
    window = {w.outputs, outputs, taps, 1, before, w.dilation};
    last_tap = static_cast<int>(tap + int64_t{taps - 1} * w.stride);
  }
};

// For outputs that read nothing.
void fill(const Conv& conv, const float* bias, const Outputs& y) {
  const int columns = conv.columns.outputs, width = static_cast<int>(conv.all_filters());
  const Cut tasks(conv.pixels() / columns, 64, 1);
  y.sink.open(tasks.count);
  parallel_for(tasks.count, [&](int64_t task) {
    for (int64_t line = tasks.begin(task); line < tasks.end(task); ++line) {
      float* first = y.at(Cursor(conv, line * columns));
      for (int i = 0; i < columns; ++i) {
        float* pixel = first + i * y.column_stride;
        bias ? std::copy_n(bias, width, pixel) : std::fill_n(pixel, width, 0.f);
      }
      y.sink.finish(first, y.column_stride, columns, width, task);
    }
  });
}

void phase_gradient(const Conv& conv, const Source& dy, const Weights& w, const Outputs& all,
                    int plane, int row, int column) {
  const Phase deep(conv.planes, plane), down(conv.rows, row), across(conv.columns, column);
  const Conv back{conv.images, conv.filters,  conv.channels, deep.window,
                  down.window, across.window, conv.groups};
  const int64_t planes = conv.planes.stride, rows = conv.rows.stride, columns = conv.columns.stride;
  const Outputs some{all.sink,
                     all.at(0, plane, row, column),
                     all.image_stride,
                     all.plane_stride * planes,
                     all.row_stride * rows,
                     all.column_stride * columns};
  if (back.patch() == 0 || conv.pixels() == 0) return fill(back, nullptr, some);
  const Weights flipped{w.at(deep.last_tap, down.last_tap, across.last_tap),
                        -w.plane_stride * planes,
                        -w.row_stride * rows,
                        -w.column_stride * columns,
                        w.filter_stride,
                        w.channel_stride,
                        w.group_stride};
  convolve(back, dy, flipped, nullptr, some);
}

}  // namespace

void conv_forward(const Conv& conv, const Source& x, const float* weights, const float* bias,
                  Sink& y) {
  if (conv.pixels() == 0) return;
  const Outputs outputs =
      dense(y, conv.planes.outputs, conv.rows.outputs, conv.columns.outputs, conv.all_filters());
  if (conv.input_pixels() == 0) return fill(conv, bias, outputs);
  if (conv.is_depthwise()) return depthwise::forward(conv, x, weights, y);
  convolve(conv, x, dense(conv, weights), bias, outputs);
}

void conv_input_gradient(const Conv& conv, const Source& dy, const float* weights, Sink& dx) {
  if (conv.input_pixels() == 0) return;
  if (conv.is_depthwise() && conv.pixels()) return depthwise::input_gradient(conv, dy, weights, dx);
  const Window &planes = conv.planes, &rows = conv.rows, &columns = conv.columns;
  const Outputs all =
      dense(dx, planes.inputs, rows.inputs, columns.inputs, int64_t{conv.groups} * conv.channels);
  for (int i = 0; i < std::min(planes.stride, planes.inputs); ++i) {
    for (int j = 0; j < std::min(rows.stride, rows.inputs); ++j) {
      for (int k = 0; k < std::min(columns.stride, columns.inputs); ++k) {
        phase_gradient(conv, dy, dense(conv, weights), all, i, j, k);
      }
    }
  }
}

void conv_weight_gradient(const Conv& conv, const Source& source, const float* dy, float* dweights,
                          float* dbias) {
  const bool empty = conv.pixels() == 0 || conv.input_pixels() == 0;
  if (empty || conv.is_depthwise()) {
    if (dbias) sum_channels({conv.pixels(), conv.all_filters(), 1}, dy, dbias);
    if (!empty) return depthwise::weight_gradient(conv, source, dy, dweights);
    std::fill_n(dweights, conv.patch() * conv.all_filters(), 0.f);
    return;
  }
  // These sum dy on their way, at no cost.
  std::vector<float> unwanted(dbias ? 0 : conv.all_filters());
  const auto method = winograd::pays(conv) ? winograd::weight_gradient : direct::weight_gradient;
  with_cheap_prologue(conv, source, [&](const Source& x) {
    method(conv, x, dy, dweights, dbias ? dbias : unwanted.data());
  });
}

}  // namespace fastnorm
