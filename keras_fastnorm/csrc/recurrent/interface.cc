// The part of fastnorm.h for recurrent layers.
#include "core/checks.h"
#include "recurrent/recurrent.h"

namespace fastnorm {
namespace {

struct Checked {
  explicit Checked(const fastnorm_recurrent& given)
      : x(shape_of(given.x, "x")), weights(shape_of(given.weights, "weights")) {
    const int gates = given.c ? 4 : 3;
    const bool fits = x.size() == 3 && x[1] > 0 && weights.size() == 2 && weights[0] > 0 &&
                      weights[0] < 1 << 24 && weights[1] == gates * weights[0] &&
                      x[2] == weights[1];
    if (!fits) {
      reject("Expected x to be [batch, steps, width] and the weights [units, width], with " +
             std::to_string(gates) + " gates. Received: " + describe(x) + " and " +
             describe(weights));
    }
    if (given.masked_output < 0 || given.masked_output > FASTNORM_MASKED_STATE)
      reject("No kind of masked output is numbered " + std::to_string(given.masked_output) + ".");
    const int64_t units = weights[0];
    state = {x[0], units};
    const void* mask = given.mask ? data(given.mask, "mask", FASTNORM_UINT8, {x[0], x[1]},
                                         "the batch and the steps")
                                  : nullptr;
    layer = {x[0],
             x[1],
             static_cast<int>(units),
             gates,
             floats(given.x, "x", x, "x"),
             floats(given.weights, "weights", weights, "the weights"),
             read_bias(given.bias, "bias"),
             read_state(given.h, "the initial state"),
             given.c ? read_state(given.c, "the initial carry") : nullptr,
             given.factors ? floats(given.factors, "factors", {gates, x[0], units}, "the gates")
                           : nullptr,
             static_cast<const uint8_t*>(mask),
             given.relu,
             given.reset_after,
             given.backwards,
             given.sequences,
             given.states,
             given.masked_output};
  }

  float* read_bias(const fastnorm_tensor* tensor, const char* name) const {
    return tensor ? floats(tensor, name, {x[2]}, "the gates") : nullptr;
  }
  float* read_state(const fastnorm_tensor* tensor, const char* name) const {
    return floats(tensor, name, state, "the batch and the units");
  }
  float* read_output(const fastnorm_tensor* tensor, const char* name) const {
    return floats(tensor, name, {x[0], layer.output_rows(), layer.units}, "the outputs and states");
  }
  float* read_trace(const fastnorm_tensor* tensor) const {
    return floats(tensor, "trace", {x[0], x[1], layer.trace_width()}, "the steps and the cell");
  }

  Shape x, weights, state;
  Recurrent layer;
};

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_recurrent_forward(const fastnorm_recurrent* layer, const fastnorm_tensor* y,
                               const fastnorm_tensor* trace, fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(layer, "layer"));
    recurrent_forward(c.layer, c.read_output(y, "y"), trace ? c.read_trace(trace) : nullptr);
  });
}

int fastnorm_recurrent_backward(const fastnorm_recurrent* layer, const fastnorm_tensor* trace,
                                const fastnorm_tensor* dy, const fastnorm_tensor* dx,
                                const fastnorm_tensor* dh, const fastnorm_tensor* dc,
                                fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(layer, "layer"));
    recurrent_backward(c.layer, c.read_trace(trace), c.read_output(dy, "dy"),
                       floats(dx, "dx", c.x, "x"), c.read_state(dh, "dh"),
                       c.layer.is_lstm() ? c.read_state(dc, "dc") : nullptr);
  });
}

int fastnorm_recurrent_weight_gradient(const fastnorm_recurrent* layer,
                                       const fastnorm_tensor* trace, const fastnorm_tensor* dx,
                                       const fastnorm_tensor* dweights,
                                       const fastnorm_tensor* dbias, fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(layer, "layer"));
    recurrent_weight_gradient(c.layer, c.read_trace(trace), floats(dx, "dx", c.x, "x"),
                              floats(dweights, "dweights", c.weights, "the weights"),
                              c.read_bias(dbias, "dbias"));
  });
}
