// The part of fastnorm.h for attention.
#include <algorithm>
#include <array>
#include <optional>

#include "attention/attention.h"
#include "core/window.h"

namespace fastnorm {
namespace {

Heads heads_of(float* data, const Shape& x, int64_t stride) {
  return {data, static_cast<int>(x[1]), static_cast<int>(x[2]), static_cast<int>(x[3]), stride};
}

Heads read_heads(const fastnorm_tensor* tensor, const char* name, const Shape& shape,
                 const char* source) {
  return heads_of(floats(tensor, name, shape, source), shape, shape[2] * shape[3]);
}

class Checked {
 public:
  explicit Checked(const fastnorm_attention& given) : q(shape_of(given.q, "q")) {
    given.k || given.v ? read_shapes(given) : split(given.split);
    y = {q[0], q[1], q[2], v[3]}, scores = {q[0], q[2], q[1], k[1]};
    if (given.noise.state) noise_.emplace(given.noise, element_count(scores));
    const auto [queries, keys, values] = read(given.q, given.k, given.v, "");
    attention = {q[0],
                 queries,
                 keys,
                 values,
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

  // Checks three tensors that are shaped as q, k and v. Errors put `prefix` before their names.
  std::array<Heads, 3> read(const fastnorm_tensor* first, const fastnorm_tensor* second,
                            const fastnorm_tensor* third, const std::string& prefix) const {
    if (joined_.empty()) {
      return {read_heads(first, (prefix + "q").c_str(), q, "q"),
              read_heads(second, (prefix + "k").c_str(), k, "k"),
              read_heads(third, (prefix + "v").c_str(), v, "v")};
    }
    float* all = floats(first, (prefix + "q").c_str(), joined_, "q");
    const auto part = [&](const Shape& x, int64_t left) {
      return heads_of(is_empty() ? nullptr : all + left, x, joined_[2]);
    };
    return {part(q, 0), part(k, q[2] * q[3]), part(v, (q[2] + k[2]) * q[3])};
  }

  bool is_empty() const { return element_count(scores) == 0; }

  Shape q, k, v, y, scores;
  Attention attention;

 private:
  void read_shapes(const fastnorm_attention& given) {
    k = shape_of(given.k, "k"), v = shape_of(given.v, "v");
    check_shapes();
  }

  void split(const int32_t (&sizes)[4]) {
    const int64_t heads = sizes[0], key_heads = sizes[1], width = sizes[2], value_width = sizes[3];
    joined_ = q;
    const bool is_small = std::max({heads, key_heads, width, value_width}) <= kLargestSize &&
                          std::min({heads, key_heads, width, value_width}) > 0;
    if (q.size() != 3 || !is_small ||
        q[2] != (heads + key_heads) * width + key_heads * value_width) {
      reject("Expected `q` to hold queries, keys and values as `split` says, " +
             describe({sizes, sizes + 4}) + ". Received: " + describe(q));
    }
    k = {q[0], q[1], key_heads, width}, v = {q[0], q[1], key_heads, value_width};
    q = {q[0], q[1], heads, width};
    check_shapes();
  }

  void check_shapes() const {
    const auto is_heads = [](const Shape& x) {
      return x.size() == 4 && x[2] > 0 && x[3] > 0 && std::max({x[1], x[2], x[3]}) <= kLargestSize;
    };
    if (!is_heads(q) || !is_heads(k) || !is_heads(v) || q[0] != k[0] || q[2] % k[2] ||
        q[3] != k[3] || !std::equal(k.begin(), k.end() - 1, v.begin())) {
      reject(
          "Expected a query, a key and a value of [batch, tokens, heads, width] that fit each "
          "other. Received: " +
          describe(q) + ", " + describe(k) + " and " + describe(v));
    }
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

  Shape joined_;  // the packed QKV tensor's shape, if there is one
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
    const auto [queries, keys, values] = c.read(dq, dk, dv, "d");
    const AttentionGradients to{queries, keys, values, nullptr};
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
