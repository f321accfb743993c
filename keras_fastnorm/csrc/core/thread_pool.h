// The threads that all kernels share.
#pragma once

#include <cstdint>
#include <functional>

#include "fastnorm.h"

namespace fastnorm {

// Sets how many threads, the caller included, work on one parallel_for.
void set_thread_count(int count);
int thread_count();
void borrow_team(fastnorm_team team);
void watch_tasks(fastnorm_watcher watcher);

// While an Alone exists, this thread runs its parallel_for calls by itself.
struct Alone {
  Alone();
  ~Alone();
};

// Runs task(0) ... task(count - 1) in no set order, and returns when all have ended.
// Any number of threads may call it at once. If a task throws, others may be skipped, and the
// caller gets the exception.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace fastnorm
