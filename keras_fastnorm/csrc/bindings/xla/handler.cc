// One XLA custom call for every kernel: it hands its buffers and attributes to the C interface.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/attributes.h"
#include "bindings/xla/ffi_api.h"

namespace fastnorm::xla {
namespace {

std::string_view view(const Text& text) { return {text.data, text.size}; }

template <class T>
const T& attribute(const Attributes& all, const char* name, Kind kind) {
  for (int64_t i = 0; i < all.count; ++i) {
    if (view(*all.names[i]) == name && all.kinds[i] == kind)
      return *static_cast<const T*>(all.values[i]);
  }
  throw std::invalid_argument(std::string("Expected the attribute `") + name + "`.");
}

int64_t integer(const Attributes& all, const char* name) {
  const Scalar& found = attribute<Scalar>(all, name, kScalar);
  if (found.dtype != kInt64) throw std::invalid_argument(std::string("Expected int64: ") + name);
  return *static_cast<const int64_t*>(found.value);
}

template <class To, class From>
std::vector<To> values(const Array& array) {
  const From* first = static_cast<const From*>(array.data);
  return std::vector<To>(first, first + array.size);
}

// Takes strings, and scalars or arrays of bool, int64, float32 and float64.
void read_attribute(std::string_view name, Kind kind, const void* value, AttributeList* list) {
  if (kind == kString) return list->add(name, view(*static_cast<const Text*>(value)));
  Array array{};
  if (kind == kArray) array = *static_cast<const Array*>(value);
  if (kind == kScalar) {
    const Scalar& scalar = *static_cast<const Scalar*>(value);
    array = {scalar.dtype, 1, scalar.value};
  }
  if (array.dtype == kBool) return list->add(name, values<int64_t, bool>(array));
  // NumPy makes an empty list float64.
  if (array.dtype == kInt64 || (kind == kArray && array.size == 0)) {
    return list->add(name, values<int64_t, int64_t>(array));
  }
  if (array.dtype == kFloat32) return list->add(name, values<double, float>(array));
  if (array.dtype == kFloat64) return list->add(name, values<double, double>(array));
  throw std::invalid_argument("Expected the attribute `" + std::string(name) +
                              "` to be a string, bool, int64, float32 or float64.");
}

std::vector<fastnorm_tensor> tensors(const Buffers& buffers, int64_t count) {
  std::vector<fastnorm_tensor> found;
  for (int64_t i = 0; i < count; ++i) {
    const Buffer& b = *buffers.items[i];
    const int dtype = b.dtype == kFloat32                     ? FASTNORM_FLOAT32
                      : b.dtype == kFloat16                   ? FASTNORM_FLOAT16
                      : b.dtype == kBFloat16                  ? FASTNORM_BFLOAT16
                      : b.dtype == kUint8 || b.dtype == kBool ? FASTNORM_UINT8
                      : b.dtype == kUint32                    ? FASTNORM_INT32
                                                              : FASTNORM_OTHER_DTYPE;
    found.push_back({b.data, b.shape, static_cast<int32_t>(b.rank), dtype});
  }
  return found;
}

Error* fail(const Frame& frame, Code code, const char* message) {
  NewError error{{sizeof(NewError), nullptr}, message, code};
  return frame.api->create_error(&error);
}

Error* run(const Frame& frame) {
  const Attributes& all = frame.attributes;
  AttributeList attributes;
  for (int64_t i = 0; i < all.count; ++i) {
    read_attribute(view(*all.names[i]), all.kinds[i], all.values[i], &attributes);
  }
  const int64_t count = frame.inputs.count;
  // The last `awaited` inputs are only control dependencies.
  const int64_t unused = std::clamp<int64_t>(integer(all, "awaited"), 0, count);
  const auto inputs = tensors(frame.inputs, count - unused);
  const auto outputs = tensors(frame.outputs, frame.outputs.count);
  const std::string kernel(view(attribute<Text>(all, "kernel", kString)));
  const fastnorm_launch launch =
      attributes.launch(kernel, inputs, outputs, static_cast<uint32_t>(integer(all, "absent")));
  fastnorm_error error;
  const int status = fastnorm_launch_kernel(&launch, &error);
  if (status == FASTNORM_OK) return nullptr;
  const Code code = status == FASTNORM_INVALID_ARGUMENT ? kInvalidArgument
                    : status == FASTNORM_OUT_OF_MEMORY  ? kResourceExhausted
                                                        : kInternal;
  return fail(frame, code, error.message);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) Error* fastnorm_xla_call(const Frame* frame) {
  if (const Link* link = frame->head.extensions; link && link->type == kMetadata) {
    auto& metadata = *reinterpret_cast<const MetadataLink*>(link)->metadata;
    // XLA refuses a version that is newer than its own, or that it no longer supports.
    const int minor = std::min(frame->api->version.minor, kNewestMinor);
    metadata.version = {{sizeof(Version), nullptr}, kMajor, minor};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    return run(*frame);
  } catch (const std::exception& thrown) {
    return fail(*frame, kInvalidArgument, thrown.what());
  }
}

}  // namespace fastnorm::xla
