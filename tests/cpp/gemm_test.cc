// One block's product, in float32 and with each tile for bfloat16.
#include <cstring>

#include "conv/conv.h"
#include "gemm/table.h"
#include "shaped.h"

namespace fastnorm::testing {
namespace {

// To the nearest of 8 bits, and to the even one in a tie.
double rounded(float value) {
  int exponent;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
}

void check(const RoundedTile* tile, int rows, int depth, int columns, int variant) {
  const Context context(std::string(tile ? tile->name : "float32") +
                        describe({rows, depth, columns, variant}));
  const Floats a = uniform(rows * depth, -1, 1, 1), b = uniform(depth * columns, -1, 1, 2);
  const Floats start = uniform(rows * columns, -1, 1, 3);
  Floats panels(depth * round_up(columns, 2 * kMaxLanes), kNan), out = start;
  active_isa().gemm.pack({b.data(), columns, 1, depth, columns, depth}, panels.data(), nullptr);
  Product p{};
  p.a = a.data(), p.panels = panels.data(), p.out = out.data(), p.out_stride = columns;
  p.transposed = variant % 2, p.a_stride = p.transposed ? rows : depth;
  p.rows = rows, p.depth = depth, p.columns = columns;
  if (variant % 3 == 1) p.start = start.data();
  if (variant % 3 == 2) p.start = p.out, p.start_stride = columns;
  (tile ? tile->multiply : active_isa().gemm.multiply)(p);
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      double sum = p.start ? start[i * p.start_stride + j] : 0, size = std::abs(sum);
      for (int k = 0; k < depth; ++k) {
        const float left = a[p.transposed ? k * rows + i : i * depth + k],
                    right = b[k * columns + j];
        const double term = tile ? rounded(left) * rounded(right) : double{left} * right;
        sum += term, size += std::abs(term);
      }
      CHECK_NEAR(out[i * columns + j], sum, 4 * kUlp * size);
    }
  }
}

template <class Visit>
void for_each_tile(Visit visit) {
  for (const RoundedTile* const* tile = supported_tiles(); *tile; ++tile) visit(*tile);
}

ISA_TEST(every_tile_on_every_tail) {
  const auto all = [](const RoundedTile* tile) {
    for (int trial = 0; trial < 70; ++trial)
      check(tile, 1 + trial, 1 + trial * 11 % 67, 1 + trial * 23 % 71, trial);
    for (const int variant : {2, 3}) check(tile, 33, kBlockDepth, kBlockColumns, variant);
  };
  all(nullptr), for_each_tile(all);
}

// The output, and then the gradients.
Floats run(const Conv& conv, Floats x, Floats w, Floats dy) {
  Floats y(dy.size(), kNan), dx(x.size(), kNan), dw(w.size(), kNan);
  Sink forward(y.data(), conv.filters), backward(dx.data(), conv.channels);
  conv_forward(conv, Source(x.data(), conv.channels), w.data(), nullptr, forward);
  conv_input_gradient(conv, Source(dy.data(), conv.filters), w.data(), backward);
  conv_weight_gradient(conv, Source(x.data(), conv.channels), dy.data(), dw.data(), nullptr);
  append(y, dx), append(y, dw);
  return y;
}

ISA_TEST(a_convolution_rounds_its_operands_and_nothing_else) {
  Conv conv{2, 35, 33, {}, {7, 4, 3, 2, 1}, {9, 9, 3, 1, 1}};
  const auto eighths = [](int64_t count, float factor) {
    Floats values = uniform(count, -8, 8, count);
    for (float& value : values) value = std::round(value) / 8 * factor;
    return values;
  };
  const auto with = [&](float factor) {
    return run(conv, eighths(conv.input_pixels() * conv.channels, factor),
               eighths(conv.patch() * conv.filters, factor),
               eighths(conv.pixels() * conv.filters, factor));
  };
  const Floats exact = with(1);
  for_each_tile([&](const RoundedTile* tile) {
    conv.tile = tile;
    for (const int threads : {1, 5}) set_thread_count(threads), CHECK(with(1.001f) == exact);
  });
}

}  // namespace
}  // namespace fastnorm::testing
