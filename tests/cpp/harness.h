// A test registry small enough to build anywhere, for any architecture, with no download.
#pragma once

#include <string>

namespace fastnorm::testing {

bool add_test(const char* name, void (*body)(), bool per_isa);

// Ends the running test.
[[noreturn]] void fail(const char* file, int line, const std::string& what);

void check_near(const char* file, int line, const char* what, double actual, double expected,
                double bound);

// Names the case in any failure while it lives.
class Context {
 public:
  explicit Context(const std::string& text);
  ~Context();
};

}  // namespace fastnorm::testing

#define FASTNORM_TEST(name, per_isa)                       \
  static void name();                                      \
  [[maybe_unused]] static const bool name##_added =        \
      ::fastnorm::testing::add_test(#name, name, per_isa); \
  static void name()

#define TEST(name) FASTNORM_TEST(name, false)
// Runs once for each instruction set that the CPU has.
#define ISA_TEST(name) FASTNORM_TEST(name, true)

#define CHECK(condition) \
  ((condition) ? void() : ::fastnorm::testing::fail(__FILE__, __LINE__, #condition))
// A NaN is near nothing.
#define CHECK_NEAR(actual, expected, bound) \
  ::fastnorm::testing::check_near(__FILE__, __LINE__, #actual, actual, expected, bound)
