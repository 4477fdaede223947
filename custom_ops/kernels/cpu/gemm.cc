// A thread takes a tile: it gathers the rows, calls the BLAS, and applies bias and activation.
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/tiling.h"

namespace paddle_moe::cpu {
namespace {

constexpr int kTileRows = 256;
// Weights become float32 this many columns at a time, which keeps them in cache.
constexpr int kConvertedColumns = 128;

// A tile has `size` columns from `first` in each half, with the gate's before the up's.
struct Columns {
  int64_t first, size;
};

bool needs_converting(const GemmParams& p) {
  return p.w.is_quantized() || p.w.dtype != DType::kFloat32;
}

void read_token(const GemmParams& p, int64_t token, float* x) {
  read(p.x, token * p.shape_k, p.shape_k, x);
  if (!p.x_scales.data) return;
  for (int k = 0; k < p.shape_k; ++k) x[k] *= p.x_scales.at(token, k / kScaleBlock);
}

// Writes [columns.size,K].
template <class F>
void dequantize(const GemmParams& p, int expert, int half, Columns columns, float* target) {
  const typename F::Order order(p.shape(), p.w.variant);
  const auto* values =
      static_cast<const uint8_t*>(p.w.values) + expert * order.value_axes().count();
  const int64_t first_scale = expert * order.scale_axes().count();
  float numbers[1 << F::kBits];
  for (int code = 0; code < 1 << F::kBits; ++code) numbers[code] = F::decode(code);
  for (int n = columns.first; n < columns.first + columns.size; ++n) {
    for (int k = 0; k < p.shape_k; k += kSliceK) {
      Code<F> codes[kSliceK];
      order.read_slice(values, half, n, k, codes);
      const float factor = F::factor(
          Groups<F>::load(p.w.scales, p.x.dtype, first_scale + order.scale_index(half, n, k)));
      float zero_point = 0.f;
      if constexpr (kMayHaveZeroPoints<F>) zero_point = order.zero_point(values, half, n, k);
      for (int i = 0; i < lesser(p.shape_k - k, kSliceK); ++i)
        *target++ = factor * (numbers[codes[i]] - zero_point);
    }
  }
}

std::vector<float> weights_as_floats(const GemmParams& p, int expert, Columns columns) {
  const int64_t base = expert * p.columns() * p.shape_k, width = columns.size * p.halves();
  std::vector<float> w(width * p.shape_k);
  for (int64_t half = 0; half < p.halves(); ++half) {
    const int64_t from = half * p.shape_n + columns.first, to = half * columns.size;
    if (p.w.is_quantized()) {
      with_quantized_format(p.w.format, [&](auto format) {
        dequantize<decltype(format)>(p, expert, half, columns, &w[to * p.shape_k]);
      });
    } else if (p.w.transposed) {
      read({p.w.values, p.w.dtype}, base + from * p.shape_k, columns.size * p.shape_k,
           &w[to * p.shape_k]);
    } else {
      for (int k = 0; k < p.shape_k; ++k) {
        read({p.w.values, p.w.dtype}, base + k * p.columns() + from, columns.size,
             &w[k * width + to]);
      }
    }
  }
  return w;
}

// Returns x · w, [rows,halves,columns.size].
std::vector<float> product(const GemmParams& p, const Cpu& cpu, const Tile& tile, Columns columns) {
  const int64_t width = columns.size * p.halves(), shape_k = p.shape_k;
  std::vector<float> x(tile.rows * shape_k), acc(tile.rows * width), converted;
  for (int i = 0; i < tile.rows; ++i) {
    const int row = tile.first_row + i;
    read_token(p, p.row_tokens ? p.row_tokens[row] : row, &x[i * shape_k]);
  }
  if (needs_converting(p)) converted = weights_as_floats(p, tile.expert, columns);
  const float* w = converted.empty()
                       ? static_cast<const float*>(p.w.values) + tile.expert * p.columns() * shape_k
                       : converted.data();
  cpu.matmul(x.data(), w, acc.data(), tile.rows, width, shape_k,
             p.w.transposed || p.w.is_quantized());
  return acc;
}

void multiply(const GemmParams& p, const Cpu& cpu, const Tile& tile, Columns columns) {
  const int64_t width = columns.size * p.halves();
  std::vector<float> acc = product(p, cpu, tile, columns), bias(width);
  for (size_t i = 0; p.scale != 1.f && i < acc.size(); ++i) acc[i] *= p.scale;
  if (p.adapter.rank) {
    const std::vector<float> more = product(p.of_adapter(), cpu, tile, columns);
    for (size_t i = 0; i < acc.size(); ++i) acc[i] += more[i];
  }
  for (int64_t half = 0; p.bias.data && half < p.halves(); ++half) {
    read(p.bias, tile.expert * p.columns() + half * p.shape_n + columns.first, columns.size,
         &bias[half * columns.size]);
  }
  with_activation(p.activation, [&](auto function) {
    const int64_t up = width - columns.size;
    for (int64_t i = 0; i < tile.rows; ++i) {
      float* row = &acc[i * width];
      for (int64_t j = 0; p.bias.data && j < width; ++j) row[j] += bias[j];
      for (int64_t half = 0; p.pre_activation && half < p.halves(); ++half) {
        write(row + half * up, columns.size, {p.pre_activation, p.out.dtype},
              (tile.first_row + i) * p.columns() + half * p.shape_n + columns.first);
      }
      for (int64_t j = 0; j < columns.size; ++j) row[j] = function.value(row[j], row[up + j]);
      write(row, columns.size, p.out, (tile.first_row + i) * p.shape_n + columns.first);
    }
  });
}

}  // namespace

Status run_gemm(const GemmParams& p, const Cpu& cpu) {
  const int tile_n = needs_converting(p) ? kConvertedColumns : p.shape_n;
  const Tiling tiling{kTileRows, 1, ceil_div(p.shape_n, tile_n)};
  std::vector<Tile> tiles;
  for (int e = 0; e < p.segments.experts; ++e) {
    const int start = p.segments.start(e), count = p.segments.count(e);
    for (int i = 0; i < tiling.tiles(count); ++i) {
      tiles.push_back(tiling.tile(e, start, count, i));
    }
  }
  return parallel_for(tiles.size(), 1, [&](int64_t index, int64_t) {
    const int first = tiles[index].n_tile * tile_n;
    multiply(p, cpu, tiles[index], {first, lesser(tile_n, p.shape_n - first)});
  });
}

}  // namespace paddle_moe::cpu
