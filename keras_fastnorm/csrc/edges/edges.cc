#include "edges/edges.h"

#include <cmath>
#include <cstring>

#include "core/thread_pool.h"
#include "norm/norm.h"

namespace fastnorm {

Stager::Stager(const Steps& steps, int64_t channels, const float* bias)
    : kernels_(*active_isa().norm.find(steps.activation, DType::kFloat32)),
      parameter_(steps.parameter),
      length_(round_up(channels, kMaxLanes) + kMaxLanes),
      idle_(!steps.mean && !steps.residual && !bias && !std::strcmp(steps.activation, "linear")),
      tables_(3 * length_) {
  float *mean = tables_.data(), *scale = mean + length_, *offset = scale + length_;
  std::fill_n(scale, channels, 1.f);
  for (int64_t c = 0; steps.mean && c < channels; ++c) {
    mean[c] = steps.mean[c], offset[c] = steps.beta[c];
    scale[c] =
        static_cast<float>(steps.gamma[c] * inverse_deviation(steps.variance[c], steps.epsilon));
  }
  for (int64_t c = 0; bias && c < channels; ++c) mean[c] -= bias[c];
}

void Stager::run(Stage stage, int64_t left) const {
  const float* mean = tables_.data() + left;
  kernels_.stage(stage, {mean, mean + length_, mean + 2 * length_, parameter_});
}

void Source::read(int64_t pixel, int64_t step, int64_t count, int64_t left, int width, float* to,
                  int64_t stride) const {
  if (is_plain()) {
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(x(pixel + i * step) + left, width, to + i * stride);
    return;
  }
  while (count > 0) {
    Stage stage{x(pixel) + left, nullptr, nullptr, to, step * channels_, stride, count, width};
    if (residual_) stage.residual = residual(pixel) + left;
    if (gate_) {
      stage.gate = gate_ + pixel / image_pixels_ * channels_ + left;
      stage.rows = std::min(count, ceil_div(image_pixels_ - pixel % image_pixels_, step));
    }
    stager_.run(stage, left);
    pixel += stage.rows * step, to += stage.rows * stride, count -= stage.rows;
  }
}

const float* Source::view(int64_t pixel, int64_t count, float* spare) const {
  if (is_plain()) return x(pixel);
  read(pixel, 1, count, 0, static_cast<int>(channels_), spare, channels_);
  return spare;
}

void Source::read_all(int64_t pixels, float* to) const {
  if (pixels == 0) return;
  const Cut tasks = Cut::at_most(pixels, ceil_div(1 << 15, channels_), 1);
  parallel_for(tasks.count, [&](int64_t i) {
    read(tasks.begin(i), 1, tasks.width(i), 0, static_cast<int>(channels_),
         to + tasks.begin(i) * channels_, channels_);
  });
}

Lines::Lines(const Source& source, int64_t line_pixels, int slots)
    : source_(source),
      pixels_(line_pixels),
      stride_(spread(line_pixels * source.channels())),
      spare_(source.is_plain() ? nullptr : task_scratch(slots * stride_)),
      held_(source.is_plain() ? 0 : slots, -1) {}

int64_t Lines::offset(int64_t line, int slot) {
  if (source_.is_plain()) return line * pixels_ * source_.channels();
  if (held_[slot] != line) source_.view(line * pixels_, pixels_, spare_ + slot * stride_);
  held_[slot] = line;
  return slot * stride_;
}

void Sink::open(int64_t parts) {
  for (size_t at = 0; at < parts_.size(); at += totals_.size()) {
    for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += parts_[at + i];
  }
  parts_.assign(parts * totals_.size(), 0);
}

void Sink::finish(float* first, int64_t stride, int count, int width, int64_t part) {
  if (is_idle() || count == 0) return;
  const int64_t left = (first - y_) % channels_;
  if (!stager_.is_idle()) {
    stager_.run({first, residual(first), nullptr, first, stride, stride, count, width}, left);
  }
  if (!takes_moments()) return;
  double* sums = parts_.data() + part * totals_.size() + left;
  add_moments(first, stride, count, width, {sums, sums + channels_});
}

void Sink::moments(int64_t pixels, float* mean, float* variance) {
  open(0);
  for (int64_t c = 0; c < channels_; ++c) {
    find_moments(totals_[c], totals_[channels_ + c], pixels, mean + c, variance + c);
  }
}

}  // namespace fastnorm
