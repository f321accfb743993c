#include "update/update.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/scratch.h"
#include "core/thread_pool.h"

namespace fastnorm {
namespace {

// All variables, cut into pieces of bounded size. Sums are kept per piece and merged in order,
// so they don't depend on the number of threads.
class Pieces {
 public:
  explicit Pieces(const std::vector<Parameter>& parameters, float unscale = 1,
                  float limit = INFINITY)
      : parameters_(parameters), unscale_(unscale), limit_(limit / std::abs(unscale)) {
    int64_t load = 0;
    for (size_t p = 0; p < parameters.size(); ++p) {
      for (int64_t start = 0; start < parameters[p].size; start += kPiece) {
        const int size = static_cast<int>(std::min(kPiece, parameters[p].size - start));
        pieces_.push_back({p, start, size});
        if ((load += size) >= kTask) {
          task_starts_.push_back(pieces_.size());
          load = 0;
        }
      }
    }
    if (load > 0) task_starts_.push_back(pieces_.size());
  }

  size_t size() const { return pieces_.size(); }
  size_t owner(size_t piece) const { return pieces_[piece].owner; }

  // Calls visit(chunk, index of the piece).
  template <class Visit>
  void run(Visit visit) const {
    parallel_for(static_cast<int64_t>(task_starts_.size()) - 1, [&](int64_t task) {
      for (size_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) visit(chunk(i), i);
    });
  }

 private:
  static constexpr int64_t kPiece = 1 << 14, kTask = 1 << 16;

  struct Piece {
    size_t owner;
    int64_t start;
    int size;
  };

  Chunk chunk(size_t index) const {
    const Piece& piece = pieces_[index];
    const Parameter& p = parameters_[piece.owner];
    const auto at = [&](auto* base) { return base ? base + piece.start : nullptr; };
    Chunk chunk{
        at(p.weights), p.slice ? nullptr : at(p.gradient), at(p.accumulator), {}, piece.size};
    for (int s = 0; s < kMaxSlots; ++s) chunk.slots[s] = at(p.slots[s]);
    if (p.slice) gather(p, piece, &chunk);
    return chunk;
  }

  // Makes a piece of a sparse gradient dense, in the cache. Keras clips each slice's values.
  void gather(const Parameter& p, const Piece& piece, Chunk* chunk) const {
    float* const sums = task_scratch(2 * kPiece);
    float* const squares = sums + piece.size;
    std::fill_n(sums, 2 * piece.size, 0.f);
    const std::pair<int64_t, int64_t> first{piece.start / p.slice, 0};
    for (auto at = std::lower_bound(p.places.begin(), p.places.end(), first);
         at != p.places.end() && at->first * p.slice < piece.start + piece.size; ++at) {
      const float* values = p.gradient + at->second * p.slice;
      const int64_t start = at->first * p.slice - piece.start;
      for (int64_t i = std::max<int64_t>(-start, 0); i < std::min(p.slice, piece.size - start);
           ++i) {
        const float value = std::clamp(values[i], -limit_, limit_);
        sums[start + i] += value;
        squares[start + i] += (value * unscale_) * (value * unscale_);
      }
    }
    chunk->gradient = sums, chunk->squares = squares;
  }

  const std::vector<Parameter>& parameters_;
  const float unscale_, limit_;
  std::vector<Piece> pieces_;
  std::vector<size_t> task_starts_{0};
};

// A norm that overflows a float is infinite in Keras too.
float norm_of(double squares) { return std::sqrt(static_cast<float>(squares)); }

// What clipping by a norm multiplies each gradient by. Keras turns a global norm that isn't
// finite into NaN, and so does this.
std::vector<float> clip_factors(const Update& update, const UpdateOperands& operands,
                                const Pieces& pieces, size_t count, float* global_factor) {
  *global_factor = 1;
  if (update.clipping != Clipping::kNorm && update.clipping != Clipping::kGlobalNorm) {
    return std::vector<float>(count, 1);
  }
  const auto kernel = active_isa().update.gradient_squares;
  std::vector<double> by_piece(pieces.size()), squares(count);
  pieces.run([&](const Chunk& chunk, size_t i) { by_piece[i] = kernel(operands, chunk); });
  for (size_t i = 0; i < pieces.size(); ++i) squares[pieces.owner(i)] += by_piece[i];

  const auto factor = [&](float norm) { return norm <= update.clip ? 1 : update.clip / norm; };
  if (update.clipping == Clipping::kGlobalNorm) {
    const float norm =
        norm_of(std::accumulate(squares.begin(), squares.end(), double{update.other_squares}));
    *global_factor = factor(norm) + (norm - norm);
    return std::vector<float>(count, *global_factor);
  }
  std::vector<float> factors(count);
  for (size_t p = 0; p < count; ++p) factors[p] = factor(norm_of(squares[p]));
  return factors;
}

}  // namespace

float apply_update(const Update& update, const std::vector<Parameter>& parameters) {
  const RuleKernels& rule = *active_isa().update.find(update.rule);
  UpdateOperands shared{};
  shared.unscale = 1 / update.loss_scale;
  shared.average = 1.f / static_cast<float>(update.accumulation_steps);
  shared.clip_value =
      update.clipping == Clipping::kValue ? update.clip : std::numeric_limits<float>::infinity();
  shared.learning_rate = update.learning_rate;
  std::copy(update.coefficients.begin(), update.coefficients.end(), shared.coefficients);

  const Pieces pieces(parameters, shared.unscale, shared.clip_value);
  float global_factor;
  const std::vector<float> factors =
      clip_factors(update, shared, pieces, parameters.size(), &global_factor);
  std::vector<Norms> by_piece(pieces.size());
  pieces.run([&](Chunk chunk, size_t i) {
    UpdateOperands operands = shared;
    if (chunk.squares) operands.clip_value = INFINITY;
    // In Keras, this clipping makes a gradient dense.
    if (update.clipping == Clipping::kGlobalNorm) chunk.squares = nullptr;
    operands.clip_factor = factors[pieces.owner(i)];
    operands.decay = parameters[pieces.owner(i)].decays ? update.weight_decay : 0;
    by_piece[i] = rule.update(operands, chunk);
  });

  if (rule.finish) {
    std::vector<Norms> squares(parameters.size());
    for (size_t i = 0; i < pieces.size(); ++i) {
      squares[pieces.owner(i)].weights += by_piece[i].weights;
      squares[pieces.owner(i)].direction += by_piece[i].direction;
    }
    pieces.run([&](const Chunk& chunk, size_t i) {
      const Norms& own = squares[pieces.owner(i)];
      const float weights = norm_of(own.weights), direction = norm_of(own.direction);
      rule.finish(shared, chunk, weights > 0 && direction > 0 ? weights / direction : 1);
    });
  }
  return global_factor;
}

void accumulate_gradients(float loss_scale, const std::vector<Parameter>& parameters) {
  const auto kernel = active_isa().update.accumulate;
  UpdateOperands operands{};
  operands.unscale = 1 / loss_scale;
  Pieces(parameters).run([&](const Chunk& chunk, size_t) { kernel(operands, chunk); });
}

bool gradients_finite(const std::vector<Parameter>& parameters) {
  const auto kernel = active_isa().all_finite;
  std::atomic<bool> finite{true};
  Pieces(parameters).run([&](const Chunk& chunk, size_t) {
    if (finite && !kernel(chunk.gradient, 0, 1, chunk.size)) finite = false;
  });
  return finite;
}

void update_averages(float momentum, bool overwrite, const std::vector<Parameter>& parameters) {
  const auto kernel = active_isa().update.average;
  Pieces(parameters).run([&](const Chunk& chunk, size_t) { kernel(chunk, momentum, overwrite); });
}

}  // namespace fastnorm
