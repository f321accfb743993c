// The part of fastnorm.h for attention.
#include <algorithm>
#include <optional>

#include "attention/attention.h"
#include "core/window.h"

namespace fastnorm {
namespace {

Heads read_heads(const fastnorm_tensor* tensor, const char* name, const Shape& shape,
                 const char* source) {
  return {floats(tensor, name, shape, source), static_cast<int>(shape[1]),
          static_cast<int>(shape[2]), static_cast<int>(shape[3]), shape[2] * shape[3]};
}

class Checked {
 public:
  explicit Checked(const fastnorm_attention& given)
      : q(shape_of(given.q, "q")), k(shape_of(given.k, "k")), v(shape_of(given.v, "v")) {
    if (!is_heads(q) || !is_heads(k) || !is_heads(v) || q[0] != k[0] || q[2] % k[2] ||
        q[3] != k[3] || !std::equal(k.begin(), k.end() - 1, v.begin())) {
      reject(
          "Expected a query, a key and a value of [batch, tokens, heads, width] that fit each "
          "other. Received: " +
          describe(q) + ", " + describe(k) + " and " + describe(v));
    }
    y = {q[0], q[1], q[2], v[3]}, scores = {q[0], q[2], q[1], k[1]};
    if (given.noise.state) noise_.emplace(given.noise, element_count(scores));
    attention = {q[0],
                 read_heads(given.q, "q", q, "q"),
                 read_heads(given.k, "k", k, "k"),
                 read_heads(given.v, "v", v, "v"),
                 {},
                 {},
                 noise_ ? &*noise_ : nullptr,
                 given.scale,
                 given.fill,
                 given.causal,
                 given.zeroes_unseen};
    if (given.bias) attention.bias = over_scores<float>(given.bias, "bias", FASTNORM_FLOAT32);
    for (const fastnorm_tensor* mask : given.masks) {
      if (mask) attention.masks.push_back(over_scores<uint8_t>(mask, "mask", FASTNORM_UINT8));
    }
  }

  bool is_empty() const { return element_count(scores) == 0; }

  Shape q, k, v, y, scores;
  Attention attention;

 private:
  static bool is_heads(const Shape& x) {
    return x.size() == 4 && x[2] > 0 && x[3] > 0 && std::max({x[1], x[2], x[3]}) <= kLargestSize;
  }

  template <class T>
  OverScores<T> over_scores(const fastnorm_tensor* tensor, const char* name, int dtype) const {
    const Shape shape = shape_of(tensor, name);
    OverScores<T> found{static_cast<const T*>(data(tensor, name, dtype, shape, name))};
    int64_t stride = 1;
    for (int own = static_cast<int>(shape.size()) - 1, axis = 3; own >= 0; --own, --axis) {
      if (axis < 0 || (shape[own] != 1 && shape[own] != scores[axis])) {
        reject(std::string("Expected `") + name + "` to broadcast to the attention scores, " +
               describe(scores) + ". Received: " + describe(shape));
      }
      found.strides[axis] = shape[own] == 1 ? 0 : stride;
      stride *= shape[own];
    }
    return found;
  }

  std::optional<Noise> noise_;
};

void clear(const Heads& x, int64_t batch) {
  if (x.data) std::fill(x.data, x.at(batch, 0, 0), 0.f);
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_attention_forward(const fastnorm_attention* attention, const fastnorm_tensor* y,
                               fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(attention, "attention"));
    const Heads out = read_heads(y, "y", c.y, "q with v's width");
    c.is_empty() ? clear(out, c.q[0]) : attention_forward(c.attention, out);
  });
}

int fastnorm_attention_backward(const fastnorm_attention* attention, const fastnorm_tensor* dy,
                                const fastnorm_tensor* dq, const fastnorm_tensor* dk,
                                const fastnorm_tensor* dv, fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(attention, "attention"));
    const Heads upstream = read_heads(dy, "dy", c.y, "q with v's width");
    const AttentionGradients to{read_heads(dq, "dq", c.q, "q"), read_heads(dk, "dk", c.k, "k"),
                                read_heads(dv, "dv", c.v, "v"), nullptr};
    if (!c.is_empty()) return attention_backward(c.attention, upstream, to);
    for (const Heads& each : {to.dq, to.dk, to.dv}) clear(each, c.q[0]);
  });
}

int fastnorm_attention_score_gradient(const fastnorm_attention* attention,
                                      const fastnorm_tensor* dy, const fastnorm_tensor* dscores,
                                      fastnorm_error* error) {
  return guarded(error, [&] {
    const Checked c(given(attention, "attention"));
    const Heads upstream = read_heads(dy, "dy", c.y, "q with v's width");
    float* out = floats(dscores, "dscores", c.scores, "the scores");
    if (!c.is_empty()) attention_backward(c.attention, upstream, {{}, {}, {}, out});
  });
}
