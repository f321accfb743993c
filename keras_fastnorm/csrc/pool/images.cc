// Sums over whole images, and their gradients, on the norm's inner loops.
#include <cmath>
#include <vector>

#include "core/thread_pool.h"
#include "norm/norm.h"
#include "pool/pool.h"

namespace fastnorm {
namespace {

// Cuts each image into parts by the shape alone, and those into blocks that fit the cache.
class Parts {
 public:
  explicit Parts(const Images& images)
      : images_(images),
        block_(std::clamp<int64_t>(8192 / images.channels, 8, 128)),
        parts_(std::max<int64_t>(images.pixels, 1),
               ceil_div(64, std::max<int64_t>(images.count, 1)), 4 * block_) {}

  // Calls visit(task, image, first pixel, count, spare memory for that many).
  template <class Visit>
  void run(Visit visit) const {
    parallel_for(images_.pixels ? images_.count * parts_.count : 0, [&](int64_t task) {
      const int64_t image = task / parts_.count, end = parts_.end(task % parts_.count);
      float* spare = task_scratch(block_ * images_.channels);
      for (int64_t at = parts_.begin(task % parts_.count); at < end; at += block_) {
        const int count = static_cast<int>(std::min(block_, end - at));
        visit(task, image, image * images_.pixels + at, count, spare);
      }
    });
  }

  // As `run`, but `visit` gets two sums for each channel. out = factor * the sum numbered `which`.
  template <class Visit>
  void reduce(int which, double factor, float* out, Visit visit) const {
    const int64_t channels = images_.channels;
    std::vector<double> sums(images_.count * parts_.count * 2 * channels);
    run([&](int64_t task, auto... block) {
      double* own = sums.data() + task * 2 * channels;
      visit(Sums{own, own + channels}, block...);
    });
    for (int64_t image = 0; image < images_.count; ++image) {
      double* total = sums.data() + (image * parts_.count * 2 + which) * channels;
      for (int64_t part = 1; part < parts_.count; ++part) {
        for (int64_t c = 0; c < channels; ++c) total[c] += total[part * 2 * channels + c];
      }
      for (int64_t c = 0; c < channels; ++c) *out++ = static_cast<float>(total[c] * factor);
    }
  }

 private:
  const Images images_;
  const int64_t block_;
  const Cut parts_;
};

double share_of_each(const Images& images) {
  return images.pixels ? 1 / static_cast<double>(images.pixels) : NAN;
}

}  // namespace

void mean_forward(const Images& images, const Source& x, float* y) {
  const int channels = images.channels;
  Parts(images).reduce(0, share_of_each(images), y,
                       [&](Sums sums, int64_t, int64_t pixel, int count, float* spare) {
                         add_moments(x.view(pixel, count, spare), channels, count, channels, sums);
                       });
}

void mean_backward(const Images& images, const float* dy, const float* skip, float* dx) {
  const int64_t channels = images.channels;
  std::vector<float> shares(images.count * channels + kMaxLanes), zeros(channels + kMaxLanes);
  const std::vector<float> ones(zeros.size(), 1.f);
  const double share = share_of_each(images);
  for (int64_t i = 0; i < images.count * channels; ++i)
    shares[i] = static_cast<float>(dy[i] * share);
  const auto kernel = active_isa().norm.find(kNoActivation, DType::kFloat32)->elementwise;
  Parts(images).run([&](int64_t, int64_t image, int64_t pixel, int count, float*) {
    const float* from = skip ? skip + pixel * channels : zeros.data();
    kernel({from, nullptr, nullptr, dx + pixel * channels, skip ? channels : 0, channels, count,
            images.channels},
           {zeros.data(), ones.data(), shares.data() + image * channels, 0});
  });
}

void gate_backward(const Images& images, const Source& x, const float* gate, const float* dy,
                   float* dx, float* dgate) {
  const int channels = images.channels;
  const Source gated(dy, channels, {}, gate, images.pixels);
  if (images.pixels == 1) {  // there is nothing to sum
    return Parts({1, images.count, channels})
        .run([&](int64_t, int64_t, int64_t pixel, int count, float* spare) {
          const Source product(x.view(pixel, count, spare), channels, {}, gated.x(pixel), 1);
          product.view(0, count, dgate + pixel * channels);
          gated.view(pixel, count, dx + pixel * channels);
        });
  }
  const std::vector<float> zeros(kMaxTileWidth + kMaxLanes);
  const auto kernel = active_isa().norm.find(kNoActivation, DType::kFloat32)->backward_sums;
  Parts(images).reduce(
      1, 1, dgate, [&](Sums sums, int64_t, int64_t pixel, int count, float* spare) {
        NormOperands operands{};
        operands.x = x.view(pixel, count, spare), operands.dy = gated.x(pixel);
        operands.mean = operands.scale = operands.offset = zeros.data();
        for (int j = 0; j < channels; j += kMaxTileWidth) {
          kernel(operands, {j, channels, 0, count, std::min(kMaxTileWidth, channels - j)},
                 {sums.first + j, sums.second + j});
        }
        gated.view(pixel, count, dx + pixel * channels);
      });
}

}  // namespace fastnorm
