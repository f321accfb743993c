// Brings a product's next operands into the cache while it works.
#pragma once

#include "core/simd.h"
#include "gemm/table.h"

namespace fastnorm {
namespace {

FASTNORM_INLINE int pieces(int size, int length) { return (size + length - 1) / length; }

// Fetches a region evenly over some steps. In bursts, fetches would stall the arithmetic.
class Fetcher {
 public:
  Fetcher(const Region& region, int steps)
      : region_(region), share_(pieces(region.rows * pieces(region.width, kLine), steps)) {}

  FASTNORM_INLINE void step() {
    for (int i = share_; i > 0 && region_.rows > 0; --i) {
      fetch<2>(region_.data, row_ + column_);
      if ((column_ += kLine) >= region_.width) column_ = 0, row_ += region_.stride, --region_.rows;
    }
  }

 private:
  static constexpr int kLine = 16;
  Region region_;
  int share_, column_ = 0;
  int64_t row_ = 0;
};

}  // namespace
}  // namespace fastnorm
