// Each target pixel gathers what it needs, so no two tasks write to one place.
#include <vector>

#include "core/thread_pool.h"
#include "pool/pool.h"
#include "pool/table.h"

namespace fastnorm {
namespace {

// Along one axis: an input that an output reads, or the reverse, and the tap that joins them.
struct Link {
  int64_t other;
  int tap;
  float weight;  // in an average, 1 / the size of the output's window
};
using Links = std::vector<std::vector<Link>>;

Links inputs_of_outputs(const PoolAxis& axis) {
  Links links(axis.window.outputs);
  for (int i = 0; i < axis.window.outputs; ++i) {
    for (int tap = 0; tap < axis.window.kernel; ++tap) {
      const int64_t input = axis.window.input(i, tap);
      if (axis.counts(input)) links[i].push_back({axis.window.has(input) ? input : -1, tap, 0});
    }
  }
  return links;
}

Links outputs_of_inputs(const PoolAxis& axis) {
  const Links forward = inputs_of_outputs(axis);
  Links links(axis.window.inputs);
  for (int i = 0; i < axis.window.outputs; ++i) {
    for (const Link& link : forward[i]) {
      if (link.other < 0) continue;
      links[link.other].push_back({i, link.tap, 1.f / static_cast<float>(forward[i].size())});
    }
  }
  return links;
}

// Each task calls start() for a visitor, and then visitor(line, image, plane links, row links).
template <class Start>
void for_each_line(const Pool& pool, const Links& planes, const Links& rows, Start start) {
  const int64_t depth = planes.size(), height = rows.size(), lines = pool.images * depth * height;
  if (lines == 0) return;
  const Cut tasks(lines, 16 * thread_count(), 1);
  parallel_for(tasks.count, [&](int64_t task) {
    auto visit = start();
    for (int64_t line = tasks.begin(task); line < tasks.end(task); ++line) {
      visit(line, line / height / depth, planes[line / height % depth], rows[line % height]);
    }
  });
}

}  // namespace

void pool_forward(const Pool& pool, const Source& x, float* y, uint8_t* choices) {
  const Window &deep = pool.planes.window, &down = pool.rows.window, &across = pool.columns.window;
  const Links columns = inputs_of_outputs(pool.columns);
  const std::vector<float> zeros(pool.channels);
  const PoolLoops& loops = active_isa().pool;
  const int64_t channels = pool.channels;
  for_each_line(pool, inputs_of_outputs(pool.planes), inputs_of_outputs(pool.rows), [&] {
    return [&, lines = Lines(x, across.inputs, deep.kernel * down.kernel),
            starts = std::vector<PoolTerm>(),
            terms = std::vector<PoolTerm>(deep.kernel * down.kernel * across.kernel)](
               int64_t line, int64_t image, const auto& planes, const auto& rows) mutable {
      starts.clear();
      for (const Link& plane : planes) {
        for (const Link& row : rows) {
          starts.push_back({nullptr, (plane.tap * down.kernel + row.tap) * across.kernel});
          if (plane.other < 0 || row.other < 0) continue;
          const int64_t own = (image * deep.inputs + plane.other) * down.inputs + row.other;
          const int64_t slot = plane.other % deep.kernel * down.kernel + row.other % down.kernel;
          starts.back().values = lines.data() + lines.offset(own, static_cast<int>(slot));
        }
      }
      int64_t at = line * across.outputs * channels;
      for (const auto& links : columns) {
        int count = 0;
        for (const PoolTerm& start : starts) {
          for (const Link& column : links) {
            const bool inside = start.values && column.other >= 0;
            terms[count++] = {inside ? start.values + column.other * channels : zeros.data(),
                              start.tap + column.tap};
          }
        }
        choices ? loops.take_maximum(terms.data(), count, pool.channels, y + at, choices + at)
                : loops.take_average(terms.data(), count, pool.channels, y + at);
        at += channels;
      }
    };
  });
}

void pool_backward(const Pool& pool, const float* dy, const uint8_t* choices, const float* skip,
                   float* dx) {
  const Window &deep = pool.planes.window, &down = pool.rows.window, &across = pool.columns.window;
  const Links columns = outputs_of_inputs(pool.columns);
  const auto kernel = active_isa().pool.share_out;
  const int64_t channels = pool.channels;
  for_each_line(pool, outputs_of_inputs(pool.planes), outputs_of_inputs(pool.rows), [&] {
    return [&, starts = std::vector<Link>(),
            shares = std::vector<PoolShare>(deep.kernel * down.kernel * across.kernel)](
               int64_t line, int64_t image, const auto& planes, const auto& rows) mutable {
      starts.clear();
      for (const Link& plane : planes) {
        for (const Link& row : rows) {
          const int64_t own = (image * deep.outputs + plane.other) * down.outputs + row.other;
          const int tap = (plane.tap * down.kernel + row.tap) * across.kernel;
          starts.push_back({own * across.outputs, tap, plane.weight * row.weight});
        }
      }
      int64_t at = line * across.inputs * channels;
      for (const auto& links : columns) {
        int count = 0;
        for (const Link& start : starts) {
          for (const Link& column : links) {
            const int64_t from = (start.other + column.other) * channels;
            shares[count++] = {dy + from, choices ? choices + from : nullptr,
                               start.tap + column.tap, start.weight * column.weight};
          }
        }
        kernel(shares.data(), count, pool.channels, skip ? skip + at : nullptr, dx + at);
        at += channels;
      }
    };
  });
}

}  // namespace fastnorm
