#include "bindings/op.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <numeric>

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

std::string describe(const Shape& shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

void Status::check() const {
  if (TF_GetCode(*this) != tf::kOk) throw OpError{TF_GetCode(*this), TF_Message(*this)};
}

Shape Tensor::shape() const {
  Shape shape(TF_NumDims(tensor_.get()));
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = TF_Dim(tensor_.get(), static_cast<int>(i));
  return shape;
}

void Tensor::expect(const Shape& expected, const char* name, const char* source) const {
  if (shape() == expected) return;
  reject(std::string("Expected `") + name + "` to have the shape of " + source + ", " +
         describe(expected) + ". Received: " + describe(shape()));
}

int Attributes::integer(const char* name) const {
  int32_t value = 0;
  TF_OpKernelConstruction_GetAttrInt32(context_, name, &value, status_);
  status_.check();
  return value;
}

float Attributes::real(const char* name) const {
  float value = 0;
  TF_OpKernelConstruction_GetAttrFloat(context_, name, &value, status_);
  status_.check();
  return value;
}

bool Attributes::flag(const char* name) const {
  unsigned char value = 0;
  TF_OpKernelConstruction_GetAttrBool(context_, name, &value, status_);
  status_.check();
  return value;
}

std::string Attributes::text(const char* name) const {
  int32_t list_size = 0, length = 0;
  TF_OpKernelConstruction_GetAttrSize(context_, name, &list_size, &length, status_);
  status_.check();
  std::string value(length, '\0');
  TF_OpKernelConstruction_GetAttrString(context_, name, value.data(), value.size(), status_);
  status_.check();
  return value;
}

Call::~Call() {
  kept_.clear();  // or the next op to take a lock would copy its variable
  if (locks_) TF_ReleaseVariableInputLockHolder(locks_);
}

const Tensor& Call::keep(Tensor tensor) {
  kept_.push_back(std::make_unique<Tensor>(std::move(tensor)));
  return *kept_.back();
}

Tensor Call::peek(int index) const {
  TF_Tensor* raw = nullptr;
  TF_GetInput(context_, index, &raw, status_);
  Tensor tensor(raw);
  status_.check();
  return tensor;
}

const Tensor& Call::input(int index) { return keep(peek(index)); }

const Tensor& Call::input(int index, const Shape& shape, const char* name, const char* source) {
  const Tensor& tensor = input(index);
  tensor.expect(shape, name, source);
  return tensor;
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

const Tensor& Call::output(int index, const Shape& shape, const std::vector<int>& reusable) {
  int forwarded = -1;
  Tensor tensor(TF_ForwardInputOrAllocateOutput(
      context_, reusable.data(), static_cast<int>(reusable.size()), index, shape.data(),
      static_cast<int>(shape.size()), &forwarded, status_));
  status_.check();
  if (forwarded < 0) ask_for_huge_pages(tensor.data(), tensor.float_count() * sizeof(float));
  return keep(std::move(tensor));
}

void Call::lock_variables(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  TF_MaybeLockVariableInputMutexesInOrder(context_, true, false, indices.data(), indices.size(),
                                          copy_tensor, &locks_, status_);
  status_.check();
}

const Tensor& Call::variable(int index) {
  TF_Tensor* raw = nullptr;
  TF_GetInputTensorFromVariable(context_, index, true, false, false, copy_tensor, &raw, status_);
  Tensor tensor(raw);
  status_.check();
  const std::string name = "Input " + std::to_string(index);
  // A failed lookup leaves the status alone.
  if (!raw) throw OpError{tf::kFailedPrecondition, name + " is not a live variable."};
  if (tensor.type() != tf::kFloat) reject(name + " must be a float32 variable.");
  return keep(std::move(tensor));
}

void shape_like_input(TF_ShapeInferenceContext* context, int output, int input, TF_Status* status) {
  TF_ShapeHandle* shape = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(context, input, shape, status);
  if (TF_GetCode(status) == tf::kOk) {
    TF_ShapeInferenceContextSetOutput(context, output, shape, status);
  }
  TF_DeleteShapeHandle(shape);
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
