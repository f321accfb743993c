// A task packs the keys and values of one head, and takes its queries a block at a time. So only
// a block's scores exist at once, and only for the range of keys that some query of it may see.
// The backward pass computes them again.
#include "attention/attention.h"

#include <cmath>

#include "attention/table.h"
#include "core/thread_pool.h"
#include "gemm/packed.h"

namespace fastnorm {
namespace {

constexpr int kBlockQueries = 48, kLeastTasks = 16;
constexpr float kNegligible = 88;  // a score this far below the largest has a weight of 0

MatrixView view(const Heads& x, int64_t sample, int64_t token, int64_t head) {
  return {x.at(sample, token, head), x.stride};
}

// Hands out buffers, which stay with the thread for its next task.
class Memory {
 public:
  float* take(int64_t size) {
    static thread_local std::vector<Scratch> buffers;
    if (taken_ == buffers.size()) buffers.emplace_back();
    return buffers[taken_++].reserve(size);
  }
  Packed pack(MatrixView b, int depth, int columns) {
    return {b, depth, columns, take(Packed::size(depth, columns))};
  }

 private:
  size_t taken_ = 0;
};

struct Block {
  int64_t sample, head;
  int first, count;  // of the queries
};

// The query blocks of one key head are dealt round-robin to `parts` tasks. That number depends on
// the shape alone, since each part has its own sums for dk and dv.
struct Tasks {
  const Attention& a;
  const Cut queries = Cut::at_most(a.q.tokens, kBlockQueries, kRowUnit);
  const int64_t group = a.q.heads / a.k.heads, key_heads = a.batch * a.k.heads;
  const int64_t parts = std::min(group * queries.count, ceil_div(kLeastTasks, key_heads));

  int64_t count() const { return key_heads * parts; }
  int64_t sample(int64_t task) const { return task / parts / a.k.heads; }
  int64_t head(int64_t task) const { return task / parts % a.k.heads; }
  MatrixView of(int64_t task, const Heads& x) const { return view(x, sample(task), 0, head(task)); }

  template <class Visit>
  void for_each_block(int64_t task, Visit visit) const {
    for (int64_t i = task % parts; i < group * queries.count; i += parts) {
      visit(Block{sample(task), head(task) * group + i % group,
                  static_cast<int>(queries.begin(i / group)), queries.width(i / group)});
    }
  }
};

// The softmax of one block's scores, before the division by each row's sum.
class Scores {
 public:
  Scores(const Attention& a, MatrixView keys, Memory& memory)
      : stride(spread(a.k.tokens)),
        data(memory.take(kBlockQueries * stride)),
        a_(a),
        keys_(memory.pack(keys.transposed(), a.k.width, a.k.tokens)),
        queries_(memory.take(kBlockQueries * spread(a.q.width))),
        spare_(memory.take(stride + Noise::kSlack)),
        seen_(a.causal || !a.masks.empty()
                  ? reinterpret_cast<uint8_t*>(memory.take((kBlockQueries + 1) * stride / 4))
                  : nullptr) {}

  const int64_t stride;
  float* const data;
  Range range{};  // of the keys that `data` has columns for
  float inverse_sums[kBlockQueries];

  void compute(const Block& block) {
    block_ = block;
    copy_rows(view(a_.q, block.sample, block.first, block.head), block.count, a_.q.width, queries_);
    const Range all{0, a_.k.tokens};
    if (!exponentiate(seen_ ? apply_masks() : all)) exponentiate(all);
  }

  MatrixView queries() const { return {queries_, spread(a_.q.width)}; }
  MatrixView weights() const { return {data, stride}; }
  // The index of row i's first score in the whole [batch, heads, queries, keys] tensor.
  int64_t index(int i) const {
    const int64_t head = block_.sample * a_.q.heads + block_.head;
    return (head * a_.q.tokens + block_.first + i) * a_.k.tokens;
  }

  ScoreRow row(int i) const {
    const uint8_t* seen = seen_ ? seen_ + i * stride + range.begin : nullptr;
    return {data + i * stride, range.size(), nullptr, seen,
            nullptr,           a_.scale,     a_.fill, a_.zeroes_unseen};
  }
  ScoreRow row_with_dropout(int i) const {
    ScoreRow found = row(i);
    if (a_.noise) found.factors = a_.noise->factors(index(i) + range.begin, range.size(), spare_);
    return found;
  }

 private:
  // Fills `seen_`, and returns a range that holds every key that some query of the block sees.
  Range apply_masks() {
    const int keys = a_.k.tokens;
    uint8_t* const by_any = seen_ + kBlockQueries * stride;
    std::fill_n(by_any, keys, 0);
    for (int i = 0; i < block_.count; ++i) {
      uint8_t* const seen = seen_ + i * stride;
      const int end = a_.causal ? std::min(keys, block_.first + i + 1) : keys;
      std::fill(std::fill_n(seen, end, 1), seen + keys, 0);
      for (const OverScores<uint8_t>& mask : a_.masks) {
        const uint8_t* own = mask.row(block_.sample, block_.head, block_.first + i);
        if (!mask.strides[3] && !*own) std::fill_n(seen, end, 0);
        for (int j = 0, count = mask.strides[3] ? end : 0; j < count; ++j) seen[j] &= own[j] != 0;
      }
      for (int j = 0; j < end; ++j) by_any[j] |= seen[j];
    }
    Range found{0, keys};
    while (found.end > 1 && !by_any[found.end - 1]) --found.end;
    while (found.begin + 1 < found.end && !by_any[found.begin]) ++found.begin;
    return {found.begin / Packed::kUnit * Packed::kUnit, found.end};
  }

  // Exponentiates the scores of `keys`. False if other keys count too, as when a query sees none.
  bool exponentiate(Range keys) {
    const SoftmaxLoops& loops = active_isa().softmax;
    const bool is_whole = keys.size() == a_.k.tokens || a_.zeroes_unseen;
    range = keys;
    keys_.multiply(queries(), block_.count, {0, a_.k.width}, range, {data, stride});
    for (int i = 0; i < block_.count; ++i) {
      ScoreRow own = row(i);
      if (a_.bias.data) {
        const float* bias = a_.bias.row(block_.sample, block_.head, block_.first + i);
        if (!a_.bias.strides[3]) std::fill_n(spare_, range.size(), *bias);
        own.bias = a_.bias.strides[3] ? bias + range.begin : spare_;
      }
      const float largest = loops.prepare(own);
      if (!is_whole && !(largest - a_.fill > kNegligible)) return false;
      const bool is_empty = a_.zeroes_unseen && largest == -INFINITY;
      const float sum = loops.exponentiate(own, is_empty ? 0 : largest);
      inverse_sums[i] = is_empty ? sum : 1 / sum;
    }
    return true;
  }

  const Attention& a_;
  const Packed keys_;
  float *const queries_, *const spare_;
  uint8_t* const seen_;
  Block block_{};
};

// One task's share of the backward pass. `sums` has a row for each key: its dk, and then its dv.
void differentiate(const Tasks& tasks, int64_t task, const Heads& dy, const AttentionGradients& to,
                   Memory& memory, Result sums) {
  const Attention& a = tasks.a;
  const int keys = a.k.tokens, width = a.k.width, value_width = a.v.width;
  Scores scores(a, tasks.of(task, a.k), memory);
  const Packed values = memory.pack(tasks.of(task, a.v).transposed(), value_width, keys);
  const Packed key_rows = memory.pack(tasks.of(task, a.k), keys, width);
  float* const gradients = memory.take(kBlockQueries * scores.stride);
  float* const dy_rows = memory.take(kBlockQueries * spread(value_width));
  float* const panels = memory.take(Packed::size(kBlockQueries, std::max(width, value_width)));
  std::fill_n(sums.out, keys * sums.stride, 0.f);
  tasks.for_each_block(task, [&](const Block& b) {
    scores.compute(b);
    const Range range = scores.range;
    const MatrixView dscores{gradients, scores.stride};
    const MatrixView upstream =
        copy_rows(view(dy, b.sample, b.first, b.head), b.count, value_width, dy_rows);
    values.multiply(upstream, b.count, {0, value_width}, range, {gradients, scores.stride});
    for (int i = 0; i < b.count; ++i) {
      active_isa().softmax.backward(scores.row_with_dropout(i), scores.inverse_sums[i],
                                    to.dscores ? 1 : a.scale, gradients + i * scores.stride);
      if (!to.dscores) continue;
      std::fill_n(to.dscores + scores.index(i), keys, 0.f);
      std::copy_n(dscores.at(i, 0), range.size(), to.dscores + scores.index(i) + range.begin);
    }
    if (to.dscores) return;
    key_rows.multiply(dscores, b.count, range, {0, width},
                      {to.dq.at(b.sample, b.first, b.head), to.dq.stride});
    float *const dk = sums.out + range.begin * sums.stride, *const dv = dk + width;
    Packed(scores.queries(), b.count, width, panels)
        .multiply(dscores.transposed(), range.size(), {dk, sums.stride, dk});
    Packed(upstream, b.count, value_width, panels)
        .multiply(scores.weights().transposed(), range.size(), {dv, sums.stride, dv});
  });
}

}  // namespace

void attention_forward(const Attention& a, const Heads& y) {
  const Tasks tasks{a};
  parallel_for(tasks.count(), [&](int64_t task) {
    Memory memory;
    Scores scores(a, tasks.of(task, a.k), memory);
    const Packed values = memory.pack(tasks.of(task, a.v), a.v.tokens, a.v.width);
    tasks.for_each_block(task, [&](const Block& b) {
      scores.compute(b);
      for (int i = 0; i < b.count; ++i)
        active_isa().softmax.normalize(scores.row_with_dropout(i), scores.inverse_sums[i]);
      values.multiply(scores.weights(), b.count, scores.range, {0, a.v.width},
                      {y.at(b.sample, b.first, b.head), y.stride});
    });
  });
}

void attention_backward(const Attention& a, const Heads& dy, const AttentionGradients& to) {
  const Tasks tasks{a};
  const int64_t stride = spread(a.k.width + a.v.width), size = a.k.tokens * stride;
  const auto merge = [&](int64_t task, float* sums) {
    for (int64_t part = 1; part < tasks.parts; ++part) {
      for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * size + i];
    }
    for (int key = 0; key < a.k.tokens && !to.dscores; ++key, sums += stride) {
      std::copy_n(sums, a.k.width, to.dk.at(tasks.sample(task), key, tasks.head(task)));
      std::copy_n(sums + a.k.width, a.v.width, to.dv.at(tasks.sample(task), key, tasks.head(task)));
    }
  };
  const bool is_alone = tasks.parts == 1;
  const Scratch shared(is_alone ? 0 : tasks.count() * size);
  parallel_for(tasks.count(), [&](int64_t task) {
    Memory memory;
    float* const sums = is_alone ? memory.take(size) : shared.data() + task * size;
    differentiate(tasks, task, dy, to, memory, {sums, stride});
    if (is_alone) merge(task, sums);
  });
  parallel_for(is_alone ? 0 : tasks.key_heads, [&](int64_t head) {
    merge(head * tasks.parts, shared.data() + head * tasks.parts * size);
  });
}

}  // namespace fastnorm
