// Each task takes some samples through all their steps, so no thread waits for another. A sample's
// result doesn't depend on the others in its task.
#include "core/thread_pool.h"
#include "recurrent/recurrent.h"

namespace fastnorm {
namespace {

// Each gate's recurrent weights, packed once for all steps.
PackedBlocks pack_gates(const Recurrent& r, bool transposed) {
  return {r.units, Cut(r.width(), r.gates, 1), [&](int64_t gate) {
            const MatrixView own{r.weights + gate * r.units, r.width()};
            return transposed ? own.transposed() : own;
          }};
}

// The samples of one task, with a row for each in every buffer.
struct Block {
  Block(const Recurrent& layer, int64_t begin, int count)
      : r(layer),
        first(begin),
        rows(count),
        narrow(spread(r.units)),
        wide(spread(r.trace_width())),
        h(task_scratch(rows * (3 * narrow + 2 * wide))),
        c(h + rows * narrow),
        operand(c + rows * narrow),
        sums(operand + rows * narrow),
        spare(sums + rows * wide),
        first_shown(rows) {
    for (int i = 0; i < rows && r.masked_output == FASTNORM_MASKED_REPEATS; ++i) {
      while (first_shown[i] < r.steps && r.is_masked(place(i, first_shown[i]))) ++first_shown[i];
    }
  }

  int64_t place(int i, int64_t n) const { return r.place(first + i, n); }
  bool is_idle(int64_t n) const {
    for (int i = 0; i < rows; ++i) {
      if (!r.is_masked(place(i, n))) return false;
    }
    return true;
  }
  // Whether the output of step n is the hidden state, and not zeros.
  bool shows(int i, int64_t n) const {
    const bool repeats = r.masked_output != FASTNORM_MASKED_ZEROS && n >= first_shown[i];
    return repeats || !r.is_masked(place(i, n));
  }
  // Where y holds the output of step n, or -1 if it doesn't. The states follow the last step.
  int64_t output(int i, int64_t n) const {
    const int64_t row = n - (r.steps - r.output_steps());
    return row < 0 ? -1 : ((first + i) * r.output_rows() + row) * r.units;
  }
  // One gate's share of step n's data to prefetch, since the samples' rows lie far apart.
  Ahead ahead(int64_t n, int gate, const float* x, const float* trace) const {
    const auto share = [&](const float* all, int64_t width) {
      const int part = static_cast<int>(width / r.gates);
      if (!all || n < 0) return Region{};
      return Region{all + place(0, n) * width + int64_t{gate} * part, r.steps * width, rows, part};
    };
    return {share(x, r.width()), share(trace, r.trace_width())};
  }
  // Calls body(i, step) for each sample that is not masked.
  template <class Body>
  void for_each_cell(int64_t n, float* x, float* trace, Body body) const {
    for (int i = 0; i < rows; ++i) {
      const int64_t at = place(i, n);
      if (r.is_masked(at)) continue;
      body(i, CellStep{r.units, r.relu, r.reset_after, x + at * r.width(), sums + i * wide,
                       h + i * narrow, c + i * narrow,
                       trace ? trace + at * r.trace_width() : spare + i * wide});
    }
  }

  const Recurrent& r;
  const int64_t first;
  const int rows;
  const int64_t narrow, wide;
  float *const h, *const c, *const operand, *const sums, *const spare;
  std::vector<int64_t> first_shown;
};

template <class Body>
void for_each_block(const Recurrent& r, Body body) {
  if (r.batch == 0) return;
  const int64_t rounds = ceil_div(r.batch, 4 * kRowUnit * int64_t{thread_count()});
  const Cut blocks(r.batch, rounds * thread_count(), 1);
  parallel_for(blocks.count, [&](int64_t i) { body(Block(r, blocks.begin(i), blocks.width(i))); });
}

void forward_step(const Block& b, const PackedBlocks& gates, int64_t n, float* trace) {
  const Recurrent& r = b.r;
  const RecurrentLoops& loops = active_isa().recurrent;
  const auto each = [&](auto cell) {
    b.for_each_cell(n, r.x, trace, [&](int, const CellStep& step) { cell(step); });
  };
  for (int gate = 0; gate < r.gates; ++gate) {
    const bool resets = gate == 2 && r.resets_before(), scales = resets || r.factors;
    if (gate == 2 && !r.is_lstm()) each(loops.gru_gates);
    if (scales) {
      b.for_each_cell(n, r.x, trace, [&](int i, const CellStep& step) {
        const float* reset = resets ? step.trace + int64_t{kResetGate} * r.units : nullptr;
        multiply_rows(step.h, r.factors_of(gate, b.first + i), reset, r.units,
                      b.operand + i * b.narrow);
      });
    }
    const int64_t column = int64_t{gate} * r.units;
    gates[gate].multiply({scales ? b.operand : b.h, b.narrow}, b.rows,
                         {b.sums + column, b.wide, r.bias ? r.bias + column : nullptr},
                         b.ahead(n + 1 < r.steps ? n + 1 : -1, gate, r.x, trace));
  }
  each(r.is_lstm() ? loops.lstm : loops.gru_output);
}

void backward_step(const Block& b, const PackedBlocks& gates, int64_t n, float* trace, float* dx) {
  const Recurrent& r = b.r;
  const RecurrentLoops& loops = active_isa().recurrent;
  b.for_each_cell(n, dx, trace, [&](int, const CellStep& step) {
    (r.is_lstm() ? loops.lstm_backward : loops.gru_backward)(step);
  });
  // Last gate first: the reset gate's gradient may need that of the third product's operand.
  for (int gate = r.gates - 1; gate >= 0; --gate) {
    const bool resets = gate == 2 && r.resets_before(), scales = resets || r.factors;
    gates[gate].multiply({b.sums + int64_t{gate} * r.units, b.wide}, b.rows,
                         scales ? Result{b.operand, b.narrow} : Result{b.h, b.narrow, b.h},
                         b.ahead(n - 1, gate, dx, trace));
    if (!scales) continue;
    b.for_each_cell(n, dx, trace, [&](int i, const CellStep& step) {
      float* gradient = b.operand + i * b.narrow;
      multiply_rows(gradient, r.factors_of(gate, b.first + i), nullptr, r.units, gradient);
      resets ? loops.gru_reset_backward(step, gradient) : add_row(gradient, r.units, step.h);
    });
  }
}

}  // namespace

void recurrent_forward(const Recurrent& r, float* y, float* trace) {
  const PackedBlocks gates = pack_gates(r, false);
  for_each_block(r, [&](const Block& b) {
    copy_rows({r.h + b.first * r.units, r.units}, b.rows, r.units, b.h);
    if (r.c) copy_rows({r.c + b.first * r.units, r.units}, b.rows, r.units, b.c);
    std::fill_n(b.operand, b.rows * b.narrow, 0.f);
    for (int64_t n = 0; n < r.steps; ++n) {
      if (!b.is_idle(n)) forward_step(b, gates, n, trace);
      for (int i = 0; i < b.rows; ++i) {
        if (const int64_t at = b.place(i, n); trace && r.is_masked(at))
          std::fill_n(trace + at * r.trace_width(), r.trace_width(), 0.f);
        if (const int64_t to = b.output(i, n); to >= 0) {
          b.shows(i, n) ? std::copy_n(b.h + i * b.narrow, r.units, y + to)
                        : std::fill_n(y + to, r.units, 0.f);
        }
      }
    }
    for (int i = 0; i < b.rows && r.states; ++i) {
      float* next = std::copy_n(b.h + i * b.narrow, r.units, y + b.output(i, r.steps));
      if (r.c) std::copy_n(b.c + i * b.narrow, r.units, next);
    }
  });
}

void recurrent_backward(const Recurrent& r, float* trace, const float* dy, float* dx, float* dh,
                        float* dc) {
  const PackedBlocks gates = pack_gates(r, true);
  for_each_block(r, [&](const Block& b) {
    std::fill_n(b.h, 2 * b.rows * b.narrow, 0.f);
    if (r.states) {
      const MatrixView last{dy + b.output(0, r.steps), r.output_rows() * r.units};
      copy_rows(last, b.rows, r.units, b.h);
      if (r.c) copy_rows({last.at(0, r.units), last.row_stride}, b.rows, r.units, b.c);
    }
    for (int64_t n = r.steps - 1; n >= 0; --n) {
      for (int i = 0; i < b.rows; ++i) {
        if (const int64_t from = b.output(i, n); from >= 0 && b.shows(i, n))
          add_row(dy + from, r.units, b.h + i * b.narrow);
        if (const int64_t at = b.place(i, n); r.is_masked(at)) {
          std::fill_n(dx + at * r.width(), r.width(), 0.f);
          std::fill_n(b.sums + i * b.wide, r.width(), 0.f);
        }
      }
      if (!b.is_idle(n)) backward_step(b, gates, n, trace, dx);
    }
    for (int i = 0; i < b.rows; ++i) {
      std::copy_n(b.h + i * b.narrow, r.units, dh + (b.first + i) * r.units);
      if (r.c) std::copy_n(b.c + i * b.narrow, r.units, dc + (b.first + i) * r.units);
    }
  });
}

}  // namespace fastnorm
