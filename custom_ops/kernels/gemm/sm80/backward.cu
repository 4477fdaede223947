// g = dy · w_outᵀ on sm80, with the activation's gradient as its epilogue: see activation_grad.h.
#include "kernels/common/fast_math.cuh"
#include "kernels/common/l2.cuh"
#include "kernels/formats/unquantized/sm80.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/sm80/grouped.cuh"

namespace paddle_moe::sm80 {
namespace {

template <class T>
struct BackwardProblem : GroupedProblem<AmpereFormat<T, Transposed>, Wide> {
  using Transposer = sm80::Transposer<Wide>;
  static constexpr int kColumnWarps = 2 * Wide::kBoxWarps;
  static_assert(kBoxes * kLine == kDotColumns);

  struct Scratch {
    Transposer transposer;
    float dots[kColumnWarps][Wide::kMostRows];
  };

  ActivationGradParams through;

  __device__ __forceinline__ void finish(const Tile& tile, const Wide::Accumulators& acc,
                                         Scratch& scratch) const {
    prefetch_z(tile);
    Inputs next = read_inputs(tile, Transposer::row(0));
    scratch.transposer.for_each_band(acc, tile.rows, [&](int band, const Results& g) {
      const int row = Transposer::row(band);
      const Inputs inputs = next;
      next = read_inputs(tile, Transposer::row(band + 1));
      float dot = 0.f;
      with_activation<FastMath>(through.activation, [&](auto function) {
#pragma unroll
        for (int box = 0; box < kConsumerBoxes; ++box) {
          const int n = this->columns_of(tile, box).first_n;
          if (row < tile.rows && n < through.shape_n)
            dot += differentiate(function, g[box], inputs, box, tile.first_row + row, n);
        }
      });
      dot += __shfl_xor_sync(kWholeWarp, dot, 1);
      dot += __shfl_xor_sync(kWholeWarp, dot, 2);
      if (threadIdx.x % 4 == 0) scratch.dots[threadIdx.x / 32 % kColumnWarps][row] = dot;
    });
    __syncthreads();
    if (!through.dots || threadIdx.x >= tile.rows) return;
    float dot = 0.f;
    for (const auto& dots : scratch.dots) dot += dots[threadIdx.x];
    through.dots[int64_t{tile.n_tile} * through.rows + tile.first_row + threadIdx.x] = dot;
  }

 private:
  // A lane reads these one band ahead. dz may be z, but each lane writes only what it has read.
  struct Inputs {
    Pack<T, 8> gates[kConsumerBoxes], ups[kConsumerBoxes];
    float weight;
  };

  __device__ const T* z_at(int row, int n) const {
    return static_cast<const T*>(through.z.data) + row * through.columns() + n;
  }

  __device__ __forceinline__ void prefetch_z(const Tile& tile) const {
    const int n = (tile.n_tile * kBoxes + threadIdx.x % kBoxes) * kLine;
    for (int row = threadIdx.x / kBoxes; row < tile.rows && n < through.shape_n;
         row += kThreads / kBoxes) {
      prefetch_line(z_at(tile.first_row + row, n));
      if (is_gated(through.activation))
        prefetch_line(z_at(tile.first_row + row, through.shape_n + n));
    }
  }

  __device__ __forceinline__ Inputs read_inputs(const Tile& tile, int row) const {
    Inputs inputs{{}, {}, 1.f};
    if (row >= tile.rows) return inputs;
    row += tile.first_row;
    if (through.row_weights) inputs.weight = through.row_weights[row];
#pragma unroll
    for (int box = 0; box < kConsumerBoxes; ++box) {
      const int n = this->columns_of(tile, box).first_n;
      if (n >= through.shape_n) continue;
      inputs.gates[box] = *reinterpret_cast<const Pack<T, 8>*>(z_at(row, n));
      if (is_gated(through.activation))
        inputs.ups[box] = *reinterpret_cast<const Pack<T, 8>*>(z_at(row, through.shape_n + n));
    }
    return inputs;
  }

  // Writes eight columns of dz and y, and returns their part of ⟨g, activation⟩.
  template <class Function>
  __device__ __forceinline__ float differentiate(Function function, const float (&g)[8],
                                                 const Inputs& inputs, int box, int64_t row,
                                                 int n) const {
    float by_gate[8], by_up[8], y[8], dot = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Slopes at = function.slopes(inputs.gates[box].values[i], inputs.ups[box].values[i]);
      by_gate[i] = inputs.weight * g[i] * at.by_x;
      by_up[i] = inputs.weight * g[i] * at.by_up;
      y[i] = inputs.weight * at.value;
      dot = fmaf(g[i], at.value, dot);
    }
    const int64_t in_z = row * through.columns() + n;
    store_eight<T>(through.dz, in_z, by_gate);
    if (function.kGated) store_eight<T>(through.dz, in_z + through.shape_n, by_up);
    if (through.y) store_eight<T>(through.y, row * through.shape_n + n, y);
    return dot;
  }
};

}  // namespace

Status run_intermediate_grad(const IntermediateGradParams& params, const Gpu& gpu) {
  return with_half_type(params.gemm.x.dtype, [&](auto type) {
    const BackwardProblem<decltype(type)> problem{{params.gemm, gpu}, params.through};
    return launch_grouped("sm80 backward GEMM", problem, gpu);
  });
}

}  // namespace paddle_moe::sm80
