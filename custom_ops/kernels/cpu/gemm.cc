// A thread takes a tile: it gathers the rows, calls the BLAS, and applies bias and activation.
#include "kernels/gemm/gemm.h"

#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/widen.h"
#include "kernels/gemm/tiling.h"

namespace paddle_moe {
namespace {

constexpr int kTileRows = 256;
// Other weights than float32 are widened this many features at a time, which keeps them in cache.
constexpr int kWidenedFeatures = 128;

// A tile's `size` features from `first`; if gated, their gate columns and then their up columns.
struct Columns {
  int64_t first, size;
};

bool is_quantized(const GemmParams& p) { return p.format != Format::kUnquantized; }
bool needs_widening(const GemmParams& p) { return is_quantized(p) || p.w.dtype != DType::kFloat32; }

void read_token(const GemmParams& p, int64_t token, float* x) {
  cpu::read(p.x, token * p.depth, p.depth, x);
  if (p.format != Format::kFp8) return;
  const float* scales = p.x_scales + token * ceil_div(p.depth, kScaleBlock);
  for (int k = 0; k < p.depth; ++k) x[k] *= scales[k / kScaleBlock];
}

std::vector<float> widen_weights(const GemmParams& p, int expert, Columns columns) {
  const int64_t base = expert * p.columns() * p.depth, width = columns.size * p.halves();
  std::vector<float> w(width * p.depth);
  for (int64_t half = 0; half < p.halves(); ++half) {
    const int64_t from = half * p.features + columns.first, to = half * columns.size;
    if (is_quantized(p)) {
      cpu::widen_quantized(p, expert, half, columns.first, columns.size, &w[to * p.depth]);
    } else if (p.trans_b) {
      cpu::read(p.w, base + from * p.depth, columns.size * p.depth, &w[to * p.depth]);
    } else {
      for (int k = 0; k < p.depth; ++k) {
        cpu::read(p.w, base + k * p.columns() + from, columns.size, &w[k * width + to]);
      }
    }
  }
  return w;
}

void multiply(const GemmParams& p, const Cpu& cpu, const Tile& tile, Columns columns) {
  const int64_t width = columns.size * p.halves(), depth = p.depth;
  std::vector<float> x(tile.rows * depth), sums(tile.rows * width), bias(width), widened;
  for (int i = 0; i < tile.rows; ++i) {
    const int row = tile.first_row + i;
    read_token(p, p.row_tokens ? p.row_tokens[row] : row, &x[i * depth]);
  }
  if (needs_widening(p)) widened = widen_weights(p, tile.expert, columns);
  const float* w = widened.empty()
                       ? static_cast<const float*>(p.w.data) + tile.expert * p.columns() * depth
                       : widened.data();
  cpu.matmul(x.data(), w, sums.data(), tile.rows, width, depth, p.trans_b || is_quantized(p));

  for (int64_t half = 0; p.bias.data && half < p.halves(); ++half) {
    cpu::read(p.bias, tile.expert * p.columns() + half * p.features + columns.first, columns.size,
              &bias[half * columns.size]);
  }
  with_activation(p.activation, [&](auto activation) {
    const int64_t up = width - columns.size;
    for (int64_t i = 0; i < tile.rows; ++i) {
      float* row = &sums[i * width];
      for (int64_t j = 0; p.bias.data && j < width; ++j) row[j] += bias[j];
      for (int64_t half = 0; p.pre_activation && half < p.halves(); ++half) {
        cpu::write(row + half * up, columns.size, {p.pre_activation, p.out.dtype},
                   (tile.first_row + i) * p.columns() + half * p.features + columns.first);
      }
      for (int64_t j = 0; j < columns.size; ++j)
        row[j] = activate<decltype(activation)::value>(row[j], row[up + j]);
      cpu::write(row, columns.size, p.out, (tile.first_row + i) * p.features + columns.first);
    }
  });
}

}  // namespace

Status run(const GemmParams& p, const Cpu& cpu) {
  const int tile_features = needs_widening(p) ? kWidenedFeatures : p.features;
  const Tiling tiling{kTileRows, 1, ceil_div(p.features, tile_features)};
  std::vector<Tile> tiles;
  for (int e = 0; e < p.segments.experts; ++e) {
    const int start = p.segments.start(e), count = p.segments.count(e);
    for (int i = 0; i < tiling.tiles(count); ++i) {
      tiles.push_back(tiling.tile(e, start, count, i));
    }
  }
  const Status status = cpu::parallel_for(tiles.size(), 1, [&](int64_t index, int64_t) {
    const int first = tiles[index].feature_tile * tile_features;
    multiply(p, cpu, tiles[index], {first, lesser(tile_features, p.features - first)});
  });
  if (!status.ok() || !p.quantized_out.values) return status;
  const Floats out{p.out.data, p.out.dtype};
  return run(QuantizeRowsParams{out, p.quantized_out, p.segments.rows, p.features}, cpu);
}

}  // namespace paddle_moe
