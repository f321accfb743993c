// The output and both gradients each take one pass over memory. Padding is never materialized:
// pixels at an edge just have fewer taps.
#include "conv/depthwise.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "conv/table.h"
#include "core/thread_pool.h"

namespace fastnorm::depthwise {
namespace {

// Along one axis: `count` targets, a fixed step apart, that use the same kernel positions.
struct Span {
  int first, count;
  std::vector<int> positions, sources;  // `sources` are those that the first target reads
};

struct Axis {
  Window window;
  bool transposed;  // if so, the targets are the convolution's inputs
  int targets, sources, target_step, source_step;

  Axis(const Window& w, bool is_transposed)
      : window(w),
        transposed(is_transposed),
        targets(transposed ? w.inputs : w.outputs),
        sources(transposed ? w.outputs : w.inputs),
        target_step(transposed ? w.stride : 1),
        source_step(transposed ? 1 : w.stride) {}

  // Fills `span` for this one target, reusing its memory.
  void find(int target, Span& span) const {
    span.first = target, span.count = 1;
    span.positions.clear(), span.sources.clear();
    for (int k = 0; k < window.kernel; ++k) {
      const int64_t at = transposed ? window.output(target, k) : window.input(target, k);
      if (at < 0 || at >= sources) continue;
      span.positions.push_back(k);
      span.sources.push_back(static_cast<int>(at));
    }
  }

  std::vector<Span> spans() const {
    std::vector<Span> merged;
    Span single;
    for (int phase = 0; phase < std::min(target_step, targets); ++phase) {
      for (int64_t target = phase; target < targets; target += target_step) {
        find(static_cast<int>(target), single);
        if (target != phase && merged.back().positions == single.positions) {
          ++merged.back().count;
        } else {
          merged.push_back(single);
        }
      }
    }
    return merged;
  }
};

// Cuts the target's rows into tasks, by the shape alone, and each row into strips.
class Strips {
 public:
  Strips(const Conv& conv, const Source& source, bool transposed)
      : conv_(conv),
        source_(source),
        rows_(conv.rows, transposed),
        columns_(conv.columns, transposed),
        spans_(columns_.spans()),
        tasks_(Cut::at_most(conv.images * rows_.targets, task_rows(), 1)) {}

  int64_t tasks() const { return tasks_.count; }
  int width() const { return columns_.targets; }

  // Calls visit(strip, its sources, offset of its first target, task), and after each row
  // finish(offset of its first target, task).
  template <class Visit, class Finish>
  void run(Visit visit, Finish finish) const {
    const int64_t channels = source_.channels();
    parallel_for(tasks(), [&](int64_t task) {
      Lines lines(source_, columns_.sources, conv_.rows.kernel);
      std::vector<Tap> taps;
      Span down;
      for (int64_t row = tasks_.begin(task); row < tasks_.end(task); ++row) {
        rows_.find(static_cast<int>(row % rows_.targets), down);
        for (const Span& span : spans_) {
          const float* unread = find_taps(row, down, span, &lines, &taps);
          const Strip strip{taps.data(),
                            static_cast<int>(taps.size()),
                            span.count,
                            static_cast<int>(channels),
                            columns_.source_step,
                            columns_.target_step,
                            columns_.source_step * channels,
                            columns_.target_step * channels,
                            unread};
          visit(strip, lines.data(), (row * width() + span.first) * channels, task);
        }
        finish(row * width() * channels, task);
      }
    });
  }

 private:
  int64_t task_rows() const {
    constexpr int64_t kTaskPixels = 96, kTaskElements = 1 << 13, kMaxTasks = 128;
    const int64_t rows = conv_.images * rows_.targets;
    // Whole images, where they are small and many: tasks then share no line.
    if (rows_.targets <= 28 && conv_.images >= 8) {
      return round_up(ceil_div(rows, kMaxTasks), rows_.targets);
    }
    const int64_t row = int64_t{width()} * source_.channels();
    return std::max(std::min(kTaskPixels / width(), kTaskElements / row), rows / kMaxTasks) + 1;
  }

  // Fills `taps` for one strip, and returns the source address that is worth prefetching.
  const float* find_taps(int64_t row, const Span& down, const Span& across, Lines* lines,
                         std::vector<Tap>* taps) const {
    const int64_t top = row / rows_.targets * rows_.sources, channels = source_.channels();
    taps->clear();
    for (size_t i = 0; i < down.positions.size(); ++i) {
      const int slot = down.sources[i] / conv_.rows.dilation % conv_.rows.kernel;
      const int64_t line = lines->offset(top + down.sources[i], slot);
      const int64_t weight = int64_t{down.positions[i]} * conv_.columns.kernel;
      for (size_t j = 0; j < across.positions.size(); ++j) {
        taps->push_back(
            {line + across.sources[j] * channels, (weight + across.positions[j]) * channels});
      }
    }
    if (taps->empty()) return source_.x();
    // The last line has been read already if there is a prologue.
    const int64_t last = top + std::max(down.sources.front(), down.sources.back());
    const int64_t line = std::min(last + !source_.is_plain(), conv_.images * rows_.sources - 1);
    return source_.x(line * columns_.sources + across.sources.back());
  }

  const Conv& conv_;
  const Source& source_;
  const Axis rows_, columns_;
  const std::vector<Span> spans_;
  const Cut tasks_;
};

void convolve(const Conv& conv, const Source& source, bool transposed, const float* weights,
              Sink& sink) {
  const auto kernel = active_isa().conv.weigh_taps;
  const Strips strips(conv, source, transposed);
  const int channels = static_cast<int>(source.channels());
  sink.open(strips.tasks());
  const bool clamps = static_cast<bool>(sink.clamp(sink.y()));
  strips.run(
      [&](const Strip& strip, const float* sources, int64_t offset, int64_t) {
        kernel(strip, sources, weights, sink.clamp(sink.y() + offset), sink.y() + offset);
      },
      [&](int64_t offset, int64_t task) {
        if (!clamps) sink.finish(sink.y() + offset, channels, strips.width(), channels, task);
      });
}

// With a depth multiplier, repeats each channel of x once for each of its filters.
template <class Body>
void with_a_channel_for_each_filter(const Conv& conv, const Source& x, Body body) {
  if (conv.filters == 1) return body(x);
  const Scratch wide(conv.input_pixels() * conv.all_filters());
  const Cut tasks = Cut::at_most(conv.input_pixels(), ceil_div(1 << 14, conv.groups), 1);
  parallel_for(tasks.count, [&](int64_t i) {
    const int64_t count = tasks.width(i) * x.channels();
    const float* from = x.view(tasks.begin(i), tasks.width(i), task_scratch(count));
    float* to = wide.data() + tasks.begin(i) * conv.all_filters();
    for (int64_t j = 0; j < count; ++j) to = std::fill_n(to, conv.filters, from[j]);
  });
  body(Source(wide.data(), conv.all_filters()));
}

}  // namespace

void forward(const Conv& conv, const Source& x, const float* weights, Sink& y) {
  with_a_channel_for_each_filter(
      conv, x, [&](const Source& wide) { convolve(conv, wide, false, weights, y); });
}

void input_gradient(const Conv& conv, const Source& dy, const float* weights, Sink& dx) {
  if (conv.filters == 1) return convolve(conv, dy, true, weights, dx);
  const Scratch wide(conv.input_pixels() * conv.all_filters());
  Sink copies(wide.data(), conv.all_filters());
  convolve(conv, dy, true, weights, copies);
  const Cut tasks = Cut::at_most(conv.input_pixels(), ceil_div(1 << 14, conv.groups), 1);
  dx.open(tasks.count);
  parallel_for(tasks.count, [&](int64_t i) {
    for (int64_t j = tasks.begin(i) * conv.groups; j < tasks.end(i) * conv.groups; ++j) {
      const float* from = wide.data() + j * conv.filters;
      dx.y()[j] = std::accumulate(from, from + conv.filters, 0.f);
    }
    dx.finish(dx.y() + tasks.begin(i) * conv.groups, conv.groups, tasks.width(i), conv.groups, i);
  });
}

// Each task has sums of its own. They are merged in order, whatever the number of threads.
bool weight_gradient(const Conv& conv, const Source& x, const float* dy, float* dweights) {
  with_a_channel_for_each_filter(conv, x, [&](const Source& wide) {
    const Strips strips(conv, wide, false);
    const int64_t size = conv.taps() * conv.all_filters();
    std::vector<float> partial(strips.tasks() * size);
    const auto kernel = active_isa().conv.correlate_taps;
    strips.run(
        [&](const Strip& strip, const float* sources, int64_t offset, int64_t task) {
          kernel(strip, sources, dy + offset, partial.data() + task * size);
        },
        [](int64_t, int64_t) {});
    std::vector<double> total(size);
    for (int64_t task = 0; task < strips.tasks(); ++task) {
      for (int64_t i = 0; i < size; ++i) total[i] += partial[task * size + i];
    }
    std::transform(total.begin(), total.end(), dweights,
                   [](double sum) { return static_cast<float>(sum); });
  });
  const int filters = static_cast<int>(conv.all_filters());
  return active_isa().all_finite(dweights, filters, static_cast<int>(conv.taps()), filters);
}

}  // namespace fastnorm::depthwise
