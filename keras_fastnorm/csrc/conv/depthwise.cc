// Each of the three is one pass over memory. Padding is never made: pixels at an edge just have
// fewer taps.
#include "conv/depthwise.h"

#include <algorithm>
#include <vector>

#include "conv/table.h"
#include "core/thread_pool.h"

namespace fastnorm {
namespace {

// Along one axis: `count` targets, a fixed step apart, that use the same kernel positions.
struct Span {
  int first, count;
  std::vector<int> positions, sources;  // the latter are the first target's
};

struct Axis {
  int targets, sources, target_step, source_step;
  std::vector<Span> singles;  // one for each target

  // Transposed, the targets are the convolution's inputs.
  Axis(const Window& w, bool transposed)
      : targets(transposed ? w.inputs : w.outputs),
        sources(transposed ? w.outputs : w.inputs),
        target_step(transposed ? w.stride : 1),
        source_step(transposed ? 1 : w.stride) {
    for (int target = 0; target < targets; ++target) {
      Span& span = singles.emplace_back(Span{target, 1, {}, {}});
      for (int k = 0; k < w.kernel; ++k) {
        const int64_t at =
            transposed ? int64_t{target} + w.before - k : int64_t{target} * w.stride - w.before + k;
        if (at < 0 || at % target_step != 0 || at / target_step >= sources) continue;
        span.positions.push_back(k);
        span.sources.push_back(static_cast<int>(at / target_step));
      }
    }
  }

  std::vector<Span> spans() const {
    std::vector<Span> merged;
    for (int phase = 0; phase < std::min(target_step, targets); ++phase) {
      for (int64_t target = phase; target < targets; target += target_step) {
        if (target != phase && merged.back().positions == singles[target].positions) {
          ++merged.back().count;
        } else {
          merged.push_back(singles[target]);
        }
      }
    }
    return merged;
  }
};

// Cuts the target's rows into tasks, by the shape alone, and each row into strips.
class Strips {
 public:
  Strips(const Depthwise& conv, bool transposed)
      : conv_(conv),
        rows_(conv.rows, transposed),
        columns_(conv.columns, transposed),
        spans_(columns_.spans()),
        total_rows_(conv.images * rows_.targets),
        task_rows_(std::max(kTaskPixels / std::max(columns_.targets, 1), total_rows_ / kMaxTasks) +
                   1) {}

  int64_t tasks() const { return (total_rows_ + task_rows_ - 1) / task_rows_; }

  // Calls visit(strip, offset of its first target, task).
  template <class Visit>
  void run(Visit visit) const {
    const int64_t channels = conv_.channels;
    parallel_for(tasks(), [&](int64_t task) {
      std::vector<Tap> taps;
      const int64_t end = std::min((task + 1) * task_rows_, total_rows_);
      for (int64_t row = task * task_rows_; row < end; ++row) {
        for (const Span& span : spans_) {
          find_taps(row, span, &taps);
          const Strip strip{taps.data(),
                            static_cast<int>(taps.size()),
                            span.count,
                            conv_.channels,
                            columns_.source_step,
                            columns_.target_step,
                            columns_.source_step * channels,
                            columns_.target_step * channels};
          visit(strip, (row * columns_.targets + span.first) * channels, task);
        }
      }
    });
  }

 private:
  static constexpr int64_t kTaskPixels = 96, kMaxTasks = 128;

  void find_taps(int64_t row, const Span& across, std::vector<Tap>* taps) const {
    const Span& down = rows_.singles[row % rows_.targets];
    const int64_t top = row / rows_.targets * rows_.sources, channels = conv_.channels;
    taps->clear();
    for (size_t i = 0; i < down.positions.size(); ++i) {
      const int64_t source = (top + down.sources[i]) * columns_.sources;
      const int64_t weight = int64_t{down.positions[i]} * conv_.columns.kernel;
      for (size_t j = 0; j < across.positions.size(); ++j) {
        taps->push_back(
            {(source + across.sources[j]) * channels, (weight + across.positions[j]) * channels});
      }
    }
  }

  const Depthwise& conv_;
  const Axis rows_, columns_;
  const std::vector<Span> spans_;
  const int64_t total_rows_, task_rows_;
};

void convolve(const Strips& strips, const float* source, const float* weights, float* target) {
  const auto kernel = active_isa().conv.weigh_taps;
  strips.run([&](const Strip& strip, int64_t offset, int64_t) {
    kernel(strip, source, weights, target + offset);
  });
}

}  // namespace

void depthwise_forward(const Depthwise& conv, const float* x, const float* weights, float* y) {
  convolve(Strips(conv, false), x, weights, y);
}

void depthwise_input_gradient(const Depthwise& conv, const float* dy, const float* weights,
                              float* dx) {
  convolve(Strips(conv, true), dy, weights, dx);
}

// Each task has sums of its own. They are merged in order, whatever the number of threads.
void depthwise_weight_gradient(const Depthwise& conv, const float* x, const float* dy,
                               float* dweights) {
  const Strips strips(conv, false);
  const int64_t size = int64_t{conv.rows.kernel} * conv.columns.kernel * conv.channels;
  std::vector<float> partial(strips.tasks() * size);
  const auto kernel = active_isa().conv.correlate_taps;
  strips.run([&](const Strip& strip, int64_t offset, int64_t task) {
    kernel(strip, x, dy + offset, partial.data() + task * size);
  });
  std::vector<double> total(size);
  for (int64_t task = 0; task < strips.tasks(); ++task) {
    for (int64_t i = 0; i < size; ++i) total[i] += partial[task * size + i];
  }
  std::transform(total.begin(), total.end(), dweights,
                 [](double sum) { return static_cast<float>(sum); });
}

}  // namespace fastnorm
