// A group norm is a batch norm of each sample, whose channels share their statistics. All its
// passes over one sample follow each other, so the later ones find it in the cache.
#include "norm/samples.h"

#include <vector>

#include "core/scratch.h"
#include "core/thread_pool.h"
#include "norm/norm.h"

namespace fastnorm {
namespace {

class Sample {
 public:
  Sample(const SampleNorm& all, int64_t index)
      : all_(all),
        extent_{all.rows / all.samples, all.own.width, 1},
        group_(all.own.width / all.groups),
        offset_(index * extent_.size() * (all.dtype == DType::kFloat32 ? 4 : 2)),
        statistics_(all.own.statistics + 2 * index * all.groups),
        mean_(all.own.width),
        variance_(all.own.width) {}

  void forward(const RowOutputs& out) {
    const void* x = own(all_.own.x);
    if (out.sum) add(x, own(out.addend), own(out.sum)), x = own(out.sum);
    compute_moments(extent_, all_.dtype, x, mean_.data(), variance_.data(), group_);
    for (int i = 0; i < all_.groups; ++i) {
      statistics_[2 * i] = mean_[i * group_], statistics_[2 * i + 1] = variance_[i * group_];
    }
    normalize(norm(x), own(out.y));
  }

  void backward(const RowGradients& g, float* dgamma, float* dbeta) {
    for (int c = 0; c < all_.own.width; ++c) {
      mean_[c] = statistics_[c / group_ * 2], variance_[c] = statistics_[c / group_ * 2 + 1];
    }
    normalize_backward(norm(own(all_.own.x)),
                       {own(g.dy), nullptr, true, own(g.dx), own(g.dresidual), dgamma, dbeta});
    if (g.skip) add(own(g.dx), own(g.skip), own(g.dx));
  }

 private:
  void* own(const void* tensor) const {
    return tensor ? static_cast<char*>(const_cast<void*>(tensor)) + offset_ : nullptr;
  }

  void add(const void* a, const void* b, void* sum) const {
    Norm plus = activation_alone(extent_.size(), all_.dtype, a, kNoActivation);
    plus.residual = b;
    normalize(plus, sum);
  }

  Norm norm(const void* x) const {
    const RowNorm& n = all_.own;
    return {extent_, all_.dtype, x,         own(n.residual), mean_.data(), variance_.data(),
            n.gamma, n.beta,     n.epsilon, n.activation,    group_};
  }

  const SampleNorm& all_;
  const Extent extent_;
  const int64_t group_, offset_;
  float* const statistics_;
  std::vector<float> mean_, variance_;
};

// Cuts the samples by the shape alone, so that sums don't depend on the number of threads.
Cut parts_of(const SampleNorm& norm) {
  const int64_t size = norm.rows * norm.own.width;
  return Cut(norm.samples, std::clamp<int64_t>(size >> 13, 1, 128), 1);
}

}  // namespace

void normalize_samples(const SampleNorm& norm, const RowOutputs& outputs) {
  if (norm.samples == 0) return;
  const auto kernel = active_isa().norm.find(norm.own.activation, norm.dtype)->rows_forward;
  const Cut parts = parts_of(norm);
  parallel_for(parts.count, [&](int64_t part) {
    if (!norm.groups) return kernel(norm.own, outputs, parts.begin(part), parts.end(part));
    for (int64_t i = parts.begin(part); i < parts.end(part); ++i) Sample(norm, i).forward(outputs);
  });
}

// The sums over a few rows, or over one sample, are in float, and longer ones in double.
void normalize_samples_backward(const SampleNorm& norm, const RowGradients& gradients,
                                float* dgamma, float* dbeta) {
  const int64_t width = norm.own.width, length = round_up(width, kMaxLanes);
  std::fill_n(dgamma, width, 0.f), std::fill_n(dbeta, width, 0.f);
  if (norm.samples == 0) return;
  const auto kernel = active_isa().norm.find(norm.own.activation, norm.dtype)->rows_backward;
  const Cut parts = parts_of(norm);
  const int64_t step = norm.groups ? 1 : 64;
  std::vector<double> totals(parts.count * 2 * length);
  parallel_for(parts.count, [&](int64_t part) {
    float* const sums = task_scratch(3 * length);
    for (int64_t i = parts.begin(part); i < parts.end(part); i += step) {
      std::fill_n(sums, 2 * length, 0.f);
      if (norm.groups) {
        Sample(norm, i).backward(gradients, sums, sums + length);
      } else {
        const int64_t end = std::min(i + step, parts.end(part));
        kernel(norm.own, gradients, i, end, sums, sums + length, sums + 2 * length);
      }
      for (int64_t j = 0; j < 2 * length; ++j) totals[part * 2 * length + j] += sums[j];
    }
  });
  for (int64_t part = 1; part < parts.count; ++part) {
    for (int64_t j = 0; j < 2 * length; ++j) totals[j] += totals[part * 2 * length + j];
  }
  for (int64_t j = 0; j < width; ++j) {
    dgamma[j] = static_cast<float>(totals[j]), dbeta[j] = static_cast<float>(totals[length + j]);
  }
}

}  // namespace fastnorm
