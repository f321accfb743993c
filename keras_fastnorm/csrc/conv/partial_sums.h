// A weight gradient, summed over parts of the batch.
//
// The parts depend on the shape alone and are added in order, so results don't depend on the
// number of threads.
#pragma once

#include "core/scratch.h"
#include "core/thread_pool.h"

namespace fastnorm {

// Gives each part a gradient of its own to fill. The first part's is the result.
class PartialSums {
 public:
  PartialSums(int64_t rows, int64_t filters, int64_t parts, float* dweights, float* dbias)
      : weights_(rows * filters),
        filters_(filters),
        stride_(spread(weights_ + filters_)),
        parts_(parts),
        dweights_(dweights),
        dbias_(dbias),
        others_((parts - 1) * stride_) {}

  float* weights(int64_t part) const {
    return part ? others_.data() + (part - 1) * stride_ : dweights_;
  }
  float* bias(int64_t part) const { return part ? weights(part) + weights_ : dbias_; }

  void merge() const {
    if (parts_ == 1) return;
    const Cut pieces = Cut::at_most(weights_, 4096, kMaxLanes);
    parallel_for(pieces.count, [&](int64_t i) {
      add(dweights_ + pieces.begin(i), pieces.begin(i), pieces.width(i));
    });
    add(dbias_, weights_, filters_);
  }

 private:
  void add(float* __restrict total, int64_t offset, int64_t size) const {
    for (int64_t part = 1; part < parts_; ++part) {
      const float* sums = weights(part) + offset;
      for (int64_t i = 0; i < size; ++i) total[i] += sums[i];
    }
  }

  const int64_t weights_, filters_, stride_, parts_;
  float *const dweights_, *const dbias_;
  const Scratch others_;
};

// Cuts items into enough parts for kTasks tasks, but keeps at least `least` items in each.
inline Cut parts_of(int64_t items, int64_t least, int64_t tiles) {
  constexpr int64_t kTasks = 32;
  return Cut(items, std::clamp<int64_t>(items / least, 1, ceil_div(kTasks, tiles)), 1);
}

}  // namespace fastnorm
