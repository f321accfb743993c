#include "fusion/prologue.h"

#include "core/thread_pool.h"

namespace fastnorm {

void Source::read(int64_t pixel, int64_t step, int64_t count, int64_t left, int width, float* to,
                  int64_t stride) const {
  if (is_plain()) {
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(x(pixel + i * step) + left, width, to + i * stride);
    return;
  }
  while (count > 0) {
    ElementwiseRows rows{x(pixel) + left,  nullptr, nullptr, to,
                         step * channels_, stride,  count,   width};
    if (residual_) rows.residual = residual(pixel) + left;
    if (gate_) {
      rows.gate = gate_ + pixel / image_pixels_ * channels_ + left;
      rows.count = std::min(count, ceil_div(image_pixels_ - pixel % image_pixels_, step));
    }
    kernel_.run(rows, left);
    pixel += rows.count * step, to += rows.count * stride, count -= rows.count;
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

}  // namespace fastnorm
