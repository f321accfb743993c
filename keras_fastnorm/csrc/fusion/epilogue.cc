#include "fusion/epilogue.h"

#include "norm/norm.h"

namespace fastnorm {

void Sink::open(int64_t parts) {
  for (size_t at = 0; at < parts_.size(); at += totals_.size()) {
    for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += parts_[at + i];
  }
  parts_.assign(parts * totals_.size(), 0);
}

void Sink::finish(float* first, int64_t stride, int count, int width, int64_t part) {
  if (is_idle() || count == 0) return;
  const int64_t left = (first - y_) % channels_;
  if (!kernel_.is_idle()) {
    kernel_.run({first, residual(first), nullptr, first, stride, stride, count, width}, left);
  }
  if (!takes_moments()) return;
  double* sums = parts_.data() + part * totals_.size() + left;
  add_moments(first, stride, count, width, {sums, sums + channels_});
}

std::vector<double> Sink::totals() {
  open(0);
  return totals_;
}

void Sink::rewind(const std::vector<double>& totals) {
  parts_.clear();
  totals_ = totals;
}

void Sink::moments(int64_t pixels, float* mean, float* variance) {
  open(0);
  for (int64_t c = 0; c < channels_; ++c) {
    find_moments(totals_[c], totals_[channels_ + c], pixels, mean + c, variance + c);
  }
}

}  // namespace fastnorm
