// Cuts of a range into tasks, and the memory that tasks work in.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>

#include "core/isa.h"

namespace fastnorm {

inline int64_t round_up(int64_t size, int64_t unit) { return ceil_div(size, unit) * unit; }

// Rounds a row up to an odd number of cache lines, so that rows spread over the cache's sets.
inline int64_t spread(int64_t size) { return (ceil_div(size, kMaxLanes) | 1) * kMaxLanes; }

// [0, size) in `count` pieces of nearly equal length, a multiple of `unit`.
struct Cut {
  int64_t size, length, count;

  Cut(int64_t total, int64_t pieces, int64_t unit)
      : size(total),
        length(round_up(ceil_div(total, pieces), unit)),
        count(ceil_div(total, length)) {}
  static Cut at_most(int64_t total, int64_t longest, int64_t unit) {
    return Cut(total, ceil_div(total, longest), unit);
  }
  int64_t begin(int64_t i) const { return i * length; }
  int64_t end(int64_t i) const { return std::min(size, (i + 1) * length); }
  int width(int64_t i) const { return static_cast<int>(end(i) - begin(i)); }
};

// Faulting fresh memory in 4 KB at a time takes longer than a kernel's pass over it.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  // Rounded outward: XLA's buffers lie side by side, and a gap would split a huge page.
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = start / kHuge * kHuge;
  const uintptr_t end = (start + bytes + kHuge - 1) / kHuge * kHuge;
  if (bytes >= kHuge / 2) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// A buffer of floats, uninitialized and aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t size = 0) { reserve(size); }
  // Loses the contents if it has to grow.
  float* reserve(int64_t size) {
    if (size > size_) storage_.reset(new float[size + kMaxLanes]), size_ = size;
    return data();
  }
  float* data() const {
    return storage_.get() + (-reinterpret_cast<uintptr_t>(storage_.get()) % 64) / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> storage_;
  int64_t size_ = 0;
};

// This thread's scratch buffer. It is valid only until the task ends or calls this again.
inline float* task_scratch(int64_t size) {
  static thread_local Scratch scratch;
  return scratch.reserve(size);
}

}  // namespace fastnorm
