// A kernel's edges: the steps that it takes on each input as it reads it, and on each output while
// that is in the cache. They save the passes over memory that a norm would make by itself.
//
// Tensors are float32, and seen as [pixels, channels].
#pragma once

#include <vector>

#include "core/scratch.h"
#include "norm/table.h"

namespace fastnorm {

// activation((x - mean) / sqrt(variance + epsilon) * gamma + beta + residual). The four vectors
// are all set, or all null.
struct Steps {
  const float *mean = nullptr, *variance = nullptr, *gamma = nullptr, *beta = nullptr;
  float epsilon = 0;
  const float* residual = nullptr;
  const char* activation = "linear";
  float parameter = 0;
};

// Steps made ready for the inner loop. They round as the norm's own kernels do.
class Stager {
 public:
  // `bias` is added first, unless it is null.
  Stager(const Steps& steps, int64_t channels, const float* bias);

  bool is_idle() const { return idle_; }
  bool is_costly() const { return kernels_.is_costly; }
  // The stage's columns start at channel `left`.
  void run(Stage stage, int64_t left) const;

 private:
  const NormKernels& kernels_;
  const float parameter_;
  const int64_t length_;
  const bool idle_;
  std::vector<float> tables_;
};

// An input that is steps(x) * gate. A gate has a row for each image of `image_pixels`.
class Source {
 public:
  Source(const float* x, int64_t channels, const Steps& steps = {}, const float* gate = nullptr,
         int64_t image_pixels = 0)
      : x_(x),
        residual_(steps.residual),
        gate_(gate),
        channels_(channels),
        image_pixels_(image_pixels),
        stager_(steps, channels, nullptr) {}

  // Whether it is x itself.
  bool is_plain() const { return stager_.is_idle() && !gate_; }
  bool is_costly() const { return stager_.is_costly(); }
  int64_t channels() const { return channels_; }
  const float* x(int64_t pixel = 0) const { return x_ + pixel * channels_; }
  const float* residual(int64_t pixel) const {
    return residual_ ? residual_ + pixel * channels_ : nullptr;
  }

  // Writes channels [left, left + width) of `count` pixels that are `step` apart.
  void read(int64_t pixel, int64_t step, int64_t count, int64_t left, int width, float* to,
            int64_t stride) const;
  // Whole pixels that lie side by side: x's own where that will do, and else a copy in `spare`.
  const float* view(int64_t pixel, int64_t count, float* spare) const;
  // On all threads.
  void read_all(int64_t pixels, float* to) const;

 private:
  const float *const x_, *const residual_, *const gate_;
  const int64_t channels_, image_pixels_;
  const Stager stager_;
};

// Within one task, the last few lines of a source that is not plain. So each is made only once.
class Lines {
 public:
  Lines(const Source& source, int64_t line_pixels, int slots);

  const float* data() const { return source_.is_plain() ? source_.x() : spare_; }
  // From data(). It holds until another line takes that slot.
  int64_t offset(int64_t line, int slot);

 private:
  const Source& source_;
  const int64_t pixels_, stride_;
  float* const spare_;
  std::vector<int64_t> held_;
};

// An output that becomes steps(y + bias), of which the moments may be taken.
class Sink {
 public:
  Sink(float* y, int64_t channels, const Steps& steps = {}, const float* bias = nullptr,
       bool takes_moments = false)
      : y_(y),
        residual_(steps.residual),
        channels_(channels),
        stager_(steps, channels, bias),
        totals_(takes_moments ? 2 * channels : 0) {}

  float* y() const { return y_; }
  const float* residual(const float* at) const {
    return residual_ ? residual_ + (at - y_) : nullptr;
  }
  bool is_idle() const { return stager_.is_idle() && !takes_moments(); }
  // If so, the work must be cut into parts by its shape alone.
  bool takes_moments() const { return !totals_.empty(); }

  // Before each round of tasks. Those that share a part must not share channels.
  void open(int64_t parts);
  // Once for each element of y: `width` channels of `count` pixels, `stride` floats apart.
  void finish(float* first, int64_t stride, int count, int width, int64_t part);
  void moments(int64_t pixels, float* mean, float* variance);

 private:
  float* const y_;
  const float* const residual_;
  const int64_t channels_;
  const Stager stager_;
  std::vector<double> totals_, parts_;
};

}  // namespace fastnorm
