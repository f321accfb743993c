// Usage: kernel_tests [ISA]. With a name, it runs only that instruction set's tests.
// FASTNORM_SKIP names a test that the tools in use can't run.
#include "harness.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "core/isa.h"
#include "core/thread_pool.h"

namespace fastnorm::testing {
namespace {

struct Test {
  const char* name;
  void (*body)();
  bool per_isa;
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

std::vector<std::string> contexts;

bool passes(const Test& test, const char* isa) {
  std::printf("%s [%s] ", test.name, isa);
  std::fflush(stdout);  // so that a crash has a name, and a forked child repeats nothing
  try {
    CHECK(select_isa(isa));
    set_thread_count(1);
    test.body();
  } catch (const std::exception& error) {
    std::printf("FAILED\n  %s\n", error.what());
    return false;
  }
  std::puts("ok");
  return true;
}

int run(const char* only) {
  int ran = 0, failed = 0;
  const char* skip = std::getenv("FASTNORM_SKIP");
  for (const Test& test : tests()) {
    if (skip && std::string(skip) == test.name) {
      std::printf("%s skipped\n", test.name);
      continue;
    }
    for (const Isa* const* isa = supported_isas(); *isa; ++isa) {
      if (only && !(test.per_isa && std::string(only) == (*isa)->name)) continue;
      ++ran;
      failed += !passes(test, (*isa)->name);
      if (!test.per_isa) break;
    }
  }
  std::printf("%d passed, %d failed\n", ran - failed, failed);
  return failed > 0 || ran == 0;
}

}  // namespace

bool add_test(const char* name, void (*body)(), bool per_isa) {
  tests().push_back({name, body, per_isa});
  return true;
}

void fail(const char* file, int line, const std::string& what) {
  std::string message = std::string(file) + ":" + std::to_string(line) + ": " + what;
  for (const std::string& context : contexts) message += "\n  with " + context;
  throw std::runtime_error(message);
}

void check_near(const char* file, int line, const char* what, double actual, double expected,
                double bound) {
  if (actual == expected || std::abs(actual - expected) <= bound) return;
  char numbers[96];
  std::snprintf(numbers, sizeof numbers, " is %.9g, not within %.3g of %.9g", actual, bound,
                expected);
  fail(file, line, what + std::string(numbers));
}

Context::Context(const std::string& text) { contexts.push_back(text); }
Context::~Context() { contexts.pop_back(); }

}  // namespace fastnorm::testing

int main(int argc, char** argv) { return fastnorm::testing::run(argc > 1 ? argv[1] : nullptr); }
