// Chooses each convolution's method, by its shape alone.
#include "conv/conv.h"

#include "conv/depthwise.h"
#include "conv/direct.h"
#include "conv/scatter.h"
#include "conv/winograd.h"
#include "core/thread_pool.h"
#include "norm/norm.h"

namespace fastnorm {
namespace {

// Winograd's transforms subtract an infinite input from itself, and sums of huge finite ones can
// overflow with both signs. Each gives NaN where the true sum is a number or an infinity. So a
// convolution with a sum that isn't finite is done again directly, with one operand divided by this
// and the result multiplied by it. That is exact down to 1e-30, and leaves the sums room.
constexpr float kHeadroom = 0x1p24f;

// Materializes a costly prologue first, where the direct method would run it again for each tap.
template <class Body>
void with_cheap_prologue(const Conv& conv, const Source& x, Body body) {
  const bool often = conv.taps() * conv.pixels() > 2 * conv.input_pixels();
  if (!x.is_costly() || !often || winograd::pays(conv)) return body(x);
  const Scratch whole(conv.input_pixels() * x.channels());
  x.read_all(conv.input_pixels(), whole.data());
  body(Source(whole.data(), x.channels()));
}

Outputs dense(Sink& sink, int64_t planes, int64_t rows, int64_t columns, int64_t channels) {
  const int64_t line = columns * channels;
  return {sink, sink.y(), planes * rows * line, rows * line, line, channels};
}

Outputs dense(Sink& sink, const Conv& conv) {
  return dense(sink, conv.planes.outputs, conv.rows.outputs, conv.columns.outputs,
               conv.all_filters());
}

Weights dense(const Conv& conv, const float* data, fastnorm_panels* kept = nullptr) {
  const int64_t tap = conv.channels * conv.all_filters(), row = conv.columns.kernel * tap;
  return {data, conv.rows.kernel * row, row, tap, conv.all_filters(), 1, conv.filters, kept};
}

// y = sums * kHeadroom + bias, where the sums are dense. Either may be null.
void fill(const Conv& conv, const float* sums, const float* bias, const Outputs& y) {
  const int columns = conv.columns.outputs, width = static_cast<int>(conv.all_filters());
  const Cut tasks(conv.pixels() / columns, 64, 1);
  y.sink.open(tasks.count);
  parallel_for(tasks.count, [&](int64_t task) {
    for (int64_t line = tasks.begin(task); line < tasks.end(task); ++line) {
      float* first = y.at(Cursor(conv, line * columns));
      for (int i = 0; i < columns; ++i) {
        float* pixel = first + i * y.column_stride;
        bias ? std::copy_n(bias, width, pixel) : std::fill_n(pixel, width, 0.f);
        if (!sums) continue;
        const float* own = sums + (line * columns + i) * width;
        for (int f = 0; f < width; ++f) pixel[f] += own[f] * kHeadroom;
      }
      y.sink.finish(first, y.column_stride, columns, width, task);
    }
  });
}

void convolve_with_headroom(const Conv& conv, const Source& x, const Weights& weights,
                            const float* bias, const Outputs& y) {
  const Scratch small(conv.patch() * conv.all_filters()), sums(conv.pixels() * conv.all_filters());
  parallel_for(conv.taps(), [&](int64_t index) {
    const Cursor tap(conv.planes.kernel, conv.rows.kernel, conv.columns.kernel, index);
    float* to = small.data() + index * conv.channels * conv.all_filters();
    for (int64_t c = 0; c < conv.channels; ++c) {
      for (int64_t group = 0; group < conv.groups; ++group) {
        const float* row = weights.at(tap.plane, tap.row, tap.column) + c * weights.channel_stride +
                           group * weights.group_stride;
        for (int f = 0; f < conv.filters; ++f) *to++ = row[f * weights.filter_stride] / kHeadroom;
      }
    }
  });
  Sink plain(sums.data(), conv.all_filters());
  direct::convolve(conv, x, dense(conv, small.data()), nullptr, dense(plain, conv));
  fill(conv, sums.data(), bias, y);
}

void convolve(const Conv& conv, const Source& source, const Weights& weights, const float* bias,
              const Outputs& y) {
  const auto method = winograd::pays(conv) ? winograd::convolve : direct::convolve;
  const std::vector<double> totals = y.sink.totals();
  with_cheap_prologue(conv, source, [&](const Source& x) {
    if (method(conv, x, weights, bias, y)) return;
    y.sink.rewind(totals);
    convolve_with_headroom(conv, x, weights, bias, y);
  });
}

// One tap of a window as a window of its own, without the outputs for which it reads padding.
struct SingleTap {
  Window window;
  int first = 0;  // the first output that reads no padding

  SingleTap(const Window& w, int64_t tap) {
    while (first < w.outputs && !w.has(w.input(first, tap))) ++first;
    int end = first;
    while (end < w.outputs && w.has(w.input(end, tap))) ++end;
    window = {w.inputs, end - first, 1, w.stride, static_cast<int>(-w.input(first, tap))};
  }
};

// Computes each tap separately, so that an infinite dy is never multiplied by a padding zero.
void weight_gradient_with_headroom(const Conv& conv, const Source& x, const float* dy,
                                   float* dweights) {
  const int64_t filters = conv.all_filters(), size = conv.channels * filters;
  const Scratch small(conv.pixels() * filters), unwanted(filters);
  for (int64_t index = 0; index < conv.taps(); ++index, dweights += size) {
    const Cursor tap(conv.planes.kernel, conv.rows.kernel, conv.columns.kernel, index);
    const SingleTap deep(conv.planes, tap.plane), down(conv.rows, tap.row),
        across(conv.columns, tap.column);
    Conv own = conv;
    own.planes = deep.window, own.rows = down.window, own.columns = across.window;
    if (own.pixels() == 0) {
      std::fill_n(dweights, size, 0.f);
      continue;
    }
    Cursor at(own, 0);
    at.for_each_run(own.pixels(), [&](int64_t done, int pixels) {
      const int64_t plane = at.image * conv.planes.outputs + deep.first + at.plane;
      const int64_t line = plane * conv.rows.outputs + down.first + at.row;
      const float* from = dy + (line * conv.columns.outputs + across.first) * filters;
      std::transform(from, from + pixels * filters, small.data() + done * filters,
                     [](float g) { return g / kHeadroom; });
    });
    conv.is_depthwise() ? depthwise::weight_gradient(own, x, small.data(), dweights)
                        : direct::weight_gradient(own, x, small.data(), dweights, unwanted.data());
    for (int64_t i = 0; i < size; ++i) dweights[i] *= kHeadroom;
  }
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

void phase_gradient(const Conv& conv, const Source& dy, const Weights& w, const Outputs& all,
                    int plane, int row, int column) {
  const Phase deep(conv.planes, plane), down(conv.rows, row), across(conv.columns, column);
  const Conv back{conv.images, conv.filters,  conv.channels, deep.window,
                  down.window, across.window, conv.groups,   conv.tile};
  const int64_t planes = conv.planes.stride, rows = conv.rows.stride, columns = conv.columns.stride;
  const Outputs some{all.sink,
                     all.at(0, plane, row, column),
                     all.image_stride,
                     all.plane_stride * planes,
                     all.row_stride * rows,
                     all.column_stride * columns};
  if (back.patch() == 0 || conv.pixels() == 0) return fill(back, nullptr, nullptr, some);
  const Weights flipped{w.at(deep.last_tap, down.last_tap, across.last_tap),
                        -w.plane_stride * planes,
                        -w.row_stride * rows,
                        -w.column_stride * columns,
                        w.filter_stride,
                        w.channel_stride,
                        w.group_stride,
                        w.kept};
  convolve(back, dy, flipped, nullptr, some);
}

// The convolution whose input gradient, with the taps reversed, equals `conv`. Needs stride 1.
Conv adjoint(const Conv& conv) {
  const auto reversed = [](const Window& w) { return Phase(w, 0).window; };
  return {conv.images,           conv.filters,        conv.channels,
          reversed(conv.planes), reversed(conv.rows), reversed(conv.columns)};
}

// Whether the adjoint's products are the wider ones, as they are with few filters.
bool prefers_adjoint(const Conv& conv) {
  const bool strided = conv.planes.stride > 1 || conv.rows.stride > 1 || conv.columns.stride > 1;
  return !strided && conv.groups == 1 && conv.filters < kMaxLanes && scatter::pays(adjoint(conv));
}

// Turns the weights of `conv`, or their gradient, into those of its adjoint.
void reverse_weights(const Conv& conv, const float* from, float* to) {
  for (int64_t tap = conv.taps() - 1; tap >= 0; --tap) {
    float* own = to + tap * conv.channels * conv.filters;
    for (int64_t c = 0; c < conv.channels; ++c) {
      for (int64_t f = 0; f < conv.filters; ++f) own[f * conv.channels + c] = *from++;
    }
  }
}

bool forward_by_adjoint(const Conv& conv, const Source& x, const float* weights, const float* bias,
                        Sink& y) {
  const Scratch reversed(conv.patch() * conv.filters);
  reverse_weights(conv, weights, reversed.data());
  return scatter::input_gradient(adjoint(conv), x, reversed.data(), bias, y);
}

bool weight_gradient_by_adjoint(const Conv& conv, const Source& x, const float* dy,
                                float* dweights) {
  const Scratch whole(x.is_plain() ? 0 : conv.input_pixels() * conv.channels);
  const Scratch reversed(conv.patch() * conv.filters), unwanted(conv.channels);
  if (!x.is_plain()) x.read_all(conv.input_pixels(), whole.data());
  const bool is_finite = direct::weight_gradient(adjoint(conv), Source(dy, conv.filters),
                                                 x.is_plain() ? x.x() : whole.data(),
                                                 reversed.data(), unwanted.data());
  reverse_weights(adjoint(conv), reversed.data(), dweights);
  return is_finite;
}

}  // namespace

void conv_forward(const Conv& conv, const Source& x, const float* weights, const float* bias,
                  Sink& y) {
  if (conv.pixels() == 0) return;
  const Outputs outputs = dense(y, conv);
  if (conv.input_pixels() == 0) return fill(conv, nullptr, bias, outputs);
  if (conv.is_depthwise()) return depthwise::forward(conv, x, weights, y);
  if (prefers_adjoint(conv) && forward_by_adjoint(conv, x, weights, bias, y)) return;
  convolve(conv, x, dense(conv, weights, conv.panels), bias, outputs);
}

void conv_input_gradient(const Conv& conv, const Source& dy, const float* weights, Sink& dx) {
  if (conv.input_pixels() == 0) return;
  if (conv.is_depthwise() && conv.pixels()) return depthwise::input_gradient(conv, dy, weights, dx);
  if (scatter::pays(conv) && scatter::input_gradient(conv, dy, weights, nullptr, dx)) return;
  const Window &planes = conv.planes, &rows = conv.rows, &columns = conv.columns;
  const Outputs all =
      dense(dx, planes.inputs, rows.inputs, columns.inputs, int64_t{conv.groups} * conv.channels);
  for (int i = 0; i < std::min(planes.stride, planes.inputs); ++i) {
    for (int j = 0; j < std::min(rows.stride, rows.inputs); ++j) {
      for (int k = 0; k < std::min(columns.stride, columns.inputs); ++k) {
        phase_gradient(conv, dy, dense(conv, weights, conv.panels), all, i, j, k);
      }
    }
  }
}

void conv_weight_gradient(const Conv& conv, const Source& source, const float* dy, float* dweights,
                          float* dbias) {
  const bool empty = conv.pixels() == 0 || conv.input_pixels() == 0;
  if (empty || conv.is_depthwise()) {
    if (dbias) sum_channels({conv.pixels(), conv.all_filters(), 1}, dy, dbias);
    if (empty) {
      std::fill_n(dweights, conv.patch() * conv.all_filters(), 0.f);
    } else if (!depthwise::weight_gradient(conv, source, dy, dweights)) {
      weight_gradient_with_headroom(conv, source, dy, dweights);
    }
    return;
  }
  if (prefers_adjoint(conv) && weight_gradient_by_adjoint(conv, source, dy, dweights)) {
    if (dbias) sum_channels({conv.pixels(), conv.all_filters(), 1}, dy, dbias);
    return;
  }
  // Both methods also sum dy into dbias, at no extra cost, so they need a buffer for it.
  std::vector<float> unwanted(dbias ? 0 : conv.all_filters());
  const auto method = winograd::pays(conv) ? winograd::weight_gradient : direct::weight_gradient;
  with_cheap_prologue(conv, source, [&](const Source& x) {
    if (method(conv, x, dy, dweights, dbias ? dbias : unwanted.data())) return;
    weight_gradient_with_headroom(conv, x, dy, dweights);
    if (dbias) sum_channels({conv.pixels(), conv.all_filters(), 1}, dy, dbias);
  });
}

}  // namespace fastnorm
