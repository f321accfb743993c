// Dropout's masks are the frameworks' own, from wherever a task starts.
#include "dropout/noise.h"
#include "filled.h"
#include "shaped.h"

namespace fastnorm::testing {
namespace {

Shaped<int32_t> seed() { return {{2}, {-7, 12345}, FASTNORM_INT32}; }

Floats factors(const char* generator, int64_t first, int count) {
  Shaped<int32_t> state = seed();
  Floats spare(count + Noise::kSlack);
  const float* found =
      Noise({state.get(), generator, 0.5, 0.5}, 0).factors(first, count, spare.data());
  return {found, found + count};
}

// The words are from TensorFlow 2.22's `stateless_uniform` and JAX 0.10's `bernoulli`.
ISA_TEST(the_first_elements_are_the_frameworks) {
  for (const auto& [generator, word] :
       {std::pair{"philox", 0x4785247b7c6fee5full}, {"threefry", 0xd6cf43b1856a9d3aull}}) {
    const Floats found = factors(generator, 0, 64);
    for (int i = 0; i < 64; ++i) CHECK(found[i] == 2 * (word >> i & 1));
  }
}

ISA_TEST(any_part_of_a_mask_is_that_of_the_whole) {
  for (const char* generator : {"philox", "threefry"}) {
    // Also where an index, or a counter, outgrows 32 bits.
    for (const int64_t start : {int64_t{0}, (int64_t{1} << 32) - 50, (int64_t{1} << 34) - 50}) {
      const Floats whole = factors(generator, start, 400);
      for (int first = 0; first < 70; ++first) {
        const Floats part = factors(generator, start + first, 1 + 4 * first);
        CHECK(std::equal(part.begin(), part.end(), whole.begin() + first));
      }
    }
  }
}

ISA_TEST(dropout_on_every_tail_and_any_thread_count) {
  for (const Shape& sizes : {Shape{0, 3}, {3, 1}, {2, 17}, {5, 3, 7}, {700, 33}}) {
    set_thread_count(1 + sizes.back() % 5);
    Shaped<> x = random_tensor(sizes, 1), residual = random_tensor(sizes, 2), y = unwritten(sizes);
    Shaped<int32_t> state = seed();
    const fastnorm_prologue relu{x.get(), nullptr, {{}, {}, {}, {}, {}, 0, {"relu", 0, {}}}};
    fastnorm_noise noise{state.get(), "philox", 0.5, 0.5};
    const Call call = [&](auto* e) {
      return fastnorm_dropout(&relu, &noise, residual.get(), y.get(), e);
    };
    CHECK(!call(nullptr));
    const Floats mask = factors("philox", 0, static_cast<int>(y.values.size()));
    for (size_t i = 0; i < mask.size(); ++i)
      CHECK(y.values[i] == std::max(x.values[i], 0.f) * mask[i] + residual.values[i]);
    noise.generator = "dice";
    check_rejected(call, "dice");
  }
}

}  // namespace
}  // namespace fastnorm::testing
