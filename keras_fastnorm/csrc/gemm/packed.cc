#include "gemm/packed.h"

namespace fastnorm {
namespace {

// Rows of a in one block. A panel stays in the L1 cache, and such a block in L2.
constexpr int kRows = 192;

}  // namespace

Packed::Packed(MatrixView b, int depth, int columns, float* memory)
    : panels_(memory), depth_(depth), columns_(columns) {
  for (int j = 0; j < columns; j += kBlockColumns) {
    const int width = std::min(kBlockColumns, columns - j);
    active_isa().gemm.pack({b.at(0, j), b.row_stride, b.column_stride, depth, width, depth},
                           memory + int64_t{j} * depth, nullptr);
  }
}

void Packed::multiply(MatrixView a, int rows, Range depths, Range columns, Result result,
                      const Ahead& ahead) const {
  const GemmLoops& loops = active_isa().gemm;
  const Cut pieces = Cut::at_most(depths.size(), kBlockDepth, 1);
  // A product takes its own depth as the panels' stride, so a partial depth goes panel by panel.
  const int step = pieces.length == depth_ ? kBlockColumns : loops.panel_columns;
  Product p{};
  p.transposed = a.column_stride != 1;
  p.a_stride = p.transposed ? a.column_stride : a.row_stride;
  p.out_stride = result.stride;
  std::copy(ahead.begin(), ahead.end(), p.ahead);
  for (int64_t piece = 0; piece < pieces.count; ++piece) {
    const int64_t k = depths.begin + pieces.begin(piece);
    const bool adds = piece > 0 || result.start == result.out;
    p.depth = pieces.width(piece), p.start_stride = adds ? result.stride : 0;
    for (int i = 0; i < rows; i += kRows) {
      p.a = a.at(i, pieces.begin(piece)), p.rows = std::min(kRows, rows - i);
      for (int j = 0; j < columns.size(); j += step) {
        p.panels = panels_ + int64_t{columns.begin + j} * depth_ + k * loops.panel_columns;
        p.columns = std::min(step, columns.size() - j);
        p.out = result.out + i * result.stride + j;
        p.start = adds ? p.out : result.start ? result.start + j : nullptr;
        loops.multiply(p);
        for (Region& fetched : p.ahead) fetched = {};
      }
    }
  }
}

MatrixView copy_rows(MatrixView from, int64_t rows, int64_t columns, float* to) {
  for (int64_t i = 0; i < rows; ++i) std::copy_n(from.at(i, 0), columns, to + i * spread(columns));
  return {to, spread(columns)};
}

}  // namespace fastnorm
