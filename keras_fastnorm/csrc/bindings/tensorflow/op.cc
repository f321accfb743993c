#include "bindings/tensorflow/op.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "bindings/tensorflow/arena.h"

namespace fastnorm {
namespace {

// TensorFlow hands both handles over to this callback.
void copy_tensor(TF_OpKernelContext*, TF_Tensor* source, TF_Tensor* destination) {
  if (const size_t bytes = TF_TensorByteSize(source)) {
    std::memcpy(TF_TensorData(destination), TF_TensorData(source), bytes);
  }
  TF_DeleteTensor(source);
  TF_DeleteTensor(destination);
}

}  // namespace

void reject(const std::string& message) { throw OpError{tf::kInvalidArgument, message}; }

void check(int status, const fastnorm_error& error) {
  if (status == FASTNORM_OK) return;
  const int code = status == FASTNORM_INVALID_ARGUMENT ? tf::kInvalidArgument
                   : status == FASTNORM_OUT_OF_MEMORY  ? tf::kResourceExhausted
                                                       : tf::kInternal;
  throw OpError{code, error.message};
}

void Status::check() const {
  if (TF_GetCode(*this) != tf::kOk) throw OpError{TF_GetCode(*this), TF_Message(*this)};
}

Tensor::Tensor(TF_Tensor* handle) : fastnorm_tensor{}, handle_(handle, TF_DeleteTensor) {
  if (!handle) return;
  rank = TF_NumDims(handle);
  sizes_.resize(rank);
  for (int i = 0; i < rank; ++i) sizes_[i] = TF_Dim(handle, i);
  shape = sizes_.data();  // stays valid when the Tensor is moved
  data = TF_TensorData(handle);
  const int type = TF_TensorType(handle);
  dtype = type == tf::kFloat                        ? FASTNORM_FLOAT32
          : type == tf::kHalf                       ? FASTNORM_FLOAT16
          : type == tf::kBFloat16                   ? FASTNORM_BFLOAT16
          : type == tf::kUint8 || type == tf::kBool ? FASTNORM_UINT8
          : type == tf::kInt32                      ? FASTNORM_INT32
                                                    : FASTNORM_OTHER_DTYPE;
}

std::pair<int, int> Attributes::size(const char* name) const {
  int32_t count = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(context_, name, &count, &bytes, status_);
  status_.check();
  return {count, std::max(bytes, 0)};
}

int Attributes::integer(const char* name) const {
  int32_t value = 0;
  TF_OpKernelConstruction_GetAttrInt32(context_, name, &value, status_);
  status_.check();
  return value;
}

std::vector<int64_t> Attributes::integers(const char* name) const {
  const int count = size(name).first;
  std::vector<int64_t> values(count);
  TF_OpKernelConstruction_GetAttrInt64List(context_, name, values.data(), count, status_);
  status_.check();
  return values;
}

float Attributes::real(const char* name) const {
  float value = 0;
  TF_OpKernelConstruction_GetAttrFloat(context_, name, &value, status_);
  status_.check();
  return value;
}

std::vector<float> Attributes::reals(const char* name) const {
  const int count = size(name).first;
  std::vector<float> values(count);
  TF_OpKernelConstruction_GetAttrFloatList(context_, name, values.data(), count, status_);
  status_.check();
  return values;
}

std::string Attributes::text(const char* name) const {
  std::string value(size(name).second, '\0');
  TF_OpKernelConstruction_GetAttrString(context_, name, value.data(), value.size(), status_);
  status_.check();
  return value;
}

std::vector<std::string> Attributes::texts(const char* name) const {
  const auto [count, bytes] = size(name);
  std::string storage(bytes, '\0');
  std::vector<char*> starts(count);
  std::vector<size_t> lengths(count);
  TF_OpKernelConstruction_GetAttrStringList(context_, name, starts.data(), lengths.data(), count,
                                            storage.data(), storage.size(), status_);
  status_.check();
  std::vector<std::string> values;
  for (int i = 0; i < count; ++i) values.emplace_back(starts[i], lengths[i]);
  return values;
}

Call::~Call() {
  kept_.clear();  // or the next op to take a lock would copy its variable
  if (locks_) TF_ReleaseVariableInputLockHolder(locks_);
}

const Tensor* Call::keep(Tensor tensor) {
  kept_.push_back(std::make_unique<Tensor>(std::move(tensor)));
  return kept_.back().get();
}

const Tensor* Call::input(int index) {
  TF_Tensor* raw = nullptr;
  TF_GetInput(context_, index, &raw, status_);
  Tensor tensor(raw);
  status_.check();
  return keep(std::move(tensor));
}

// fastnorm.h takes scalars by value, so their rank must be checked here.
const Tensor* Call::scalar_input(int index, const char* name) {
  const Tensor* tensor = input(index);
  if (tensor->rank == 0) return tensor;
  std::string sizes;
  for (const int64_t size : tensor->sizes()) sizes += std::to_string(size) + ",";
  reject(std::string("Expected `") + name + "` to be a scalar. Received shape: (" + sizes + ")");
}

// malloc maps a buffer this large afresh each time, and faulting it in page by page takes longer
// than a kernel does.
static void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kHugePage = 2 << 20, kAlwaysMapped = 32 << 20;
  if (bytes < kAlwaysMapped) return;
  const size_t skip = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

const Tensor* Call::output(int index, const Shape& shape, const std::vector<int>& reusable) {
  int64_t count = 1;  // TensorFlow would abort on an invalid shape
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || shape.size() > 254) {
      reject("An output would have a negative size, or too large a one. Is the input too small?");
    }
  }
  const TF_DataType type = TF_ExpectedOutputDataType(context_, index);
  size_t bytes = 0;
  void* kept =
      __builtin_mul_overflow(count, TF_DataTypeSize(type), &bytes) ? nullptr : arena::take(bytes);
  if (kept) {
    TF_Tensor* handle = TF_NewTensor(type, shape.data(), static_cast<int>(shape.size()), kept,
                                     bytes, arena::give_back, nullptr);
    const Tensor* tensor = keep(Tensor(handle));
    TF_SetOutput(context_, index, handle, status_);
    status_.check();
    return tensor;
  }
  int forwarded = -1;
  Tensor tensor(TF_ForwardInputOrAllocateOutput(
      context_, reusable.data(), static_cast<int>(reusable.size()), index, shape.data(),
      static_cast<int>(shape.size()), &forwarded, status_));
  status_.check();
  if (forwarded < 0) ask_for_huge_pages(tensor.data, tensor.bytes());
  return keep(std::move(tensor));
}

void Call::lock_variables(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  TF_MaybeLockVariableInputMutexesInOrder(context_, true, false, indices.data(), indices.size(),
                                          copy_tensor, &locks_, status_);
  status_.check();
}

const Tensor* Call::variable(int index) {
  TF_Tensor* raw = nullptr;
  TF_GetInputTensorFromVariable(context_, index, true, false, false, copy_tensor, &raw, status_);
  Tensor tensor(raw);
  status_.check();
  const std::string name = "Input " + std::to_string(index);
  // A failed lookup leaves the status alone.
  if (!raw) throw OpError{tf::kFailedPrecondition, name + " is not a live variable."};
  return keep(std::move(tensor));
}

void shape_scalar(TF_ShapeInferenceContext* context, TF_Status* status) {
  TF_ShapeHandle* shape = TF_ShapeInferenceContextScalar(context);
  TF_ShapeInferenceContextSetOutput(context, 0, shape, status);
  TF_DeleteShapeHandle(shape);
}

void shape_none(TF_ShapeInferenceContext*, TF_Status*) {}

void register_op(const OpDefinition& definition, TF_KernelBuilder* kernel) {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(definition.name);
  for (const char* spec : definition.inputs) TF_OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : definition.outputs) TF_OpDefinitionBuilderAddOutput(op, spec);
  for (const char* spec : definition.attributes) TF_OpDefinitionBuilderAddAttr(op, spec);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, definition.shapes);
  Status status;
  TF_RegisterOpDefinition(op, status);
  if (TF_GetCode(status) == tf::kOk) TF_RegisterKernelBuilder(definition.name, kernel, status);
  // This runs while the library loads, where nothing can catch an exception.
  if (TF_GetCode(status) != tf::kOk) {
    std::fprintf(stderr, "keras_fastnorm: can't register %s: %s\n", definition.name,
                 TF_Message(status));
  }
}

}  // namespace fastnorm
