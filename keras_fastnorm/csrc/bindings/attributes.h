// A launch's attributes, with the memory that they point to.
#pragma once

#include <forward_list>
#include <string>
#include <string_view>
#include <vector>

#include "fastnorm.h"

namespace fastnorm {

class AttributeList {
 public:
  AttributeList() = default;
  AttributeList(const AttributeList&) = delete;

  void add(std::string_view name, std::vector<int64_t> values) {
    const auto& kept = integers_.emplace_front(std::move(values));
    append(name, FASTNORM_INTEGERS, kept.size(), kept.data());
  }
  void add(std::string_view name, std::vector<double> values) {
    const auto& kept = floats_.emplace_front(std::move(values));
    append(name, FASTNORM_FLOATS, kept.size(), kept.data());
  }
  void add(std::string_view name, std::string_view value) {
    append(name, FASTNORM_STRING, 1, strings_.emplace_front(value).c_str());
  }

  fastnorm_launch launch(const std::string& kernel, const std::vector<fastnorm_tensor>& inputs,
                         const std::vector<fastnorm_tensor>& outputs, uint32_t absent) const {
    const auto size = [](const auto& list) { return static_cast<int64_t>(list.size()); };
    return {kernel.c_str(),
            {inputs.data(), size(inputs)},
            {outputs.data(), size(outputs)},
            attributes_.data(),
            size(attributes_),
            absent};
  }

 private:
  void append(std::string_view name, int32_t type, size_t count, const void* data) {
    attributes_.push_back(
        {strings_.emplace_front(name).c_str(), type, static_cast<int64_t>(count), data});
  }

  // A list never moves its elements.
  std::forward_list<std::vector<int64_t>> integers_;
  std::forward_list<std::vector<double>> floats_;
  std::forward_list<std::string> strings_;
  std::vector<fastnorm_attribute> attributes_;
};

}  // namespace fastnorm
