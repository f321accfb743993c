#include "core/checks.h"

#include <algorithm>

namespace fastnorm {
namespace {

std::string expected(const char* name) { return std::string("Expected `") + name + "` to "; }

const char* dtype_name(int dtype) {
  static const char* const kNames[] = {"float32", "float16", "bfloat16"};
  if (dtype == FASTNORM_UINT8) return "uint8";
  if (dtype == FASTNORM_INT32) return "int32";
  return dtype >= 0 && dtype < FASTNORM_OTHER_DTYPE ? kNames[dtype] : "another dtype";
}

}  // namespace

void reject(const std::string& message) { throw std::invalid_argument(message); }

std::string describe(const Shape& shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

int64_t element_count(const Shape& shape) {
  if (std::count(shape.begin(), shape.end(), 0)) return 0;  // the other sizes may overflow
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count))
      reject("Too large a shape: " + describe(shape));
  }
  return count;
}

Shape shape_of(const fastnorm_tensor* tensor, const char* name) {
  const fastnorm_tensor& t = given(tensor, name);
  if (t.rank < 0 || (t.rank > 0 && !t.shape)) reject(expected(name) + "have a shape.");
  Shape shape(t.shape, t.shape + t.rank);
  if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; })) {
    reject(expected(name) + "have no negative size. Received: " + describe(shape));
  }
  if (element_count(shape) > 0 && !t.data) reject(expected(name) + "have data. Received: null");
  return shape;
}

void* data(const fastnorm_tensor* tensor, const char* name, int dtype, const Shape& shape,
           const char* source) {
  const Shape received = shape_of(tensor, name);
  if (tensor->dtype != dtype) {
    reject(expected(name) + "be " + dtype_name(dtype) + ". Received: " + dtype_name(tensor->dtype));
  }
  if (received != shape) {
    reject(expected(name) + "have the shape of " + source + ", " + describe(shape) +
           ". Received: " + describe(received));
  }
  return tensor->data;
}

}  // namespace fastnorm
