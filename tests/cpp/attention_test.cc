// Attention and its gradients against the formula in double.
#include "filled.h"
#include "shaped.h"

namespace fastnorm::testing {
namespace {

enum {
  kCausal = 1,
  kPadding = 2,
  kHoles = 4,
  kBias = 8,
  kDropout = 16,
  kZeroes = 32,
  kMildFill = 64
};

struct Case {
  int64_t batch, queries, keys, heads, key_heads, width, value_width;
  int kind;

  Shaped<> q = random_tensor({batch, queries, heads, width}, 1);
  Shaped<> k = random_tensor({batch, keys, key_heads, width}, 2);
  Shaped<> v = random_tensor({batch, keys, key_heads, value_width}, 3);
  Shaped<> dy = random_tensor({batch, queries, heads, value_width}, 4);
  Shaped<> bias = kind & kBias ? random_tensor({heads, 1, keys}, 5) : Shaped<>{};
  // Padding hides the first third of the keys and the last few. Holes hide all from some queries.
  Shaped<uint8_t> padding = bytes(kPadding, {batch, 1, 1, keys}, [&](int64_t i) {
    return i % keys >= keys / 3 && i % keys < keys - i / keys;
  });
  Shaped<uint8_t> holes =
      bytes(kHoles, {queries, keys}, [&](int64_t i) { return i / keys % 50 == 3 ? 0 : i * i % 7; });
  Shaped<uint8_t> bits = bytes(kDropout, {(batch * heads * queries * keys + 7) / 8},
                               [](int64_t i) { return i * 73 + i / 5; });
  float scale = 0.7f, fill = kind & kMildFill && !(kind & kZeroes) ? -2 : -1e9f;

  template <class Value>
  Shaped<uint8_t> bytes(int wanted, const Shape& sizes, Value value) const {
    Shaped<uint8_t> made{kind & wanted ? sizes : Shape{}, {}, FASTNORM_UINT8};
    for (int64_t i = 0; i < element_count(sizes); ++i)
      made.values.push_back(static_cast<uint8_t>(value(i)));
    return made;
  }

  fastnorm_attention operands() {
    return {q.get(),
            k.get(),
            v.get(),
            {},
            bias.get(),
            {padding.get(), nullptr, holes.get()},
            {bits.get(), "bits", 0.5, 0.5},
            scale,
            fill,
            bool(kind & kCausal),
            bool(kind & kZeroes)};
  }

  bool is_seen(int64_t b, int64_t t, int64_t s) const {
    return !(kind & kCausal && s > t) && !(kind & kPadding && !padding.values[b * keys + s]) &&
           !(kind & kHoles && !holes.values[t * keys + s]);
  }
};

struct Exactly {
  std::vector<double> y, dq, dk, dv, dscores;

  explicit Exactly(const Case& c)
      : y(c.dy.values.size()), dq(c.q.values.size()), dk(c.k.values.size()), dv(c.v.values.size()) {
    for (int64_t row = 0; row < c.batch * c.heads * c.queries; ++row) add_row(c, row);
  }

  void add_row(const Case& c, int64_t row) {
    const int64_t t = row % c.queries, h = row / c.queries % c.heads, b = row / c.queries / c.heads;
    const int64_t query = (b * c.queries + t) * c.heads + h, d = c.width, e = c.value_width;
    const auto key = [&](int64_t s) {
      return (b * c.keys + s) * c.key_heads + h / (c.heads / c.key_heads);
    };
    std::vector<double> p(c.keys), g(c.keys);
    for (int64_t s = 0; s < c.keys; ++s) {
      for (int i = 0; i < d; ++i)
        p[s] += double{c.q.values[query * d + i]} * c.k.values[key(s) * d + i];
      p[s] = !c.is_seen(b, t, s)
                 ? c.fill
                 : p[s] * c.scale + (c.kind & kBias ? c.bias.values[h * c.keys + s] : 0);
    }
    double largest = -HUGE_VAL, sum = 0, mean = 0;
    for (const double score : p) largest = std::max(largest, score);
    for (double& score : p) sum += score = std::exp(score - largest);
    for (int64_t s = 0; s < c.keys; ++s) {
      const int64_t index = row * c.keys + s;
      double factor = c.kind & kDropout ? 2 * (c.bits.values[index / 8] >> index % 8 & 1) : 1;
      factor *= !(c.kind & kZeroes) || c.is_seen(b, t, s), p[s] /= sum;
      for (int i = 0; i < e; ++i) {
        y[query * e + i] += p[s] * factor * c.v.values[key(s) * e + i];
        dv[key(s) * e + i] += p[s] * factor * c.dy.values[query * e + i];
        g[s] += factor * c.dy.values[query * e + i] * c.v.values[key(s) * e + i];
      }
      mean += p[s] * g[s];
    }
    for (int64_t s = 0; s < c.keys; ++s) {
      dscores.push_back(c.is_seen(b, t, s) * p[s] * (g[s] - mean));
      for (int i = 0; i < d; ++i) {
        dq[query * d + i] += dscores.back() * c.scale * c.k.values[key(s) * d + i];
        dk[key(s) * d + i] += dscores.back() * c.scale * c.q.values[query * d + i];
      }
    }
  }
};

// Returns all that was written.
Floats check(Case c) {
  const Context context(
      describe({c.batch, c.queries, c.keys, c.heads, c.key_heads, c.width, c.value_width, c.kind}));
  const fastnorm_attention a = c.operands();
  Shaped<> y = unwritten(c.dy.sizes), dq = unwritten(c.q.sizes), dk = unwritten(c.k.sizes);
  Shaped<> dv = unwritten(c.v.sizes), dscores = unwritten({c.batch, c.heads, c.queries, c.keys});
  CHECK(!fastnorm_attention_forward(&a, y.get(), nullptr));
  CHECK(!fastnorm_attention_backward(&a, c.dy.get(), dq.get(), dk.get(), dv.get(), nullptr));
  CHECK(!fastnorm_attention_score_gradient(&a, c.dy.get(), dscores.get(), nullptr));
  const Exactly exact(c);
  Floats all;
  for (const auto& [found, truth] : {std::pair{&y, &exact.y},
                                     {&dq, &exact.dq},
                                     {&dk, &exact.dk},
                                     {&dv, &exact.dv},
                                     {&dscores, &exact.dscores}}) {
    check_close(found->values, *truth, 32);
    append(all, found->values);
  }
  return all;
}

ISA_TEST(attention_on_every_tail_with_each_kind_of_mask) {
  for (int trial = 0; trial < 48; ++trial) {
    const int64_t key_heads = 1 + trial % 2, heads = key_heads * (1 + trial % 3 / 2);
    check({1 + trial % 5 / 4, 1 + trial * 7 % 59, 2 + trial * 5 % 101, heads, key_heads,
           1 + trial % 35, 1 + trial * 3 % 37, trial * 43 % 128});
  }
  check({1, 5, 9, 1, 1, 300, 270, 0});
}

ISA_TEST(attention_with_nothing_to_attend_to_gives_zeros) {
  check({0, 3, 4, 2, 1, 3, 3, 0}), check({2, 0, 4, 2, 1, 3, 3, 0}), check({2, 3, 0, 2, 1, 3, 3, 0});
}

ISA_TEST(attention_has_the_same_bits_on_any_thread_count) {
  for (const Case& c :
       {Case{1, 110, 300, 2, 1, 5, 4, kPadding | kDropout}, Case{9, 50, 50, 2, 2, 3, 3, kCausal}}) {
    set_thread_count(1);
    const Floats alone = check(c);
    set_thread_count(5);
    CHECK(same_bits(alone, check(c)));
  }
}

ISA_TEST(attention_reads_queries_keys_and_values_side_by_side) {
  Case c{2, 19, 19, 4, 2, 3, 5, kCausal};
  const auto joined = [&](const float* q, const float* k, const float* v) {
    Shaped<> all{{2, 19, 28}, {}};
    for (int token = 0; token < 2 * 19; ++token) {
      for (const auto& [from, size] : {std::pair{q, 12}, {k, 6}, {v, 10}})
        all.values.insert(all.values.end(), from + token * size, from + (token + 1) * size);
    }
    return all;
  };
  const Floats apart = check(c);
  Shaped<> x = joined(c.q.values.data(), c.k.values.data(), c.v.values.data());
  Shaped<> y = unwritten(c.dy.sizes), dx = unwritten(x.sizes);
  fastnorm_attention a{x.get(), nullptr, nullptr, {4, 2, 3, 5}, nullptr, {},
                       {},      c.scale, c.fill,  true,         false};
  CHECK(!fastnorm_attention_forward(&a, y.get(), nullptr));
  CHECK(!fastnorm_attention_backward(&a, c.dy.get(), dx.get(), nullptr, nullptr, nullptr));
  CHECK(std::equal(y.values.begin(), y.values.end(), apart.begin()));
  const float *dq = apart.data() + y.values.size(), *dk = dq + c.q.values.size();
  CHECK(same_bits(dx.values, joined(dq, dk, dk + c.k.values.size()).values));
  a.split[3] = 6;
  check_rejected([&](auto* e) { return fastnorm_attention_forward(&a, y.get(), e); },
                 "(2, 19, 28)");
}

TEST(attention_names_the_shapes_that_do_not_fit) {
  const auto rejects = [](const char* words, auto spoil) {
    Case c{2, 3, 4, 4, 2, 3, 3, kHoles | kBias | kDropout};
    Shaped<> y = unwritten(c.dy.sizes);
    spoil(c);
    const fastnorm_attention a = c.operands();
    check_rejected([&](auto* e) { return fastnorm_attention_forward(&a, y.get(), e); }, words);
  };
  rejects("(2, 4, 3, 2)", [](Case& c) { c.k.sizes = c.v.sizes = {2, 4, 3, 2}; });
  rejects("(1, 4, 2, 3)", [](Case& c) { c.v.sizes[0] = 1; });
  rejects("(2, 3, 12)", [](Case& c) { c.q.sizes = {2, 3, 12}; });
  rejects("(2, 4, 3, 4). Received: (4, 3)", [](Case& c) { c.holes.sizes = {4, 3}; });
  rejects("`bias`", [](Case& c) { c.bias.sizes = {1, 1, 4, 1, 4}; });
  rejects("`noise`", [](Case& c) { c.bits.sizes[0] -= 1; });
}

}  // namespace
}  // namespace fastnorm::testing
