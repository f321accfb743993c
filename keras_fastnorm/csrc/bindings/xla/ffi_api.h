// The layouts that we use of XLA's foreign function interface, versions 0.1 to 0.3. They are
// declared here so that building needs no JAX. Its xla/ffi/api/c_api.h defines them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastnorm::xla {

constexpr int kMajor = 0, kNewestMinor = 3;

enum Extension : int { kMetadata = 1 };
enum Code : int { kInvalidArgument = 3, kResourceExhausted = 8, kInternal = 13 };
enum Type : int {
  kBool = 1,
  kInt64 = 5,
  kUint8 = 6,
  kUint32 = 8,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBFloat16 = 16
};
enum Kind : int { kArray = 1, kScalar = 3, kString = 4 };

struct Link {
  size_t struct_size;
  Extension type;
  Link* next;
};

// How most structs begin.
struct Head {
  size_t struct_size;
  Link* extensions;
};

struct Version {
  Head head;
  int major, minor;
};

// XLA passes this once, when the handler is registered, to ask for its version.
struct MetadataLink {
  Link link;
  struct {
    size_t struct_size;
    Version version;
    uint32_t traits;
  }* metadata;
};

struct Error;
struct NewError {
  Head head;
  const char* message;
  Code code;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*create_error)(NewError*);
};

struct Buffer {
  Head head;
  Type dtype;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Head head;
  int64_t count;
  const int* kinds;  // unused: XLA has only one kind of buffer
  const Buffer* const* items;
};

struct Text {
  const char* data;
  size_t size;
};

struct Scalar {
  Type dtype;
  const void* value;
};

struct Array {
  Type dtype;
  size_t size;
  const void* data;
};

struct Attributes {
  Head head;
  int64_t count;
  const Kind* kinds;
  const Text* const* names;
  const void* const* values;
};

struct Frame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs, outputs;
  Attributes attributes;
};

}  // namespace fastnorm::xla
