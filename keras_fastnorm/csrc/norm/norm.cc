#include "norm/norm.h"

#include <cmath>
#include <vector>

#include "core/checks.h"
#include "core/thread_pool.h"

namespace fastnorm {
namespace {

enum class Order { kForward, kReverse };

// Calls visit(tile, part) for every tile. A second pass goes in reverse, to start on what the
// first one left in the cache.
template <class Visit>
void run(const Tiling& tiling, Order order, Visit visit) {
  const int64_t tasks = tiling.tasks(), batch = tiling.worth_threads() ? 1 : tasks;
  parallel_for(tasks / batch, [&](int64_t index) {
    for (int64_t i = index * batch; i < (index + 1) * batch; ++i) {
      const int64_t task = order == Order::kForward ? i : tasks - 1 - i;
      tiling.for_each_tile(task, [&](const Tile& tile) { visit(tile, tiling.part_of(task)); });
    }
  });
}

struct ChannelSums {
  std::vector<double> first, second;
};

ChannelSums reduce(const Tiling& tiling, int64_t channels, const NormOperands& operands,
                   void (*kernel)(const NormOperands&, const Tile&, Sums)) {
  const int64_t columns = tiling.columns(), row = 2 * columns;
  std::vector<double> partial(tiling.parts() * row);
  run(tiling, Order::kForward, [&](const Tile& tile, int64_t part) {
    double* first = &partial[part * row + tile.column];
    kernel(operands, tile, {first, first + columns});
  });
  for (int64_t part = 1; part < tiling.parts(); ++part) {
    for (int64_t j = 0; j < row; ++j) partial[j] += partial[part * row + j];
  }
  ChannelSums sums{std::vector<double>(channels), std::vector<double>(channels)};
  tiling.for_each_column([&](int64_t column, int64_t channel) {
    sums.first[channel] += partial[column];
    sums.second[channel] += partial[columns + column];
  });
  return sums;
}

template <class Value>
std::vector<float> table(const Tiling& tiling, Value value) {
  std::vector<float> entries(tiling.columns() + kMaxLanes);
  tiling.for_each_column([&](int64_t column, int64_t channel) {
    entries[column] = static_cast<float>(value(channel));
  });
  return entries;
}

std::vector<double> inverse_deviations(const Norm& norm) {
  std::vector<double> inverse(norm.extent.channels);
  for (int64_t c = 0; c < norm.extent.channels; ++c) {
    inverse[c] = inverse_deviation(norm.variance[c], norm.epsilon);
  }
  return inverse;
}

// Whether `out` is too large to stay in a cache, and is not an input that is cached already.
bool worth_streaming(const Extent& extent, const NormOperands& o) {
  constexpr int64_t kCacheFloats = 2 << 20;
  // Rows a page or more apart, streamed side by side in parts of lines, lose to plain stores.
  if (extent.inner == 1 && extent.channels >= 1024 && active_isa().lanes < kMaxLanes) return false;
  const bool aligned = reinterpret_cast<uintptr_t>(o.out) % (kMaxLanes * sizeof(float)) == 0 &&
                       (extent.inner == 1 ? extent.channels : extent.inner) % kMaxLanes == 0;
  const bool fresh = o.out != o.x && o.out != o.residual && o.out != o.dy && o.out != o.y;
  return o.out && aligned && fresh && extent.size() >= kCacheFloats;
}

// What the forward and backward passes share.
struct Plan {
  const Tiling tiling;
  const NormKernels& kernels;
  const std::vector<double> inverse;
  const std::vector<float> mean, scale, offset;
  NormOperands operands{};

  explicit Plan(const Norm& norm)
      : tiling(norm.extent),
        kernels(*active_isa().norm.find(norm.activation, norm.dtype)),
        inverse(inverse_deviations(norm)),
        mean(table(tiling, [&](int64_t c) { return norm.mean[c]; })),
        scale(table(tiling, [&](int64_t c) { return norm.gamma[c] * inverse[c]; })),
        offset(table(tiling, [&](int64_t c) { return norm.beta[c]; })) {
    operands.x = norm.x;
    operands.residual = norm.residual;
    operands.mean = mean.data();
    operands.scale = scale.data();
    operands.offset = offset.data();
    operands.activation = norm.activation;
  }
};

ChannelSums moment_sums(Extent extent, DType dtype, const void* x) {
  const std::vector<double> zeros(extent.channels);
  if (extent.size() == 0) return {zeros, zeros};
  NormOperands operands{};
  operands.x = x;
  const auto kernel = active_isa().norm.find(kNoActivation, dtype)->moments;
  return reduce(Tiling(extent), extent.channels, operands, kernel);
}

// Gives each channel its group's totals.
void share_within(int64_t group, ChannelSums* sums) {
  if (group == 1) return;
  for (std::vector<double>* own : {&sums->first, &sums->second}) {
    for (auto at = own->begin(); at != own->end(); at += group) {
      std::fill_n(at, group, std::accumulate(at, at + group, 0.0));
    }
  }
}

}  // namespace

fastnorm_activation known_activation(fastnorm_activation activation) {
  const char* name = &given(activation.name, "activation");
  if (!active_isa().norm.find(activation, DType::kFloat32)) {
    reject(std::string("No kernel for the activation '") + name + "'.");
  }
  return activation;
}

void add_moments(const float* x, int64_t stride, int rows, int width, Sums sums) {
  NormOperands operands{};
  operands.x = x;
  const auto kernel = active_isa().norm.find(kNoActivation, DType::kFloat32)->moments;
  for (int j = 0; j < width; j += kMaxTileWidth) {
    kernel(operands, {j, stride, 0, rows, std::min(kMaxTileWidth, width - j)},
           {sums.first + j, sums.second + j});
  }
}

void find_moments(double first, double second, int64_t count, float* mean, float* variance) {
  // In double, since this subtraction can cancel twice as many digits as a float has.
  const double average = count ? first / static_cast<double>(count) : NAN;
  const double spread = count ? second / static_cast<double>(count) - average * average : NAN;
  *mean = static_cast<float>(average);
  *variance = spread < 0 ? 0 : static_cast<float>(spread);
}

void compute_moments(Extent extent, DType dtype, const void* x, float* mean, float* variance,
                     int64_t group) {
  ChannelSums sums = moment_sums(extent, dtype, x);
  share_within(group, &sums);
  const int64_t count = extent.size() ? extent.per_channel() * group : 0;
  for (int64_t c = 0; c < extent.channels; ++c) {
    find_moments(sums.first[c], sums.second[c], count, mean + c, variance + c);
  }
}

void sum_channels(Extent extent, const float* x, float* sums) {
  const std::vector<double> totals = moment_sums(extent, DType::kFloat32, x).first;
  for (int64_t c = 0; c < extent.channels; ++c) sums[c] = static_cast<float>(totals[c]);
}

void update_moving(int64_t channels, const float* mean, const float* variance, float keep,
                   float rate, float* moving_mean, float* moving_variance) {
  for (int64_t c = 0; c < channels; ++c) {
    if (!std::isfinite(mean[c]) || !std::isfinite(variance[c])) continue;
    moving_mean[c] = moving_mean[c] * keep + mean[c] * rate;
    moving_variance[c] = moving_variance[c] * keep + variance[c] * rate;
  }
}

void normalize(const Norm& norm, void* y) {
  if (norm.extent.size() == 0) return;
  Plan plan(norm);
  plan.operands.out = y;
  plan.operands.streams = worth_streaming(norm.extent, plan.operands);
  run(plan.tiling, Order::kReverse,
      [&](const Tile& tile, int64_t) { plan.kernels.forward(plan.operands, tile); });
}

// With r = 1 / sqrt(variance + epsilon), d = x - mean and g = dy * activation'(z):
//   dbeta = sum(g), dgamma = r * sum(g * d), dx = gamma * r * (g - (dbeta + d * r * dgamma) / n)
// where the term over n is there only for batch statistics, and is summed over a group.
void normalize_backward(const Norm& norm, const NormGradients& gradients) {
  const int64_t channels = norm.extent.channels;
  if (norm.extent.size() == 0) {
    if (!gradients.dgamma) return;
    std::fill_n(gradients.dgamma, channels, 0.f);
    std::fill_n(gradients.dbeta, channels, 0.f);
    return;
  }
  Plan plan(norm);
  NormOperands& operands = plan.operands;
  operands.dy = gradients.dy;
  operands.y = gradients.y;
  if (gradients.y && !plan.kernels.takes_y) {
    reject(std::string("The output of '") + norm.activation.name + "' doesn't give its slope.");
  }
  void* g = nullptr;
  ChannelSums sums;
  if (gradients.dgamma) {
    const bool in_dx = plan.kernels.keeps_g && !gradients.dresidual && gradients.dx != norm.x;
    g = operands.out = in_dx ? gradients.dx : gradients.dresidual;
    operands.streams = !in_dx && worth_streaming(norm.extent, operands);
    sums = reduce(plan.tiling, channels, operands, plan.kernels.backward_sums);
    for (int64_t c = 0; c < channels; ++c) {
      gradients.dbeta[c] = static_cast<float>(sums.first[c]);
      gradients.dgamma[c] = static_cast<float>(sums.second[c] * plan.inverse[c]);
      sums.first[c] *= norm.gamma[c], sums.second[c] *= norm.gamma[c];
    }
  }

  std::vector<float> slope, offset;
  if (gradients.batch_statistics) {
    share_within(norm.group, &sums);
    const double share = -1.0 / static_cast<double>(norm.extent.per_channel() * norm.group);
    slope = table(plan.tiling, [&](int64_t c) {
      return share * plan.inverse[c] * plan.inverse[c] * plan.inverse[c] * sums.second[c];
    });
    offset = table(plan.tiling, [&](int64_t c) { return share * plan.inverse[c] * sums.first[c]; });
    operands.dx_slope = slope.data();
    operands.dx_offset = offset.data();
  }
  auto kernel = plan.kernels.backward_input;
  if (g) {  // g already includes the activation's derivative
    kernel = active_isa().norm.find(kNoActivation, norm.dtype)->backward_input;
    operands.dy = g;
    operands.residual = operands.y = nullptr;
  }
  operands.out = gradients.dx;
  operands.streams = worth_streaming(norm.extent, operands);
  run(plan.tiling, Order::kReverse, [&](const Tile& tile, int64_t) { kernel(operands, tile); });
}

}  // namespace fastnorm
