// Planned launches, which many callers share with their packed weights.
#include <atomic>
#include <thread>

#include "filled.h"
#include "shaped.h"

namespace fastnorm::testing {
namespace {

// A 3x3 convolution and a 1x1 one, from buffer 0 through buffer 1 to buffer 2.
class Network {
 public:
  Network(int64_t side, Shaped<> (&weights)[2], fastnorm_panels* const (&panels)[2])
      : shape_{1, side, side, weights[0].sizes.back()} {
    for (int i = 0; i < 2; ++i) {
      const int64_t size = weights[i].sizes[0];
      for (int64_t* list : {sizes_[i], padding_[i]})
        list[0] = list[1] = list == sizes_[i] ? size : size / 2;
      const fastnorm_tensor image{nullptr, shape_.data(), 4, FASTNORM_FLOAT32};
      tensors_[i] = {image, *weights[i].get(), image};
      buffers_[i] = {i, -1, i + 1};
      std::vector<fastnorm_attribute>& own = attributes_[i];
      own = {{"layout", FASTNORM_STRING, 1, "plain"},
             {"tile", FASTNORM_STRING, 1, ""},
             {"sizes", FASTNORM_INTEGERS, 2, sizes_[i]},
             {"strides", FASTNORM_INTEGERS, 2, kOnes},
             {"dilations", FASTNORM_INTEGERS, 2, kOnes},
             {"before", FASTNORM_INTEGERS, 2, padding_[i]},
             {"after", FASTNORM_INTEGERS, 2, padding_[i]}};
      for (const char* name : {"activation", "prologue_activation"})
        own.push_back({name, FASTNORM_STRING, 1, "relu"});
      for (const char* name : {"epsilon", "parameter", "prologue_epsilon", "prologue_parameter"})
        own.push_back({name, FASTNORM_INTEGERS, 1, kOnes});
      for (const char* name : {"kink_slopes", "prologue_kink_slopes"})
        own.push_back({name, FASTNORM_INTEGERS, 2, kOnes});
      constexpr uint32_t kAllButXAndWeights = 0x3fff & ~(1 | 1 << 7);
      launches_[i] = {{"conv",
                       {tensors_[i].data(), 2},
                       {&tensors_[i][2], 1},
                       own.data(),
                       static_cast<int64_t>(own.size()),
                       kAllButXAndWeights},
                      buffers_[i].data(),
                      panels[i]};
    }
  }

  Floats run(unsigned seed) const {
    Floats x = uniform(element_count(shape_), -1, 1, seed), between = x, y = x;
    void* const buffers[] = {x.data(), between.data(), y.data()};
    return fastnorm_launch_all(launches_, 2, buffers, nullptr) == FASTNORM_OK ? y : Floats{};
  }

 private:
  static constexpr int64_t kOnes[] = {1, 1};
  Shape shape_;
  int64_t sizes_[2][2], padding_[2][2];
  std::vector<fastnorm_tensor> tensors_[2];
  std::vector<int32_t> buffers_[2];
  std::vector<fastnorm_attribute> attributes_[2];
  fastnorm_planned_launch launches_[2];
};

TEST(four_callers_share_plans_of_several_sizes_and_their_panels) {
  set_thread_count(3);
  Shaped<> weights[] = {random_tensor({3, 3, 40, 40}, 1), random_tensor({1, 1, 40, 40}, 2)};
  fastnorm_panels* const panels[] = {fastnorm_new_panels(), fastnorm_new_panels()};
  const Network kept[] = {{2, weights, panels}, {9, weights, panels}, {30, weights, panels}};
  const Network plain[] = {{2, weights, {}}, {9, weights, {}}, {30, weights, {}}};
  Floats expected[6];
  for (int i = 0; i < 6; ++i) expected[i] = plain[i % 3].run(i), CHECK(!expected[i].empty());
  std::atomic<int> wrong{0};
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (int i = caller; i < caller + 30; ++i) wrong += kept[i % 3].run(i % 6) != expected[i % 6];
    });
  }
  for (std::thread& caller : callers) caller.join();
  CHECK(wrong == 0);
  // Only a kernel that packs them again would notice.
  for (Shaped<>& each : weights) std::fill(each.values.begin(), each.values.end(), 0.f);
  for (int i = 0; i < 3; ++i) CHECK(kept[i].run(i) == expected[i]);
  for (fastnorm_panels* each : panels) fastnorm_delete_panels(each);
}

}  // namespace
}  // namespace fastnorm::testing
