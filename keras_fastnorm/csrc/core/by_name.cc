// The kernels behind one signature, so that a binding needs no code for each.
// The modules in native/ make the requests.
#include <sys/mman.h>

#include <cstring>

#include "core/checks.h"

namespace fastnorm {
namespace {

// A request's parts, checked as they are read.
class Request {
 public:
  explicit Request(const fastnorm_request& request) : r_(request) {}

  const fastnorm_tensor* in(int64_t i) const {
    return is_absent(i) ? nullptr : at(r_.inputs, place(i), "inputs");
  }
  const fastnorm_tensor* out(int64_t i) const { return at(r_.outputs, i, "outputs"); }
  const fastnorm_tensor* optional_in(int64_t i) const {
    return place(i) < inputs() ? in(i) : nullptr;
  }
  const fastnorm_tensor* optional_out(int64_t i) const { return i < outputs() ? out(i) : nullptr; }
  int64_t inputs() const { return r_.inputs.count; }
  int64_t outputs() const { return r_.outputs.count; }
  int64_t numbers() const { return r_.number_count; }
  const char* text() const { return &given(r_.text, "text"); }

  float real(int64_t i) const { return static_cast<float>(number(i)); }
  int integer(int64_t i) const {
    const double value = number(i);
    if (!(value > -2e9 && value < 2e9)) reject("Too large a number: " + std::to_string(value));
    return static_cast<int>(value);
  }

  // The first input, as a vector of at least `least` scalars.
  std::vector<float> scalars(int64_t least) const {
    const int64_t count = element_count(shape_of(in(0), "scalars"));
    expect(least - 1, count, "scalars");
    const float* first = floats(in(0), "scalars", {count}, "a vector");
    return {first, first + count};
  }

 private:
  bool is_absent(int64_t i) const { return r_.absent >> i & 1; }
  int64_t place(int64_t i) const { return i - __builtin_popcount(r_.absent & ((1u << i) - 1)); }

  void expect(int64_t i, int64_t count, const char* what) const {
    if (i < count) return;
    reject(std::string("Expected `") + r_.name + "` to get at least " + std::to_string(i + 1) +
           " " + what + ". Received: " + std::to_string(count));
  }
  const fastnorm_tensor* at(fastnorm_tensors list, int64_t i, const char* what) const {
    expect(i, list.count, what);
    return &given(list.items, what) + i;
  }
  double number(int64_t i) const {
    expect(i, r_.number_count, "numbers");
    return (&given(r_.numbers, "numbers"))[i];
  }

  const fastnorm_request& r_;
};

enum { kAxis, kEpsilon, kParameter, kBatchStatistics, kSavedOutput };

fastnorm_norm norm_of(const Request& r) {
  return {r.in(0),          r.in(1),          r.in(2),  r.in(3),           r.in(4),
          r.integer(kAxis), r.real(kEpsilon), r.text(), r.real(kParameter)};
}

int moments(const Request& r, fastnorm_error* error) {
  return fastnorm_moments(r.in(0), r.integer(kAxis), r.out(0), r.out(1), error);
}

int move_statistics(const Request& r, fastnorm_error* error) {
  return fastnorm_move_statistics(r.in(0), r.in(1), r.real(0), r.real(1), r.out(0), r.out(1),
                                  error);
}

int norm(const Request& r, fastnorm_error* error) {
  const fastnorm_norm n = norm_of(r);
  return fastnorm_norm_forward(&n, r.optional_in(5), r.out(0), error);
}

int norm_backward(const Request& r, fastnorm_error* error) {
  const fastnorm_norm n = norm_of(r);
  const fastnorm_norm_gradients g{r.in(5),
                                  r.optional_in(6),
                                  r.integer(kSavedOutput) != 0,
                                  r.integer(kBatchStatistics) != 0,
                                  r.out(0),
                                  r.out(1),
                                  r.out(2),
                                  r.optional_out(3)};
  return fastnorm_norm_backward(&n, &g, error);
}

int activate(const Request& r, fastnorm_error* error) {
  return fastnorm_activate(r.text(), r.real(0), r.in(0), r.out(0), error);
}

int activate_backward(const Request& r, fastnorm_error* error) {
  return fastnorm_activate_backward(r.text(), r.real(0), r.in(0), r.in(1), r.out(0), error);
}

// Its inputs start with x, gamma, beta and the residual.
fastnorm_sample_norm sample_norm_of(const Request& r, const fastnorm_tensor* statistics) {
  return {r.in(0),      r.in(1),           r.in(2),   r.in(3),  statistics,
          r.integer(0), r.integer(1) != 0, r.real(2), r.text(), r.real(3)};
}

int sample_norm(const Request& r, fastnorm_error* error) {
  const fastnorm_sample_norm n = sample_norm_of(r, r.out(1));
  return fastnorm_sample_norm_forward(&n, r.in(4), r.optional_out(2), r.out(0), error);
}

int sample_norm_backward(const Request& r, fastnorm_error* error) {
  const fastnorm_sample_norm n = sample_norm_of(r, r.in(4));
  const fastnorm_sample_gradients g{r.in(5),  r.in(6),  r.out(0),
                                    r.out(1), r.out(2), r.optional_out(3)};
  return fastnorm_sample_norm_backward(&n, &g, error);
}

// The request of a kernel whose first input is an operand. That takes the first seven inputs, two
// numbers and one word of the text. The kernel's own come after those.
class Reader {
 public:
  explicit Reader(const Request& r) : r_(r), words_(r.text()) {
    const size_t space = words_.find(' ');
    if (space == std::string::npos) reject("Expected two words. Received: " + words_);
    words_[space] = '\0';
    text = words_.c_str() + space + 1;
    x = {r.in(0), r.in(6), steps(1, 0, words_.c_str())};
  }

  static constexpr int kInputs = 7, kNumbers = 2;
  fastnorm_prologue x;
  const char* text;

  const fastnorm_tensor* in(int i) const { return r_.in(kInputs + i); }
  fastnorm_elementwise steps(int input, int number, const char* activation) const {
    return {r_.in(input),     r_.in(input + 1), r_.in(input + 2), r_.in(input + 3),
            r_.in(input + 4), r_.real(number),  activation,       r_.real(number + 1)};
  }

 private:
  const Request& r_;
  std::string words_;
};

// Five numbers for each of three axes, and a convolution's layout.
constexpr int kConvNumbers = 16;

fastnorm_conv conv_of(const Request& r, int first) {
  const auto axis = [&](int i) {
    return fastnorm_axis{r.integer(i), r.integer(i + 1), r.integer(i + 2), r.integer(i + 3),
                         r.integer(i + 4)};
  };
  return {{axis(first), axis(first + 5), axis(first + 10)}, r.integer(first + 15)};
}

// Takes the weights, the bias, and the steps that end it.
int conv(const Request& r, fastnorm_error* error) {
  const Reader own(r);
  const fastnorm_conv c = conv_of(r, own.kNumbers);
  const fastnorm_epilogue epilogue{
      own.in(1), own.steps(own.kInputs + 2, own.kNumbers + kConvNumbers, own.text),
      r.optional_out(1), r.optional_out(2)};
  return fastnorm_conv_forward(&c, &own.x, own.in(0), &epilogue, r.out(0), error);
}

int conv_input_gradient(const Request& r, fastnorm_error* error) {
  const fastnorm_conv c = conv_of(r, 0);
  return fastnorm_conv_input_gradient(&c, r.in(0), r.in(1), r.in(2), r.out(0), error);
}

int conv_weight_gradient(const Request& r, fastnorm_error* error) {
  const Reader own(r);
  const fastnorm_conv c = conv_of(r, own.kNumbers);
  return fastnorm_conv_weight_gradient(&c, &own.x, own.in(0), r.out(0), r.optional_out(1), error);
}

int pool(const Request& r, fastnorm_error* error) {
  const Reader own(r);
  return fastnorm_pool_forward(conv_of(r, own.kNumbers).axes, &own.x, r.out(0), r.optional_out(1),
                               error);
}

int pool_backward(const Request& r, fastnorm_error* error) {
  return fastnorm_pool_backward(conv_of(r, 0).axes, r.in(0), r.in(1), r.in(2), r.out(0), error);
}

int mean(const Request& r, fastnorm_error* error) {
  const Reader own(r);
  return fastnorm_mean_forward(&own.x, r.out(0), error);
}

int mean_backward(const Request& r, fastnorm_error* error) {
  return fastnorm_mean_backward(r.in(0), r.in(1), r.out(0), error);
}

int gate(const Request& r, fastnorm_error* error) {
  Reader own(r);
  if (own.x.gate) reject("Expected one gate.");
  own.x.gate = own.in(0);
  return fastnorm_read(&own.x, r.out(0), error);
}

int gate_backward(const Request& r, fastnorm_error* error) {
  const Reader own(r);
  return fastnorm_gate_backward(&own.x, own.in(0), own.in(1), r.out(0), r.out(1), error);
}

enum { kRate, kLossScale, kDecay, kClip, kEmaMomentum, kOverwrite, kCoefficients };

// Takes the scalars and the gradients, and changes the variables and then their state. There is a
// number for each variable, 1 if it decays. The text is the rule, a space, and the clipping.
int update(const Request& r, fastnorm_error* error) {
  const std::vector<float> k = r.scalars(kCoefficients);
  const int64_t count = r.numbers();
  std::string rule = r.text(), decays;
  const std::string clipping = rule.substr(rule.find(' ') + 1);
  rule = rule.substr(0, rule.find(' '));
  for (int64_t i = 0; i < count; ++i) decays += r.integer(i) ? '1' : '0';
  if (count < 1) reject("Expected at least one variable.");
  fastnorm_step step{};
  step.rule = rule.c_str();
  step.coefficients = k.data() + kCoefficients;
  step.coefficient_count = static_cast<int64_t>(k.size()) - kCoefficients;
  step.learning_rate = k[kRate];
  step.loss_scale = k[kLossScale];
  step.weight_decay = k[kDecay];
  step.decays = decays.c_str();
  step.clipping = clipping.c_str();
  step.clip = k[kClip];
  step.accumulation_steps = 1;
  step.due = true;
  float factor;
  return fastnorm_update(&step, {r.out(0), count}, {r.out(count - 1) + 1, r.outputs() - count},
                         {r.in(1), r.inputs() - 1}, &factor, error);
}

// Takes the same scalars, and changes the variables and then their averages.
int average(const Request& r, fastnorm_error* error) {
  const std::vector<float> k = r.scalars(kCoefficients);
  const int64_t count = r.outputs() / 2;
  return fastnorm_average({r.out(0), count}, {r.out(count), r.outputs() - count}, k[kEmaMomentum],
                          k[kOverwrite] != 0, error);
}

// PyTorch and XLA give large buffers back to the system after each step, so most outputs are fresh
// memory. Faulting that in 4 KB at a time takes longer than a kernel's pass over it.
void ask_for_huge_pages([[maybe_unused]] const fastnorm_tensor* output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t count = element_count(shape_of(output, "output"));
  const int dtype = output->dtype;
  const uintptr_t size = count * (dtype == FASTNORM_FLOAT32 ? 4 : dtype == FASTNORM_UINT8 ? 1 : 2);
  // Rounded outward: XLA's buffers lie side by side, and a gap would split a huge page.
  const uintptr_t start = reinterpret_cast<uintptr_t>(output->data), first = start / kHuge * kHuge;
  const uintptr_t end = (start + size + kHuge - 1) / kHuge * kHuge;
  if (size >= kHuge / 2) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

constexpr struct {
  const char* name;
  int (*run)(const Request&, fastnorm_error*);
} kKernels[] = {
    {"moments", moments},
    {"move_statistics", move_statistics},
    {"norm", norm},
    {"norm_backward", norm_backward},
    {"activate", activate},
    {"activate_backward", activate_backward},
    {"sample_norm", sample_norm},
    {"sample_norm_backward", sample_norm_backward},
    {"pool", pool},
    {"pool_backward", pool_backward},
    {"mean", mean},
    {"mean_backward", mean_backward},
    {"gate", gate},
    {"gate_backward", gate_backward},
    {"conv", conv},
    {"conv_input_gradient", conv_input_gradient},
    {"conv_weight_gradient", conv_weight_gradient},
    {"update", update},
    {"average", average},
};

}  // namespace
}  // namespace fastnorm

int fastnorm_call(const fastnorm_request* request, fastnorm_error* error) {
  using namespace fastnorm;
  int status = FASTNORM_OK;
  const int own = guarded(error, [&] {
    const char* name = &given(given(request, "request").name, "name");
    for (const auto& kernel : kKernels) {
      if (std::strcmp(kernel.name, name) != 0) continue;
      const Request r(*request);
      for (int64_t i = 0; i < r.outputs(); ++i) ask_for_huge_pages(r.out(i));
      status = kernel.run(r, error);
      return;
    }
    reject(std::string("No kernel is named '") + name + "'.");
  });
  return own == FASTNORM_OK ? status : own;
}
