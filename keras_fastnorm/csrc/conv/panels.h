// Packed weights that outlive a call, for a caller whose weights never change.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "core/scratch.h"

struct fastnorm_panels {
  // The packed weights for a key. On a miss, `pack` fills `size` new floats.
  template <class Pack>
  const float* find(const std::vector<int64_t>& key, int64_t size, Pack pack) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = packed_.find(key); found != packed_.end()) return found->second.data();
    fastnorm::Scratch made(size);
    fastnorm::ask_for_huge_pages(made.data(), size * sizeof(float));
    pack(made.data());
    return packed_.emplace(key, std::move(made)).first->second.data();
  }

 private:
  std::mutex mutex_;
  std::map<std::vector<int64_t>, fastnorm::Scratch> packed_;
};
