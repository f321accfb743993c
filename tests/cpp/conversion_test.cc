// The 16-bit formats, through norms that change nothing else.
#include "norm_case.h"

namespace fastnorm::testing {
namespace {

// The kernels flush float32's denormals, which are also bfloat16's.
bool is_flushed(double value) { return value != 0 && std::abs(value) < kFloat32.smallest_normal(); }

TEST(the_reference_formats_match_known_values) {
  CHECK(kFloat16.encode(1) == 0x3c00 && kFloat16.encode(-2) == 0xc000);
  CHECK(kFloat16.decode(0x7bff) == 65504 && kFloat16.decode(1) == 0x1p-24);
  CHECK(kFloat16.encode(65519) == 0x7bff && kFloat16.encode(65520) == 0x7c00);
  CHECK(kBFloat16.encode(1) == 0x3f80 && kBFloat16.encode(-kInfinity) == 0xff80);
  CHECK(kBFloat16.decode(kBFloat16.encode(1001)) == 1000);
}

ISA_TEST(every_16_bit_value_is_read_exactly) {
  constexpr int kCount = 1 << 16;
  for (Format format : {kFloat16, kBFloat16}) {
    const Context context(format.name);
    // With one row, dbeta is dy as a float.
    NormCase test({1, kCount, 1}, format, kLinear, Shortcut::kNone);
    for (int i = 0; i < kCount; ++i) static_cast<uint16_t*>(test.dy.data())[i] = i;
    const Floats read = test.backward(false).dbeta;
    for (int i = 0; i < kCount; ++i) {
      if (std::isnan(test.dy[i])) {
        CHECK(std::isnan(read[i]));
      } else {
        CHECK_NEAR(read[i], is_flushed(test.dy[i]) ? 0 : test.dy[i], 0);
      }
    }
  }
}

ISA_TEST(floats_round_to_the_nearest_16_bit_value_and_ties_to_even) {
  for (Format format : {kFloat16, kBFloat16}) {
    const Context context(format.name);
    Floats values = {kInfinity, -kInfinity, std::numeric_limits<float>::max(), 1e-30f, kNan};
    const uint32_t full_nan = 0x7fffffff;  // rounding it up would carry into the sign
    std::memcpy(&values.emplace_back(), &full_nan, sizeof full_nan);
    for (int bits = 0; bits < format.infinity_bits(); ++bits) {
      const double low = format.decode(bits);
      const float tie = static_cast<float>(low + format.rounding(std::exp2(std::logb(low))));
      const float sign = bits % 3 ? 1 : -1;
      for (float value : {static_cast<float>(low), std::nextafter(tie, 0.f), tie,
                          std::nextafter(tie, kInfinity)}) {
        if (!is_flushed(value)) values.push_back(sign * value);
      }
    }
    // With gamma at zero, y is beta.
    NormCase test({1, static_cast<int64_t>(values.size()), 1}, format, kLinear, Shortcut::kNone);
    test.gamma.assign(values.size(), 0);
    test.beta = values;
    const Tensor y = test.forward();
    for (int64_t i = 0; i < test.extent.channels; ++i) {
      if (std::isnan(values[i])) {
        CHECK(std::isnan(y[i]));
      } else {
        CHECK_NEAR(y[i], format.decode(format.encode(values[i])), 0);
      }
    }
  }
}

}  // namespace
}  // namespace fastnorm::testing
