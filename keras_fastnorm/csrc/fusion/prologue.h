// A prologue: elementwise ops that a kernel applies to its input as it reads it.
#pragma once

#include "fusion/elementwise.h"

namespace fastnorm {

// An input that is elementwise(x) * gate. A gate has a row for each image of `image_pixels`.
class Source {
 public:
  Source(const float* x, int64_t channels, const Elementwise& elementwise = {},
         const float* gate = nullptr, int64_t image_pixels = 0)
      : x_(x),
        residual_(elementwise.residual),
        gate_(gate),
        channels_(channels),
        image_pixels_(image_pixels),
        kernel_(elementwise, channels, nullptr) {}

  // Whether the prologue does nothing, so that x can be read directly.
  bool is_plain() const { return kernel_.is_idle() && !gate_; }
  bool is_costly() const { return kernel_.is_costly(); }
  int64_t channels() const { return channels_; }
  const float* x(int64_t pixel = 0) const { return x_ + pixel * channels_; }
  const float* residual(int64_t pixel) const {
    return residual_ ? residual_ + pixel * channels_ : nullptr;
  }

  // Writes channels [left, left + width) of `count` pixels that are `step` apart.
  void read(int64_t pixel, int64_t step, int64_t count, int64_t left, int width, float* to,
            int64_t stride) const;
  // `count` consecutive pixels: a pointer into x if it is plain, and else computed into `spare`.
  const float* view(int64_t pixel, int64_t count, float* spare) const;
  // Materializes the whole input, on all threads.
  void read_all(int64_t pixels, float* to) const;

 private:
  const float *const x_, *const residual_, *const gate_;
  const int64_t channels_, image_pixels_;
  const ElementwiseKernel kernel_;
};

// One task's cache of the last few image rows, so that the prologue computes each only once.
class Lines {
 public:
  Lines(const Source& source, int64_t line_pixels, int slots);

  const float* data() const { return source_.is_plain() ? source_.x() : spare_; }
  // The row's offset from data(). It is valid until another row takes that slot.
  int64_t offset(int64_t line, int slot);

 private:
  const Source& source_;
  const int64_t pixels_, stride_;
  float* const spare_;
  std::vector<int64_t> held_;
};

}  // namespace fastnorm
