// What an op's binding needs from TensorFlow's C API, with ownership and errors handled.
#pragma once

#include <memory>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "bindings/tensorflow/tf_api.h"
#include "fastnorm.h"

namespace fastnorm {

using Shape = std::vector<int64_t>;

// Thrown inside a binding. `guard` turns it into a TensorFlow status.
struct OpError {
  int code;
  std::string message;
};

[[noreturn]] void reject(const std::string& message);
void check(int status, const fastnorm_error& error);

// Calls a function of fastnorm.h, and throws its error.
template <class Function, class... Arguments>
void invoke(Function function, Arguments... arguments) {
  fastnorm_error error;
  check(function(arguments..., &error), error);
}

class Status {
 public:
  Status() : status_(TF_NewStatus(), TF_DeleteStatus) {}
  operator TF_Status*() const { return status_.get(); }
  void check() const;

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_;
};

// A handle, and the tensor as fastnorm.h takes it.
class Tensor : public fastnorm_tensor {
 public:
  explicit Tensor(TF_Tensor* handle);  // null gives an empty scalar
  const Shape& sizes() const { return sizes_; }
  size_t bytes() const { return TF_TensorByteSize(handle_.get()); }

 private:
  std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)> handle_;
  Shape sizes_;
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* context) : context_(context) {}
  int integer(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;
  float real(const char* name) const;
  std::vector<float> reals(const char* name) const;
  std::string text(const char* name) const;
  std::vector<std::string> texts(const char* name) const;

 private:
  // The length of a list, and the bytes of all strings.
  std::pair<int, int> size(const char* name) const;

  TF_OpKernelConstruction* context_;
  Status status_;
};

// One run of an op. It keeps the tensors it gives out, and its locks, until it ends.
class Call {
 public:
  explicit Call(TF_OpKernelContext* context) : context_(context) {}
  ~Call();
  int inputs() const { return TF_NumInputs(context_); }
  int outputs() const { return TF_NumOutputs(context_); }
  const Tensor* input(int index);
  template <class T>
  T scalar(int index, const char* name) {
    return *static_cast<const T*>(scalar_input(index, name)->data);
  }
  // Takes over the buffer of one of the `reusable` inputs, if nothing else refers to it.
  const Tensor* output(int index, const Shape& shape, const std::vector<int>& reusable = {});
  // Locks inputs [0, count), which are variables.
  void lock_variables(int count);
  // A locked variable, copied first if an earlier read still shares its buffer.
  const Tensor* variable(int index);

 private:
  const Tensor* keep(Tensor tensor);
  const Tensor* scalar_input(int index, const char* name);

  TF_OpKernelContext* context_;
  Status status_;
  std::vector<std::unique_ptr<Tensor>> kept_;
  TF_VariableInputLockHolder* locks_ = nullptr;
};

using ShapeFunction = void (*)(TF_ShapeInferenceContext*, TF_Status*);
void shape_scalar(TF_ShapeInferenceContext* context, TF_Status* status);
void shape_none(TF_ShapeInferenceContext* context, TF_Status* status);

struct OpDefinition {
  const char* name;
  std::vector<const char*> inputs, outputs, attributes;
  ShapeFunction shapes;
};

// Runs `body`, and gives `fail` the status of anything that it throws.
template <class Body, class Fail>
void guard(Body body, Fail fail) {
  OpError error;
  try {
    return body();
  } catch (const OpError& thrown) {
    error = thrown;
  } catch (const std::bad_alloc&) {
    error = {tf::kResourceExhausted, "Out of memory."};
  } catch (const std::exception& thrown) {
    error = {tf::kInternal, thrown.what()};
  }
  Status status;
  TF_SetStatus(status, static_cast<TF_Code>(error.code), error.message.c_str());
  fail(status);
}

void register_op(const OpDefinition& definition, TF_KernelBuilder* kernel);

// A Kernel is made from Attributes and has `void run(Call&) const`.
template <class Kernel>
bool register_op(const OpDefinition& definition) {
  const auto create = [](TF_OpKernelConstruction* context) {
    void* kernel = nullptr;
    guard([&] { kernel = new Kernel(Attributes(context)); },
          [&](TF_Status* status) { TF_OpKernelConstruction_Failure(context, status); });
    return kernel;
  };
  const auto compute = [](void* kernel, TF_OpKernelContext* context) {
    guard(
        [&] {
          Call call(context);
          static_cast<const Kernel*>(kernel)->run(call);
        },
        [&](TF_Status* status) { TF_OpKernelContext_Failure(context, status); });
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  register_op(definition, TF_NewKernelBuilder(definition.name, "CPU", create, compute, destroy));
  return true;
}

}  // namespace fastnorm
