// The grouped GEMM on sm80: out = activation(x · w + bias). In training it also writes the
// pre-activation.
#pragma once

#include "kernels/common/fast_math.cuh"
#include "kernels/formats/dtypes.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/columns.cuh"
#include "kernels/gemm/sm80/grouped.cuh"

namespace paddle_moe::sm80 {

template <class Format, class Warp>
struct ForwardProblem : GroupedProblem<Format, Warp> {
  using T = typename Format::Element;
  using Scratch = Transposer<Warp>;
  using GroupedProblem<Format, Warp>::GroupedProblem;
  using GroupedProblem<Format, Warp>::gemm;

  __device__ __forceinline__ void finish(const Tile& tile, typename Warp::Accumulators& acc,
                                         Scratch& transposer) const {
    scale_columns<Format>(gemm, tile.expert, tile.n_tile * kBoxes + Warp::first_box(), acc);
    if (gemm.adds_bias(tile.expert)) {
      const bool is_float32 = kMayBeRouter && gemm.bias.dtype == DType::kFloat32;
      is_float32 ? add_bias_of<float>(tile, acc) : add_bias_of<T>(tile, acc);
    }
    if constexpr (std::is_same_v<Warp, Wide>) {
      if (is_plain()) {
        const int n = tile.n_tile * kBoxes * kLine;
        T* out = static_cast<T*>(gemm.out.data) + int64_t{tile.first_row} * gemm.shape_n + n;
        return transposer.store_plain(acc, out, gemm.shape_n, tile.rows, gemm.shape_n - n);
      }
    }
    const WeightBox boxes[] = {this->columns_of(tile, 0), this->columns_of(tile, 1)};
    const auto in_z = [&](int box) { return boxes[box].half * gemm.shape_n + boxes[box].first_n; };
    const auto exists = [&](int box) { return boxes[box].first_n < gemm.shape_n; };
    transposer.for_each_band(acc, tile.rows, [&](int band, Results& z) {
      if (Scratch::row(band) >= tile.rows) return;
      const int64_t row = gemm.out_row(tile.expert, tile.first_row + Scratch::row(band));
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        if (gemm.pre_activation && exists(box))
          store_eight<T>(gemm.pre_activation, row * gemm.columns() + in_z(box), z[box]);
      }
      if (!gemm.activation.is_identity()) activate(z);
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        if (exists(box) && boxes[box].half == 0) store_out(row, boxes[box].first_n, z[box]);
      }
    });
  }

 private:
  // Only the router's GEMM has a float32 bias or results, or rows that are not aligned.
  static constexpr bool kMayBeRouter = std::is_same_v<Format, AmpereFormat<T, Transposed>>;

  template <class Bias>
  __device__ __forceinline__ void add_bias_of(const Tile& tile,
                                              typename Warp::Accumulators& acc) const {
    constexpr int kUnused = (Warp::kMostRows - kMostRows<Format, Warp>) / Warp::kRowStep * 8;
    add_bias<Bias, kUnused>(gemm, gemm.matrix(tile.expert),
                            tile.n_tile * kBoxes + Warp::first_box(), acc,
                            Warp::first_column() + threadIdx.x % 32 / 4);
  }

  __device__ bool is_plain() const {
    return gemm.activation.is_identity() && !gemm.pre_activation && size_of(gemm.out.dtype) == 2 &&
           gemm.shape_n % 8 == 0;
  }

  // A gated activation leaves its result in the first box.
  __device__ __forceinline__ void activate(Results& z) const {
    with_activation<FastMath>(gemm.activation, [&](auto function) {
#pragma unroll
      for (int n = 0; n < 8 * (function.kGated ? 1 : kConsumerBoxes); ++n)
        z[n / 8][n % 8] = function.value(z[n / 8][n % 8], z[1][n % 8]);
    });
  }

  __device__ __forceinline__ void store_out(int64_t row, int n, const float (&values)[8]) const {
    const int64_t index = row * gemm.shape_n + n;
    if (kMayBeRouter && gemm.shape_n % 8 != 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (n + i < gemm.shape_n) store(gemm.out, index + i, values[i]);
      }
    } else if (kMayBeRouter && gemm.out.dtype == DType::kFloat32) {
      *reinterpret_cast<Pack<float, 8>*>(static_cast<float*>(gemm.out.data) + index) =
          reinterpret_cast<const Pack<float, 8>&>(values);
    } else {
      store_eight<T>(gemm.out.data, index, values);
    }
  }
};

template <class Format, class Warp>
Status launch_forward(const GemmParams& params, const Gpu& gpu) {
  return launch_grouped("sm80 grouped GEMM", ForwardProblem<Format, Warp>(params, gpu), gpu);
}

// With few rows, dequantising is most of the work, so the warps are narrow. Quantised rows need a
// second set of accumulators, for which only narrow warps have room.
template <class Format>
Status run_gemm(const GemmParams& params, const Gpu& gpu) {
  const DType dtype = Format::kQuantizesInput ? params.out.dtype : params.x.dtype;
  return with_half_type_for<Format>(dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (Format::kQuantizesInput) {
      return launch_forward<NarrowFormat<T, Format>, Narrow>(params, gpu);
    } else {
      if constexpr (Format::kBits < 16) {
        using OnNarrow = NarrowFormat<T, Format>;
        const bool varies = gpu.is_batch_invariant && OnNarrow::kMayScaleSteps;
        if (params.segments.mean_rows() <= kMostRows<OnNarrow, Narrow> && !varies)
          return launch_forward<OnNarrow, Narrow>(params, gpu);
      }
      return launch_forward<AmpereFormat<T, Format>, Wide>(params, gpu);
    }
  });
}

}  // namespace paddle_moe::sm80
