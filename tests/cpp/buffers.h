// Test data: buffers that end at an unmapped page, in each of the kernels' number formats.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>
#include <random>
#include <vector>

#include "norm/table.h"

namespace fastnorm::testing {

constexpr double kUlp = std::numeric_limits<float>::epsilon();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Reading past the end faults in every build, and most lengths start off a vector's alignment.
template <class T>
struct Fenced {
  using value_type = T;
  Fenced() = default;
  template <class U>
  Fenced(Fenced<U>) {}

  T* allocate(size_t count) {
    const size_t usable = whole_pages(count);
    void* start =
        mmap(nullptr, usable + page(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    char* end = static_cast<char*>(start) + usable;
    if (mprotect(end, page(), PROT_NONE) != 0) throw std::bad_alloc();
    return reinterpret_cast<T*>(end) - count;
  }
  void deallocate(T* data, size_t count) {
    munmap(reinterpret_cast<char*>(data + count) - whole_pages(count), whole_pages(count) + page());
  }
  bool operator==(Fenced) const { return true; }
  bool operator!=(Fenced) const { return false; }

  static size_t page() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }
  static size_t whole_pages(size_t count) {
    return (count * sizeof(T) + page() - 1) / page() * page();
  }
};

using Floats = std::vector<float, Fenced<float>>;

inline Floats uniform(int64_t size, float low, float high, unsigned seed) {
  std::minstd_rand engine(seed * 7919 + 12345);
  Floats values(size);
  // Not a standard distribution, whose values differ between libraries.
  for (float& v : values) v = low + (high - low) * static_cast<float>(engine() % 999983) / 999983;
  return values;
}

inline bool same_bits(const Floats& a, const Floats& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0);
}

// A binary floating-point format, by its definition.
struct Format {
  const char* name;
  DType dtype;
  int fraction_bits, bias;

  double ulp() const { return std::ldexp(1, -fraction_bits); }
  double smallest_normal() const { return std::ldexp(1, 1 - bias); }
  // The most that rounding `value` can lose.
  double rounding(double value) const {
    return std::max(std::abs(value), smallest_normal()) * ulp() / 2;
  }

  // These are for the 16-bit formats.
  int infinity_bits() const { return (2 * bias + 1) << fraction_bits; }

  double decode(uint16_t bits) const {
    const int size = bits & 0x7fff, one = 1 << fraction_bits, exponent = size / one;
    double value =
        std::ldexp(size % one + (exponent ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
    if (size >= infinity_bits()) value = size == infinity_bits() ? kInfinity : kNan;
    return bits >> 15 ? -value : value;
  }

  // To nearest, ties to even.
  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const double size = std::min(std::abs(value), std::ldexp(1, bias + 1));
    const int exponent = std::ilogb(std::max(size, smallest_normal()));
    const int units = static_cast<int>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
    return static_cast<uint16_t>(std::signbit(value) << 15 |
                                 (((exponent + bias - 1) << fraction_bits) + units));
  }
};

constexpr Format kFloat32{"float32", DType::kFloat32, 23, 127};
constexpr Format kFloat16{"float16", DType::kFloat16, 10, 15};
constexpr Format kBFloat16{"bfloat16", DType::kBFloat16, 7, 127};
constexpr Format kFormats[] = {kFloat32, kFloat16, kBFloat16};

class Tensor {
 public:
  Tensor(Format format, const Floats& values)
      : format_(format), floats_(wide() ? values : Floats()), halves_(wide() ? 0 : values.size()) {
    for (size_t i = 0; i < halves_.size(); ++i) halves_[i] = format.encode(values[i]);
  }
  // All NaN, so that an element which a kernel skips is noticed.
  Tensor(Format format, int64_t size)
      : format_(format), floats_(wide() ? size : 0, kNan), halves_(wide() ? 0 : size, 0x7fff) {}

  double operator[](int64_t i) const { return wide() ? floats_[i] : format_.decode(halves_[i]); }
  void set(int64_t i, float value) {
    if (wide()) {
      floats_[i] = value;
    } else {
      halves_[i] = format_.encode(value);
    }
  }
  void* data() { return wide() ? static_cast<void*>(floats_.data()) : halves_.data(); }
  bool operator==(const Tensor& other) const {
    return same_bits(floats_, other.floats_) && halves_ == other.halves_;
  }

 private:
  bool wide() const { return format_.dtype == DType::kFloat32; }

  Format format_;
  Floats floats_;
  std::vector<uint16_t, Fenced<uint16_t>> halves_;
};

}  // namespace fastnorm::testing
