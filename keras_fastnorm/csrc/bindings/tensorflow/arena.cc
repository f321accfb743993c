#include "bindings/tensorflow/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <map>
#include <mutex>

namespace fastnorm::arena {
namespace {

constexpr size_t kSmallest = 128 << 10, kUnit = 64 << 10;  // a multiple of every page size

struct Arena {
  std::mutex mutex;
  std::map<char*, size_t> gaps;  // free ranges by address; neighbours are merged
  bool is_open = false;
};

// Never destroyed: tensors may outlive static destructors.
Arena& arena() {
  static Arena* instance = new Arena;
  return *instance;
}

size_t rounded(size_t bytes) { return (bytes + kUnit - 1) / kUnit * kUnit; }

}  // namespace

// Takes the smallest gap that fits, which leaves the untouched end for last.
void* take(size_t bytes) {
  if (bytes < kSmallest) return nullptr;
  const std::lock_guard<std::mutex> lock(arena().mutex);
  auto& gaps = arena().gaps;
  auto best = gaps.end();
  for (auto gap = gaps.begin(); gap != gaps.end(); ++gap) {
    if (gap->second >= bytes && (best == gaps.end() || gap->second < best->second)) best = gap;
  }
  if (best == gaps.end()) return nullptr;
  auto node = gaps.extract(best);
  char* const data = node.key();
  node.key() += rounded(bytes), node.mapped() -= rounded(bytes);
  if (node.mapped()) gaps.insert(std::move(node));
  return data;
}

void give_back(void* data, size_t bytes, void*) {
  const std::lock_guard<std::mutex> lock(arena().mutex);
  auto& gaps = arena().gaps;
  const auto join = [&](auto gap) {
    const auto next = std::next(gap);
    if (next == gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps.erase(next);
  };
  const auto gap = gaps.emplace(static_cast<char*>(data), rounded(bytes)).first;
  join(gap);
  if (gap != gaps.begin()) join(std::prev(gap));
}

}  // namespace fastnorm::arena

using namespace fastnorm::arena;

// Reserves only address space. If even that is refused, the arena stays off.
void fastnorm_open_arena() {
  const std::lock_guard<std::mutex> lock(arena().mutex);
  if (arena().is_open) return;
  const size_t size = rounded(static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize());
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (start == MAP_FAILED) return;
#if defined(MADV_HUGEPAGE)
  madvise(start, size, MADV_HUGEPAGE);
#endif
  arena().gaps.emplace(static_cast<char*>(start), size);
  arena().is_open = true;
}

void fastnorm_trim_arena() {
  const std::lock_guard<std::mutex> lock(arena().mutex);
  for (const auto& [start, size] : arena().gaps) madvise(start, size, MADV_DONTNEED);
}
