// The transforms of Winograd's F(2x2, 3x3), for one tile and a run of channels. winograd.cc gives
// the method. Each is one rule, applied down the columns and then along the rows.
#pragma once

#include "conv/table.h"
#include "gemm/loops.h"

namespace fastnorm {
namespace {

template <int Size>
struct Line {
  Vec at[Size];
};

// Calls write(i, v) for the To * To results of `rule` on the From * From values of read(i).
template <int From, int To, class Rule, class Read, class Write>
FASTNORM_INLINE void transform(Rule rule, Read read, Write write) {
  Line<From> rows[To];
#pragma GCC unroll 4
  for (int j = 0; j < From; ++j) {
    Line<From> column;
#pragma GCC unroll 4
    for (int i = 0; i < From; ++i) column.at[i] = read(i * From + j);
    const Line<To> result = rule(column.at);
#pragma GCC unroll 4
    for (int i = 0; i < To; ++i) rows[i].at[j] = result.at[i];
  }
#pragma GCC unroll 4
  for (int i = 0; i < To; ++i) {
    const Line<To> result = rule(rows[i].at);
#pragma GCC unroll 4
    for (int j = 0; j < To; ++j) write(i * To + j, result.at[j]);
  }
}

// B^T d B
void transform_inputs(const float* const* pixels, int64_t later, int channels, Planes to) {
  for_each_vector(channels, [&](int c, int n) FASTNORM_LAMBDA {
    transform<4, 4>(
        [](const Vec* d) FASTNORM_LAMBDA {
          return Line<4>{{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}};
        },
        [&](int i) FASTNORM_LAMBDA {
          if (i / 4 >= 2 && i % 4 >= 2) fetch(pixels[i], later + c);  // no earlier tile read these
          return load(pixels[i] + c, n);
        },
        [&](int i, Vec v) FASTNORM_LAMBDA { store(to.data + i * to.stride + c, v); });
  });
}

// G g G^T
void transform_weights(Planes from, int size, Planes to) {
  for (int c = 0; c < size; c += kLanes) {
    transform<3, 4>(
        [](const Vec* g) FASTNORM_LAMBDA {
          const Vec ends = g[0] + g[2];
          return Line<4>{{g[0], (ends + g[1]) * 0.5f, (ends - g[1]) * 0.5f, g[2]}};
        },
        [&](int i) FASTNORM_LAMBDA { return load(from.data + i * from.stride + c); },
        [&](int i, Vec v) FASTNORM_LAMBDA { store(to.data + i * to.stride + c, v); });
  }
}

// A^T m A + bias
void transform_outputs(Planes from, const float* bias, int64_t later, int filters,
                       float* const* pixels, float* total) {
  Vec all = load(total);
  for_each_vector(filters, [&](int f, int n) FASTNORM_LAMBDA {
    Vec outputs[4];
    const Vec offset = bias ? load(bias + f, n) : Vec{};
    transform<4, 2>(
        [](const Vec* m)
            FASTNORM_LAMBDA { return Line<2>{{m[0] + (m[1] + m[2]), (m[1] - m[2]) - m[3]}}; },
        [&](int i) FASTNORM_LAMBDA { return load(from.data + i * from.stride + f, n); },
        [&](int i, Vec v) FASTNORM_LAMBDA {
          fetch(pixels[i], later + f);
          store(pixels[i] + f, v + offset, n);
          outputs[i] = v;
        });
    all = mul_add((outputs[0] + outputs[1]) + (outputs[2] + outputs[3]), Vec{}, all);
  });
  store(total, all);
}

// A dy A^T
void transform_output_gradients(const float* const* pixels, int64_t later, int filters,
                                Planes panels, int depth, int row, float* column_sums) {
  for_each_vector(filters, [&](int f, int n) FASTNORM_LAMBDA {
    float* to = in_panels(panels.data, depth, row, f);
    transform<2, 4>(
        [](const Vec* y)
            FASTNORM_LAMBDA { return Line<4>{{y[0], y[0] + y[1], y[0] - y[1], -y[1]}}; },
        [&](int i) FASTNORM_LAMBDA {
          fetch(pixels[i], later + f);
          return load(pixels[i] + f, n);
        },
        [&](int i, Vec v) FASTNORM_LAMBDA {
          store(to + i * panels.stride, v);
          if (i == 5) store(column_sums + f, load(column_sums + f) + v);  // of all four pixels
        });
  });
}

// G^T u G
void transform_weight_gradients(Planes from, int filters, Planes to) {
  for_each_vector(filters, [&](int f, int n) FASTNORM_LAMBDA {
    transform<4, 3>(
        [](const Vec* u) FASTNORM_LAMBDA {
          const Vec middle = (u[1] + u[2]) * 0.5f;
          return Line<3>{{u[0] + middle, (u[1] - u[2]) * 0.5f, middle + u[3]}};
        },
        [&](int i) FASTNORM_LAMBDA { return load(from.data + i * from.stride + f, n); },
        [&](int i, Vec v) FASTNORM_LAMBDA { store(to.data + i * to.stride + f, v, n); });
  });
}

constexpr WinogradKernels kWinograd = {transform_inputs, transform_weights, transform_outputs,
                                       transform_output_gradients, transform_weight_gradients};

}  // namespace
}  // namespace fastnorm
