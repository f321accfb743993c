// The convolutions' part of fastnorm.h.
#include "conv/conv.h"
#include "conv/panels.h"
#include "fusion/checked.h"
#include "norm/norm.h"

namespace fastnorm {
namespace {

const RoundedTile* read_tile(const char* name) {
  if (!name || !*name) return nullptr;
  for (const RoundedTile* const* tile = supported_tiles(); *tile; ++tile) {
    if (std::string(name) == (*tile)->name) return *tile;
  }
  reject(std::string("This CPU has no tile named '") + name + "'.");
}

// Checks the shapes and builds a Conv. For a transposed layout, it is the convolution from y to x.
Conv read_conv(const fastnorm_conv* given_conv, Shape x, const Shape& weights, Shape y) {
  const fastnorm_conv& c = given(given_conv, "conv");
  const std::string shapes = describe(x) + ", " + describe(weights) + " and " + describe(y);
  const auto check = [&](bool fits) {
    if (!fits) reject("Expected x, the weights and y to fit the convolution. Received: " + shapes);
  };
  check(c.layout >= FASTNORM_PLAIN && c.layout <= FASTNORM_MATRIX);
  if (c.layout == FASTNORM_MATRIX) {
    check(weights == Shape{x.back(), y.back()} && pixel_count(x) <= kLargestSize &&
          std::equal(x.begin(), x.end() - 1, y.begin(), y.end() - 1));
    const int pixels = static_cast<int>(pixel_count(x));
    const int channels = static_cast<int>(x.back()), filters = static_cast<int>(y.back());
    return {1, channels, filters, {}, {}, {pixels, pixels}, 1, read_tile(c.tile), c.panels};
  }
  if (c.layout == FASTNORM_TRANSPOSED) std::swap(x, y);
  std::vector<Window> windows = read_windows(c.axes, x, y);
  const size_t axes = x.size() - 2;
  check(weights.size() == x.size() && x[0] == y[0] && weights[axes] > 0);
  for (size_t i = 0; i < axes; ++i) {
    check(weights[i] == c.axes[i].kernel);
    if (c.axes[i].stride > 1 && c.axes[i].dilation > 1)
      reject("Expected an axis to have a stride or a dilation. Received: both");
  }
  const bool depthwise = c.layout == FASTNORM_DEPTHWISE;
  const int64_t groups = depthwise ? x.back() : x.back() / weights[axes];
  check(groups > 0 && y.back() % groups == 0 && (groups == 1 || c.layout != FASTNORM_TRANSPOSED));
  check(weights[axes] * (depthwise ? 1 : groups) == x.back() &&
        weights.back() == y.back() / (depthwise ? groups : 1));
  // If the kernel doesn't span planes, each plane can be treated as an image of its own.
  if (windows[0].is_plain()) x[0] = element_count({x[0], windows[0].inputs}), windows[0] = {};
  return {x[0],
          static_cast<int>(x.back() / groups),
          static_cast<int>(y.back() / groups),
          windows[0],
          windows[1],
          windows[2],
          static_cast<int>(groups),
          read_tile(c.tile),
          c.panels};
}

float* own(const fastnorm_tensor* tensor, const char* name) {
  return floats(tensor, name, shape_of(tensor, name), name);
}

float* for_each_filter(const fastnorm_tensor* tensor, const char* name, const Shape& y) {
  return floats(tensor, name, {y.back()}, "the filters");
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

fastnorm_panels* fastnorm_new_panels() { return new (std::nothrow) fastnorm_panels; }

void fastnorm_delete_panels(fastnorm_panels* panels) { delete panels; }

int fastnorm_conv_forward(const fastnorm_conv* conv, const fastnorm_prologue* x,
                          const fastnorm_tensor* weights, const fastnorm_epilogue* epilogue,
                          const fastnorm_tensor* y, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape shape = image_shape(y, "y");
    const Conv c = read_conv(conv, input_shape(x), shape_of(weights, "weights"), shape);
    const fastnorm_epilogue end = epilogue ? *epilogue : fastnorm_epilogue{};
    const float* bias = end.bias ? for_each_filter(end.bias, "bias", shape) : nullptr;
    const bool measured = end.mean || end.variance,
               transposed = conv->layout == FASTNORM_TRANSPOSED;
    float* mean = measured ? for_each_filter(end.mean, "mean", shape) : nullptr;
    float* variance = measured ? for_each_filter(end.variance, "variance", shape) : nullptr;
    const bool late = transposed || c.is_depthwise();
    Sink sink(own(y, "y"), shape.back(), read_elementwise(end.elementwise, shape),
              late ? bias : nullptr, measured);
    if (transposed) {
      conv_input_gradient(c, read_source(x), own(weights, "weights"), sink);
    } else {
      conv_forward(c, read_source(x), own(weights, "weights"), late ? nullptr : bias, sink);
    }
    if (measured) sink.moments(pixel_count(shape), mean, variance);
  });
}

int fastnorm_conv_input_gradient(const fastnorm_conv* conv, const fastnorm_tensor* dy,
                                 const fastnorm_tensor* weights, const fastnorm_tensor* skip,
                                 const fastnorm_tensor* dx, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape x = image_shape(dx, "dx"), y = image_shape(dy, "dy");
    const Conv c = read_conv(conv, x, shape_of(weights, "weights"), y);
    const Source source(own(dy, "dy"), y.back());
    Sink sink(own(dx, "dx"), x.back(), read_skip(skip, x));
    if (conv->layout == FASTNORM_TRANSPOSED) {
      conv_forward(c, source, own(weights, "weights"), nullptr, sink);
    } else {
      conv_input_gradient(c, source, own(weights, "weights"), sink);
    }
  });
}

int fastnorm_conv_weight_gradient(const fastnorm_conv* conv, const fastnorm_prologue* x,
                                  const fastnorm_tensor* dy, const fastnorm_tensor* dweights,
                                  const fastnorm_tensor* dbias, fastnorm_error* error) {
  return guarded(error, [&] {
    const Shape y = image_shape(dy, "dy");
    const Conv c = read_conv(conv, input_shape(x), shape_of(dweights, "dweights"), y);
    const Source source = read_source(x);
    const float* upstream = own(dy, "dy");
    float *dw = own(dweights, "dweights"),
          *db = dbias ? for_each_filter(dbias, "dbias", y) : nullptr;
    if (conv->layout != FASTNORM_TRANSPOSED)
      return conv_weight_gradient(c, source, upstream, dw, db);
    const Scratch whole(source.is_plain() ? 0 : c.pixels() * c.filters);
    if (!source.is_plain()) source.read_all(c.pixels(), whole.data());
    conv_weight_gradient(c, Source(upstream, y.back()),
                         source.is_plain() ? source.x() : whole.data(), dw, nullptr);
    if (db) sum_channels({pixel_count(y), y.back(), 1}, upstream, db);
  });
}
