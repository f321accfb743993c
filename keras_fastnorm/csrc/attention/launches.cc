// Attention by name. Each launch starts with q, [k, v], [bias], [noise] and four [mask]s, and each
// comment lists the further inputs -> outputs.
#include "dropout/noise.h"

namespace fastnorm {
namespace {

constexpr int kOperands = 9;

fastnorm_attention attention_of(const Launch& launch) {
  const std::vector<int> split = launch.in(1) ? std::vector<int>(4) : launch.integers("split", 4);
  return {launch.in(0),
          launch.in(1),
          launch.in(2),
          {split[0], split[1], split[2], split[3]},
          launch.in(3),
          {launch.in(5), launch.in(6), launch.in(7), launch.in(8)},
          launch.in(4) ? noise_of(launch, 4) : fastnorm_noise{},
          launch.real("scale"),
          launch.real("fill"),
          launch.flag("causal"),
          launch.flag("zeroes_unseen")};
}

// -> y
int attention(const Launch& launch, fastnorm_error* error) {
  const fastnorm_attention a = attention_of(launch);
  return fastnorm_attention_forward(&a, launch.out(0), error);
}

// dy -> dq, [dk, dv]
int attention_backward(const Launch& launch, fastnorm_error* error) {
  const fastnorm_attention a = attention_of(launch);
  return fastnorm_attention_backward(&a, launch.in(kOperands), launch.out(0),
                                     launch.optional_out(1), launch.optional_out(2), error);
}

// dy -> dscores
int attention_score_gradient(const Launch& launch, fastnorm_error* error) {
  const fastnorm_attention a = attention_of(launch);
  return fastnorm_attention_score_gradient(&a, launch.in(kOperands), launch.out(0), error);
}

}  // namespace

const NamedKernels& attention_kernels() {
  static const auto* kernels = new NamedKernels{
      {"attention", attention},
      {"attention_backward", attention_backward},
      {"attention_score_gradient", attention_score_gradient},
  };
  return *kernels;
}

}  // namespace fastnorm
