#include "core/window.h"

#include <algorithm>

#include "core/launch.h"

namespace fastnorm {

std::vector<Window> read_windows(const fastnorm_axis* axes, const Shape& inputs,
                                 const Shape& outputs) {
  if (inputs.size() < 2 || inputs.size() > 5 || outputs.size() != inputs.size()) {
    reject("Expected images of one rank, from 2 to 5. Received: " + describe(inputs) + " and " +
           describe(outputs));
  }
  std::vector<Window> windows(5 - inputs.size());
  for (size_t i = 1; i + 1 < inputs.size(); ++i) {
    const fastnorm_axis& a = axes[i - 1];
    const Shape sizes{inputs[i], outputs[i], a.kernel, a.stride, a.dilation, a.before, a.after};
    const auto check = [&](bool fits) {
      if (!fits) reject("Expected a window of sizes below 2^30. Received: " + describe(sizes));
    };
    check(std::min({a.kernel, a.stride, a.dilation}) >= 1 && std::min(a.before, a.after) >= 0 &&
          *std::max_element(sizes.begin(), sizes.end()) <= kLargestSize);
    const int64_t reach = (outputs[i] - 1) * a.stride + int64_t{a.kernel - 1} * a.dilation + 1;
    const int64_t padded = inputs[i] + a.before + a.after;
    check(std::max(reach, padded) <= kLargestSize);
    const int before = a.before + static_cast<int>(std::max<int64_t>(reach - padded, 0) / 2);
    windows.push_back({static_cast<int>(inputs[i]), static_cast<int>(outputs[i]), a.kernel,
                       a.stride, before, a.dilation});
  }
  return windows;
}

std::array<fastnorm_axis, 3> axes_of(const Launch& launch) {
  const std::vector<int> sizes = launch.integers("sizes");
  const int64_t count = sizes.size();
  if (count > 3) launch.reject_attribute("sizes", "at most 3 integers", std::to_string(count));
  const std::vector<int> strides = launch.integers("strides", count),
                         dilations = launch.integers("dilations", count),
                         before = launch.integers("before", count),
                         after = launch.integers("after", count);
  std::array<fastnorm_axis, 3> axes;
  axes.fill({1, 1, 1, 0, 0});
  for (int i = 0; i < count; ++i)
    axes[i] = {sizes[i], strides[i], dilations[i], before[i], after[i]};
  return axes;
}

}  // namespace fastnorm
