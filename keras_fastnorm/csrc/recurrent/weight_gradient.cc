// For each gate, dweights = h^T * (the gate's gradient), as one product over all samples and steps.
#include "conv/partial_sums.h"
#include "recurrent/recurrent.h"

namespace fastnorm {

void recurrent_weight_gradient(const Recurrent& r, const float* trace, const float* dx,
                               float* dweights, float* dbias) {
  constexpr int kDepth = 192;
  std::vector<float> unused(r.width());
  if (r.batch == 0) {
    std::fill_n(dweights, r.units * r.width(), 0.f);
    std::fill_n(dbias, dbias ? r.width() : 0, 0.f);
    return;
  }
  const Cut blocks = Cut::at_most(r.units, kBlockColumns, Packed::kUnit);
  const int64_t tiles = r.gates * blocks.count;
  const Cut parts = parts_of(r.batch * r.steps, kDepth + 2 * int64_t{r.units}, tiles);
  const PartialSums sums(r.units, r.width(), parts.count, dweights, dbias ? dbias : unused.data());
  parallel_for(parts.count * tiles, [&](int64_t task) {
    const int64_t part = task / tiles, block = task % tiles / r.gates, unit = blocks.begin(block);
    const int gate = static_cast<int>(task % r.gates), width = blocks.width(block);
    const int64_t column = int64_t{gate} * r.units + unit, stride = spread(r.units);
    float* operands = task_scratch(2 * kDepth * stride + Packed::size(kDepth, width));
    float *gradients = operands + kDepth * stride, *panels = gradients + kDepth * stride;
    float *out = sums.weights(part) + column, *bias = sums.bias(part) + column;
    std::fill_n(bias, width, 0.f);
    const bool is_reset = gate == 2 && !r.is_lstm();
    for (int64_t first = parts.begin(part); first < parts.end(part); first += kDepth) {
      const int depth = static_cast<int>(std::min<int64_t>(kDepth, parts.end(part) - first));
      for (int k = 0; k < depth; ++k) {
        const float* kept = trace + (first + k) * r.trace_width();
        const float* reset = kept + int64_t{kResetGate} * r.units;
        multiply_rows(kept, r.factors_of(gate, (first + k) / r.steps),
                      is_reset && !r.reset_after ? reset : nullptr, r.units, operands + k * stride);
        multiply_rows(dx + (first + k) * r.width() + column, nullptr,
                      is_reset && r.reset_after ? reset + unit : nullptr, width,
                      gradients + k * stride);
        if (dbias) add_row(gradients + k * stride, width, bias);
      }
      const int64_t then = first + depth;
      const int next = static_cast<int>(std::min<int64_t>(kDepth, parts.end(part) - then));
      const Ahead ahead{Region{trace + then * r.trace_width(), r.trace_width(), next, r.units},
                        Region{next ? dx + then * r.width() + column : dx, r.width(), next, width}};
      Packed({gradients, stride}, depth, width, panels)
          .multiply(MatrixView{operands, stride}.transposed(), r.units,
                    {out, r.width(), first > parts.begin(part) ? out : nullptr}, ahead);
    }
  });
  sums.merge();
}

}  // namespace fastnorm
