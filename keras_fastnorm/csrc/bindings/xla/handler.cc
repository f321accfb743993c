// One XLA custom call for every kernel: it hands its buffers and attributes to fastnorm_call.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/xla/ffi_api.h"
#include "fastnorm.h"

namespace fastnorm::xla {
namespace {

template <class T>
const T& attribute(const Attributes& all, const char* name, Kind kind) {
  for (int64_t i = 0; i < all.count; ++i) {
    const bool named = std::string_view(all.names[i]->data, all.names[i]->size) == name;
    if (named && all.kinds[i] == kind) return *static_cast<const T*>(all.values[i]);
  }
  throw std::invalid_argument(std::string("Expected the attribute `") + name + "`.");
}

std::string text(const Attributes& all, const char* name) {
  const Text& found = attribute<Text>(all, name, kString);
  return {found.data, found.size};
}

int64_t integer(const Attributes& all, const char* name) {
  const Scalar& found = attribute<Scalar>(all, name, kScalar);
  if (found.dtype != kInt64) throw std::invalid_argument(std::string("Expected int64: ") + name);
  return *static_cast<const int64_t*>(found.value);
}

std::vector<fastnorm_tensor> tensors(const Buffers& buffers, int64_t count) {
  std::vector<fastnorm_tensor> found;
  for (int64_t i = 0; i < count; ++i) {
    const Buffer& b = *buffers.items[i];
    const int dtype = b.dtype == kFloat32    ? FASTNORM_FLOAT32
                      : b.dtype == kFloat16  ? FASTNORM_FLOAT16
                      : b.dtype == kBFloat16 ? FASTNORM_BFLOAT16
                      : b.dtype == kUint8    ? FASTNORM_UINT8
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
  const Array& numbers = attribute<Array>(frame.attributes, "numbers", kArray);
  if (numbers.dtype != kFloat64) throw std::invalid_argument("Expected `numbers` in float64.");
  const int64_t count = frame.inputs.count;
  // The last inputs only make XLA wait for them.
  const int64_t unused = std::clamp<int64_t>(integer(frame.attributes, "awaited"), 0, count);
  const auto inputs = tensors(frame.inputs, count - unused);
  const auto outputs = tensors(frame.outputs, frame.outputs.count);
  const std::string name = text(frame.attributes, "name"), words = text(frame.attributes, "text");
  const fastnorm_request request{name.c_str(),
                                 {inputs.data(), count - unused},
                                 {outputs.data(), frame.outputs.count},
                                 static_cast<const double*>(numbers.data),
                                 static_cast<int64_t>(numbers.size),
                                 words.c_str(),
                                 static_cast<uint32_t>(integer(frame.attributes, "absent"))};
  fastnorm_error error;
  const int status = fastnorm_call(&request, &error);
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
