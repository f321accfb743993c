// How the C interface checks its arguments, and keeps exceptions from leaving it.
#pragma once

#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "fastnorm.h"

namespace fastnorm {

using Shape = std::vector<int64_t>;

[[noreturn]] void reject(const std::string& message);
std::string describe(const Shape& shape);

template <class T>
const T& given(const T* pointer, const char* name) {
  if (!pointer) reject(std::string("Expected `") + name + "`. Received: null");
  return *pointer;
}

// A tensor's shape. Rejects a null tensor, an invalid shape and missing data.
Shape shape_of(const fastnorm_tensor* tensor, const char* name);
int64_t element_count(const Shape& shape);

// The buffer of a tensor that has this dtype and shape. `source` says where the shape comes from.
void* data(const fastnorm_tensor* tensor, const char* name, int dtype, const Shape& shape,
           const char* source);

inline float* floats(const fastnorm_tensor* tensor, const char* name, const Shape& shape,
                     const char* source) {
  return static_cast<float*>(data(tensor, name, FASTNORM_FLOAT32, shape, source));
}

template <class Body>
int guarded(fastnorm_error* error, Body body) {
  const auto fail = [&](int status, const char* message) {
    if (error) std::snprintf(error->message, sizeof error->message, "%s", message);
    return status;
  };
  try {
    body();
    return FASTNORM_OK;
  } catch (const std::invalid_argument& thrown) {
    return fail(FASTNORM_INVALID_ARGUMENT, thrown.what());
  } catch (const std::bad_alloc&) {
    return fail(FASTNORM_OUT_OF_MEMORY, "Out of memory.");
  } catch (const std::exception& thrown) {
    return fail(FASTNORM_INTERNAL, thrown.what());
  }
}

}  // namespace fastnorm
