#include "core/launch.h"

#include <cstring>
#include <optional>

#include "core/scratch.h"
#include "core/thread_pool.h"

namespace fastnorm {
namespace {

// Describes an attribute for an error message, as in "2 floats".
std::string describe_values(int type, int64_t count) {
  if (type == FASTNORM_STRING) return "a string";
  if (type != FASTNORM_INTEGERS && type != FASTNORM_FLOATS) return "another type";
  const std::string noun = type == FASTNORM_INTEGERS ? "integer" : "float";
  return count < 0 ? noun + "s" : std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

// Asks for huge pages: PyTorch and XLA free large buffers each step, so most outputs are fresh.
void prepare(const fastnorm_tensor* output) {
  const int64_t count = element_count(shape_of(output, "output"));
  const int dtype = output->dtype;
  ask_for_huge_pages(output->data, count * (dtype == FASTNORM_FLOAT32 ? 4
                                            : dtype == FASTNORM_UINT8 ? 1
                                                                      : 2));
}

// Whether the tensors are so small that waking a thread would take longer than the work.
bool is_small(fastnorm_tensors tensors) {
  int64_t left = 1 << 15;
  for (int64_t i = 0; i < tensors.count && left > 0; ++i)
    left -= element_count(shape_of(&given(tensors.items, "tensors") + i, "a tensor"));
  return left > 0;
}

const NamedKernel& find_kernel(const char* name) {
  for (const auto folder : {norm_kernels, conv_kernels, pool_kernels, update_kernels,
                            dropout_kernels, attention_kernels, head_kernels, recurrent_kernels}) {
    for (const NamedKernel& kernel : folder()) {
      if (std::strcmp(kernel.name, name) == 0) return kernel;
    }
  }
  reject(std::string("No kernel is named '") + name + "'.");
}

}  // namespace

const fastnorm_tensor* Launch::in(int i) const {
  return launch_.absent >> i & 1 ? nullptr : at(launch_.inputs, place(i), "inputs");
}

const fastnorm_tensor* Launch::out(int64_t i) const { return at(launch_.outputs, i, "outputs"); }

const fastnorm_tensor* Launch::at(fastnorm_tensors list, int64_t i, const char* what) const {
  if (i >= list.count) {
    reject(std::string("Expected `") + launch_.kernel + "` to get at least " +
           std::to_string(i + 1) + " " + what + ". Received: " + std::to_string(list.count));
  }
  return &given(list.items, what) + i;
}

void Launch::reject_attribute(std::string_view name, const std::string& expected,
                              const std::string& received) const {
  reject("Expected the attribute `" + std::string(name) + "` of `" + launch_.kernel + "` to be " +
         expected + ". Received: " + received);
}

const fastnorm_attribute& Launch::find(std::string_view name, int type, int64_t count) const {
  for (int64_t i = 0; i < launch_.attribute_count; ++i) {
    const fastnorm_attribute& found = (&given(launch_.attributes, "attributes"))[i];
    if (name != &given(found.name, "an attribute's name")) continue;
    const bool typed =
        found.type == type || (type == FASTNORM_FLOATS && found.type == FASTNORM_INTEGERS);
    if (!typed || found.count < 0 || (count >= 0 && found.count != count)) {
      reject_attribute(name, describe_values(type, count),
                       describe_values(found.type, found.count));
    }
    if (found.count > 0 && !found.data)
      reject_attribute(name, describe_values(type, count), "null");
    return found;
  }
  reject_attribute(name, describe_values(type, count), "no such attribute");
}

std::vector<int> Launch::integers(std::string_view name, int64_t count) const {
  const fastnorm_attribute& found = find(name, FASTNORM_INTEGERS, count);
  std::vector<int> values(found.count);
  for (int64_t i = 0; i < found.count; ++i) {
    const int64_t value = static_cast<const int64_t*>(found.data)[i];
    values[i] = static_cast<int>(value);
    if (values[i] != value) reject_attribute(name, "within 32 bits", std::to_string(value));
  }
  return values;
}

std::vector<float> Launch::reals(std::string_view name, int64_t count) const {
  const fastnorm_attribute& found = find(name, FASTNORM_FLOATS, count);
  const auto copy = [&](const auto* first) {
    return std::vector<float>(first, first + found.count);
  };
  return found.type == FASTNORM_FLOATS ? copy(static_cast<const double*>(found.data))
                                       : copy(static_cast<const int64_t*>(found.data));
}

const char* Launch::text(std::string_view name) const {
  return static_cast<const char*>(find(name, FASTNORM_STRING, 1).data);
}

fastnorm_activation Launch::activation(const std::string& prefix) const {
  const std::vector<float> slopes = reals(prefix + "kink_slopes", 2);
  return {text(prefix + "activation"), real(prefix + "parameter"), {slopes[0], slopes[1]}};
}

}  // namespace fastnorm

using namespace fastnorm;

namespace {

int run(const fastnorm_launch& launch, fastnorm_panels* panels, fastnorm_error* error) {
  const NamedKernel& kernel = find_kernel(&given(launch.kernel, "kernel"));
  std::optional<Alone> alone;
  if (is_small(launch.inputs) && is_small(launch.outputs)) alone.emplace();
  return kernel.run(Launch(launch, panels), error);
}

}  // namespace

int fastnorm_launch_kernel(const fastnorm_launch* given_launch, fastnorm_error* error) {
  int status = FASTNORM_OK;
  const int own = guarded(error, [&] {
    const Launch launch(given(given_launch, "launch"));
    for (int64_t i = 0; i < launch.outputs(); ++i) prepare(launch.out(i));
    status = run(*given_launch, nullptr, error);
  });
  return own == FASTNORM_OK ? status : own;
}

int fastnorm_launch_all(const fastnorm_planned_launch* launches, int64_t count,
                        void* const* buffers, fastnorm_error* error) {
  int status = FASTNORM_OK;
  const int own = guarded(error, [&] {
    std::vector<fastnorm_tensor> tensors;
    for (int64_t i = 0; i < count && status == FASTNORM_OK; ++i) {
      const fastnorm_planned_launch& planned = (&given(launches, "launches"))[i];
      fastnorm_launch launch = planned.launch;
      tensors.clear();
      for (const fastnorm_tensors& list : {launch.inputs, launch.outputs}) {
        for (int64_t j = 0; j < list.count; ++j) {
          const int32_t buffer = (&given(planned.buffers, "buffers"))[tensors.size()];
          void*& data = tensors.emplace_back((&given(list.items, "tensors"))[j]).data;
          if (buffer >= 0)
            data = static_cast<char*>(buffers[buffer]) + reinterpret_cast<uintptr_t>(data);
        }
      }
      launch.inputs.items = tensors.data();
      launch.outputs.items = tensors.data() + std::max<int64_t>(launch.inputs.count, 0);
      status = run(launch, planned.panels, error);
    }
  });
  return own == FASTNORM_OK ? status : own;
}
