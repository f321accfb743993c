#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fastnorm {
namespace {

// TensorFlow flushes denormals on its own threads only. Every thread that runs tasks must agree,
// or the bits of a result would depend on which one took a task.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kBits); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kBits = 0x8040;  // FTZ and DAZ
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kBits = 1 << 24;  // FZ
  static uint64_t read() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr uint64_t kBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_;
};

int this_core() {
#if defined(__linux__)
  return std::max(sched_getcpu(), 0);
#else
  return 0;
#endif
}

// A range of a job's tasks. Each core starts on the same range in every job, so its cache still
// holds what it wrote in the last job. Then it steals from the other ranges.
struct alignas(64) Share {
  std::atomic<int64_t> taken{0};
};

struct Job {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  int vacancies;                // helpers that may still join
  std::atomic<int> helpers{0};  // those at work
  std::vector<Share> shares = std::vector<Share>(std::max(vacancies + 1, 1));
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void drain() {
    FlushDenormals flush;
    try {
      const int64_t parts = shares.size(), own = this_core();
      for (int64_t turn = own; turn < own + parts; ++turn) {
        const int64_t part = turn % parts, begin = count * part / parts;
        const int64_t size = count * (part + 1) / parts - begin;
        std::atomic<int64_t>& taken = shares[part].taken;
        for (int64_t i; (i = taken.fetch_add(1, std::memory_order_relaxed)) < size;)
          task(begin + i);
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

// Spins before a sleep: waking a thread outlasts a small job, and in a model the next comes soon.
template <class Condition>
void wait_briefly(Condition is_met) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!is_met() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// The caller works on its own job and never waits for a helper to start, so a job ends even when
// every worker is busy with another op.
class Pool {
 public:
  void run(Job& job) {
    std::unique_lock<std::mutex> lock(mutex_);
    const int wanted = job.vacancies;
    hire(wanted);
    open_.push_back(&job);
    ++opened_;
    lock.unlock();
    for (int i = 0; i < wanted; ++i) work_.notify_one();
    job.drain();
    acquire(lock);
    close(&job);
    lock.unlock();
    wait_briefly([&] { return job.helpers == 0; });
    acquire(lock);
    done_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  static void acquire(std::unique_lock<std::mutex>& lock) {
    wait_briefly([&] { return lock.try_lock(); });
    if (!lock) lock.lock();
  }

  void hire(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // Out of threads: the ones we have give the same result.
    }
  }

  void close(Job* job) { open_.erase(std::remove(open_.begin(), open_.end(), job), open_.end()); }

  void serve() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      if (open_.empty()) {
        const uint64_t seen = opened_;
        lock.unlock();
        wait_briefly([&] { return opened_ != seen; });
        acquire(lock);
      }
      work_.wait(lock, [&] { return !open_.empty(); });
      Job* job = open_.front();
      ++job->helpers;
      if (--job->vacancies == 0) close(job);
      lock.unlock();
      job->drain();
      acquire(lock);
      close(job);
      if (--job->helpers == 0) done_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_, done_;
  std::vector<Job*> open_;
  std::atomic<uint64_t> opened_{0};
  int workers_ = 0;
};

std::atomic<int> threads{1};
thread_local bool is_alone = false;
std::atomic<fastnorm_team> borrowed{nullptr};
std::atomic<fastnorm_watcher> watching{nullptr};

void run_watched(int64_t count, const std::function<void(int64_t)>& task,
                 fastnorm_watcher watcher) {
  FlushDenormals flush;
  std::vector<double> seconds(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto start = std::chrono::steady_clock::now();
    task(i);
    seconds[i] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  watcher(seconds.data(), count);
}

// Never destroyed: workers may outlive static destructors. A forked child has none of the
// workers, and perhaps a locked mutex, so it starts a pool of its own.
Pool& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

void set_thread_count(int count) { threads = std::max(count, 1); }

int thread_count() { return is_alone ? 1 : threads.load(); }

Alone::Alone() { is_alone = true; }
Alone::~Alone() { is_alone = false; }

void borrow_team(fastnorm_team team) {
  // OpenMP would wait for ever for threads that a forked child doesn't have.
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { borrowed = nullptr; });
  borrowed = team;
}

void watch_tasks(fastnorm_watcher watcher) { watching = watcher; }

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  if (const fastnorm_watcher watcher = watching) return run_watched(count, task, watcher);
  Job job{task, count, static_cast<int>(std::min<int64_t>(thread_count(), count)) - 1};
  if (job.vacancies <= 0) {
    job.drain();
  } else if (const fastnorm_team team = borrowed) {
    team([](void* own) { static_cast<Job*>(own)->drain(); }, &job, job.vacancies + 1, 0);
  } else {
    pool().run(job);
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fastnorm
