// The logits exist for one chunk of rows at a time, in tiles of some classes. A first pass leaves
// each tile's exponentials about its own maximum. Once the rows' sums are known, a second pass
// turns each tile into its gradient and uses it up. So a logit is computed once, and goes to memory
// and back once.
#include "head/head.h"

#include <cmath>

#include "attention/table.h"
#include "core/thread_pool.h"

namespace fastnorm {
namespace {

constexpr int kTileClasses = 256, kCachedRows = 96, kParts = 16;
// Limits on a chunk. Each chunk repacks all the weights, and this size amortizes that.
constexpr int64_t kChunkRows = 504, kChunkLogits = 1 << 24;

struct TileRow {
  float largest, sum;
  int likeliest;
};

class Chunks {
 public:
  Chunks(const Head& h, const HeadGradients& to)
      : rows(Cut::at_most(h.rows, std::clamp<int64_t>(kChunkLogits / h.classes, 48, kChunkRows),
                          kRowUnit)),
        h_(h),
        to_(to),
        tiles_(Cut::at_most(h.classes, kTileClasses, Packed::kUnit)),
        parts_(tiles_.count, kParts, 1),
        stride_(spread(tiles_.length)),
        logits_(tiles_.count * rows.length * stride_),
        x_(rows.length * spread(h.width)),
        x_panels_(Packed::size(rows.length, h.width)),
        dx_parts_(to.dx ? parts_.count * rows.length * h.width : 0),
        tile_rows_(rows.length * tiles_.count),
        of_labels_(rows.length),
        factors_(rows.length),
        log_sums_(rows.length) {
    ask_for_huge_pages(logits(0, 0), (logits(tiles_.count, 0) - logits(0, 0)) * sizeof(float));
  }

  const Cut rows;

  void run(int64_t chunk, float* results) {
    first_ = rows.begin(chunk), count_ = rows.width(chunk);
    const MatrixView x =
        copy_rows({h_.x + first_ * h_.width, h_.width}, count_, h_.width, x_.data());
    parallel_for(tiles_.count, [&](int64_t tile) { exponentiate(x, tile); });
    for (int i = 0; i < count_; ++i) finish_row(i, results);
    if (!to_.dx && !to_.dweights && !to_.dbias) return;
    const Packed x_panels(x, count_, h_.width, x_panels_.data());
    parallel_for(parts_.count, [&](int64_t part) {
      for (int64_t tile = parts_.begin(part); tile < parts_.end(part); ++tile) {
        to_gradient(tile);
        if (to_.dx) add_to_dx(part, tile);
        if (to_.dweights) add_to_dweights(x, x_panels, tile);
      }
    });
    parallel_for(to_.dx ? count_ : 0, [&](int64_t i) {
      float* const dx = to_.dx + (first_ + i) * h_.width;
      std::copy_n(dx_part(0) + i * h_.width, h_.width, dx);
      for (int64_t part = 1; part < parts_.count; ++part) {
        for (int j = 0; j < h_.width; ++j) dx[j] += dx_part(part)[i * h_.width + j];
      }
    });
  }

 private:
  float* logits(int64_t tile, int row) const {
    return logits_.data() + (tile * rows.length + row) * stride_;
  }
  float* dx_part(int64_t part) const { return dx_parts_.data() + part * rows.length * h_.width; }
  MatrixView weights(int64_t tile) const {
    const int64_t left = tiles_.begin(tile);
    return h_.transposed ? MatrixView{h_.weights + left * h_.width, 1, h_.width}
                         : MatrixView{h_.weights + left, h_.classes};
  }
  // The row's label as a column of this tile, or negative if it lies outside.
  int64_t label(int64_t tile, int row) const {
    const int own = h_.labels[first_ + row];
    return own < tiles_.end(tile) ? own - tiles_.begin(tile) : -1;
  }

  void exponentiate(MatrixView x, int64_t tile) {
    const SoftmaxLoops& loops = active_isa().softmax;
    const int classes = tiles_.width(tile);
    const Packed w(weights(tile), h_.width, classes, task_scratch(Packed::size(h_.width, classes)));
    const float* bias = h_.bias ? h_.bias + tiles_.begin(tile) : nullptr;
    for (int i = 0; i < count_; ++i) {
      float* const z = logits(tile, i);
      if (i % kCachedRows == 0)
        w.multiply({x.at(i, 0), x.row_stride}, std::min(kCachedRows, count_ - i),
                   {z, stride_, bias});
      if (label(tile, i) >= 0) of_labels_[i] = z[label(tile, i)];
      const float largest = loops.prepare({z, classes});
      const auto place = std::find(z, z + classes - 1, largest) - z;
      // A bias of minus infinity may rule out all the classes of a tile.
      const float sum = loops.exponentiate({z, classes}, largest == -INFINITY ? 0 : largest);
      tile_rows_[i * tiles_.count + tile] = {largest, sum,
                                             static_cast<int>(tiles_.begin(tile) + place)};
    }
  }

  void finish_row(int i, float* results) {
    const TileRow *first = &tile_rows_[i * tiles_.count], *best = first;
    for (const TileRow* own = first; own < first + tiles_.count; ++own) {
      if (own->largest > best->largest) best = own;
    }
    double sum = 0;
    for (const TileRow* own = first; own < first + tiles_.count; ++own)
      sum += own->sum * double{std::exp(own->largest - best->largest)};
    log_sums_[i] = best->largest + std::log(sum);
    const bool has_label = h_.labels[first_ + i] != kNoLabel;
    const float loss = static_cast<float>(log_sums_[i] - of_labels_[i]);
    const bool is_flat = !has_label || loss < h_.least || loss > h_.most;
    factors_[i] = is_flat || !to_.factors ? 0 : to_.factors[first_ + i];
    if (!results) return;
    results[2 * (first_ + i)] = has_label ? std::clamp(loss, h_.least, h_.most) : 0;
    results[2 * (first_ + i) + 1] = static_cast<float>(best->likeliest);
  }

  // (softmax - one_hot(label)) * factor
  void to_gradient(int64_t tile) {
    const int classes = tiles_.width(tile);
    float* const dbias = to_.dbias ? to_.dbias + tiles_.begin(tile) : nullptr;
    float sums[kTileClasses] = {};
    for (int i = 0; i < count_; ++i) {
      float* const g = logits(tile, i);
      const float share =
          std::exp(static_cast<float>(tile_rows_[i * tiles_.count + tile].largest - log_sums_[i]));
      active_isa().softmax.normalize({g, classes}, share * factors_[i]);
      if (label(tile, i) >= 0) g[label(tile, i)] -= factors_[i];
      for (int j = 0, count = dbias ? classes : 0; j < count; ++j) sums[j] += g[j];
    }
    for (int j = 0; dbias && j < classes; ++j) dbias[j] = first_ ? dbias[j] + sums[j] : sums[j];
  }

  void add_to_dx(int64_t part, int64_t tile) {
    const int classes = tiles_.width(tile);
    float* const dx = dx_part(part);
    Packed(weights(tile).transposed(), classes, h_.width,
           task_scratch(Packed::size(classes, h_.width)))
        .multiply({logits(tile, 0), stride_}, count_,
                  {dx, h_.width, tile > parts_.begin(part) ? dx : nullptr});
  }

  void add_to_dweights(MatrixView x, const Packed& x_panels, int64_t tile) {
    const int classes = tiles_.width(tile);
    const MatrixView g{logits(tile, 0), stride_};
    float* const out = to_.dweights + (weights(tile).data - h_.weights);
    const Result result{out, h_.transposed ? h_.width : h_.classes, first_ ? out : nullptr};
    if (h_.transposed) return x_panels.multiply(g.transposed(), classes, result);
    Packed(g, count_, classes, task_scratch(Packed::size(count_, classes)))
        .multiply(x.transposed(), h_.width, result);
  }

  const Head& h_;
  const HeadGradients& to_;
  const Cut tiles_, parts_;  // each part of the tiles has its own sum for dx
  const int64_t stride_;
  const Scratch logits_, x_, x_panels_, dx_parts_;
  std::vector<TileRow> tile_rows_;
  std::vector<float> of_labels_, factors_;  // the label's logit; the loss's factor, or 0
  std::vector<double> log_sums_;
  int64_t first_ = 0;
  int count_ = 0;
};

}  // namespace

void head(const Head& h, float* results, const HeadGradients& to) {
  if (h.rows == 0) {
    if (to.dweights) std::fill_n(to.dweights, int64_t{h.width} * h.classes, 0.f);
    if (to.dbias) std::fill_n(to.dbias, h.classes, 0.f);
    return;
  }
  Chunks chunks(h, to);
  for (int64_t chunk = 0; chunk < chunks.rows.count; ++chunk) chunks.run(chunk, results);
}

}  // namespace fastnorm
