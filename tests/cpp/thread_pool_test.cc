#include "core/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "harness.h"

namespace fastnorm::testing {
namespace {

// Plain ints, so that ThreadSanitizer sees a return that doesn't wait for a task.
bool runs_each_task_once(int64_t count) {
  std::vector<int> runs(count);
  parallel_for(count, [&](int64_t i) { ++runs[i]; });
  return std::count(runs.begin(), runs.end(), 1) == count;
}

// Whether `count` tasks ever run at the same time. Each then calls `then`.
bool tasks_meet(int count, const std::function<void()>& then = [] {}) {
  std::atomic<int> arrived{0};
  std::atomic<bool> met{true};
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  parallel_for(count, [&](int64_t) {
    for (++arrived; arrived < count && met; std::this_thread::yield()) {
      if (std::chrono::steady_clock::now() > give_up) met = false;
    }
    then();
  });
  return met;
}

TEST(the_caller_gets_what_a_task_throws) {
  set_thread_count(3);
  bool caught = false;
  try {
    parallel_for(100, [](int64_t) { throw std::bad_alloc(); });
  } catch (const std::bad_alloc&) {
    caught = true;
  }
  CHECK(caught && runs_each_task_once(100));
}

TEST(each_task_runs_once) {
  for (int threads : {1, 2, 5}) {
    set_thread_count(threads);
    for (int64_t count : {0, 1, 2, 3, 1000}) CHECK(runs_each_task_once(count));
  }
}

TEST(one_thread_runs_tasks_in_order) {
  set_thread_count(-3);
  CHECK(thread_count() == 1);
  std::vector<int64_t> order;
  parallel_for(4, [&](int64_t i) { order.push_back(i); });
  CHECK((order == std::vector<int64_t>{0, 1, 2, 3}));
}

TEST(a_job_gets_as_many_threads_as_were_asked_for_and_no_more) {
  set_thread_count(6);
  CHECK(tasks_meet(6));
  set_thread_count(2);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  parallel_for(500, [&](int64_t) {
    std::this_thread::yield();
    const std::lock_guard<std::mutex> lock(mutex);
    seen.insert(std::this_thread::get_id());
  });
  CHECK(seen.size() <= 2);
}

TEST(many_threads_may_call_at_once) {
  std::atomic<int> failures{0};
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 6; ++caller) {
    callers.emplace_back([&, caller] {
      for (int round = 0; round < 200; ++round) {
        set_thread_count(2 + caller);
        failures += !runs_each_task_once(round % 17);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  CHECK(failures == 0);
}

TEST(a_job_ends_while_every_worker_is_busy) {
  set_thread_count(16);  // more than any other test starts
  std::atomic<int> ended{0};
  CHECK(tasks_meet(16, [&] { ended += runs_each_task_once(20); }));
  CHECK(ended == 16);
}

TEST(denormals_are_flushed_in_every_task_and_only_there) {
  const auto flushes = [] {
    volatile float smallest_normal = 0x1p-126f;
    volatile float half = smallest_normal / 2;
    return half == 0;
  };
  set_thread_count(3);
  std::atomic<int> flushing{0};
  CHECK(tasks_meet(3, [&] { flushing += flushes(); }));
#if defined(__x86_64__) || defined(__aarch64__)
  CHECK(flushing == 3);
#endif
  CHECK(!flushes());
}

TEST(a_borrowed_team_runs_the_tasks) {
  static unsigned asked;
  set_thread_count(3);
  borrow_team([](void (*work)(void*), void* data, unsigned threads, unsigned) {
    asked = threads;
    std::vector<std::thread> team;
    for (unsigned i = 0; i < threads; ++i) team.emplace_back(work, data);
    for (std::thread& member : team) member.join();
  });
  CHECK(tasks_meet(3) && runs_each_task_once(100));
  borrow_team(nullptr);
  CHECK(asked == 3);
}

TEST(a_child_forked_in_mid_job_has_workers_of_its_own) {
  set_thread_count(3);
  std::atomic<bool> started{false}, stop{false};
  std::thread busy([&] {
    for (; !stop; started = true) parallel_for(8, [](int64_t) {});
  });
  while (!started) std::this_thread::yield();
  int failures = 0;
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);  // a deadlock must not outlive the test
      _exit(tasks_meet(3) && runs_each_task_once(100) ? 0 : 1);
    }
    int status = -1;
    failures += child < 0 || waitpid(child, &status, 0) != child || status != 0;
    if (failures) break;
  }
  stop = true;
  busy.join();
  CHECK(failures == 0);
  CHECK(tasks_meet(3));
}

}  // namespace
}  // namespace fastnorm::testing
