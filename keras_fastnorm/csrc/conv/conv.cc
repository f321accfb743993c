// Chooses each convolution's method, by its shape alone.
#include "conv/conv.h"

#include "conv/direct.h"
#include "conv/winograd.h"
#include "core/thread_pool.h"

namespace fastnorm {
namespace {

void convolve(const Conv& conv, const float* x, const Weights& weights, const float* bias,
              const Outputs& y) {
  (winograd::pays(conv) ? winograd::convolve : direct::convolve)(conv, x, weights, bias, y);
}

Outputs dense(float* data, int64_t rows, int64_t columns, int64_t channels) {
  return {data, rows * columns * channels, columns * channels, channels};
}

Weights dense(const Conv& conv, const float* data) {
  const int64_t tap = int64_t{conv.channels} * conv.filters;
  return {data, conv.columns.kernel * tap, tap, conv.filters, 1};
}

// The inputs first, first + stride, ... all meet the same taps. Their gradient is a convolution
// of dy, with stride 1, by those taps from the last one backwards.
struct Phase {
  Window window;
  int last_tap;

  Phase(const Window& w, int first) {
    const int64_t at = int64_t{first} + w.before, tap = at % w.stride;
    const int taps = static_cast<int>(ceil_div(w.kernel - tap, w.stride));
    window = {w.outputs, static_cast<int>(ceil_div(w.inputs - first, w.stride)), taps, 1,
              taps - 1 - static_cast<int>(at / w.stride)};
    last_tap = static_cast<int>(tap + int64_t{taps - 1} * w.stride);
  }
};

void clear(const Conv& conv, const Outputs& y) {
  parallel_for(conv.images, [&](int64_t image) {
    for (int row = 0; row < conv.rows.outputs; ++row) {
      for (int column = 0; column < conv.columns.outputs; ++column) {
        std::fill_n(y.at(image, row, column), conv.filters, 0.f);
      }
    }
  });
}

}  // namespace

void conv_forward(const Conv& conv, const float* x, const float* weights, const float* bias,
                  float* y) {
  if (conv.images == 0) return;
  convolve(conv, x, dense(conv, weights), bias,
           dense(y, conv.rows.outputs, conv.columns.outputs, conv.filters));
}

void conv_input_gradient(const Conv& conv, const float* dy, const float* weights, float* dx) {
  if (conv.images == 0) return;
  const Window &rows = conv.rows, &columns = conv.columns;
  const Weights w = dense(conv, weights);
  const Outputs all = dense(dx, rows.inputs, columns.inputs, conv.channels);
  for (int i = 0; i < std::min(rows.stride, rows.inputs); ++i) {
    for (int j = 0; j < std::min(columns.stride, columns.inputs); ++j) {
      const Phase down(rows, i), across(columns, j);
      const Conv back{conv.images, conv.filters, conv.channels, down.window, across.window};
      const Outputs some{all.at(0, i, j), all.image_stride, all.row_stride * rows.stride,
                         all.column_stride * columns.stride};
      if (back.patch() == 0) {
        clear(back, some);
        continue;
      }
      const Weights flipped{
          w.data + down.last_tap * w.row_stride + across.last_tap * w.column_stride,
          -w.row_stride * rows.stride, -w.column_stride * columns.stride, w.filter_stride,
          w.channel_stride};
      convolve(back, dy, flipped, nullptr, some);
    }
  }
}

void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dweights,
                          float* dbias) {
  if (conv.images == 0) {
    std::fill_n(dweights, conv.patch() * conv.filters, 0.f);
    std::fill_n(dbias, conv.filters, 0.f);
    return;
  }
  const auto method = winograd::pays(conv) ? winograd::weight_gradient : direct::weight_gradient;
  method(conv, x, dy, dweights, dbias);
}

}  // namespace fastnorm
