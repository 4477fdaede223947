// Unquantised weights on sm80: ldmatrix reads them as they are stored, transposed or not.
#pragma once

#include "kernels/formats/sm80.cuh"
#include "kernels/formats/unquantized/format.h"

namespace paddle_moe::sm80 {

// Copies weights [E,K,N].
class NMajorWeightCopy {
  using Copy = MnMajorCopy<kBoxes>;

 public:
  __device__ __forceinline__ explicit NMajorWeightCopy(const WeightTile& tile)
      : row_bytes_(tile.shape.columns() * kElementBytes) {
    const auto [first_n, half] = tile.box(Copy::box());
    const int n = first_n + Copy::column(), k = tile.first_k + Copy::k(0);
    next_ = static_cast<const char*>(tile.weights.values) +
            (int64_t{tile.expert} * tile.shape.shape_k + k) * row_bytes_ +
            (half * tile.shape.shape_n + n) * kElementBytes;
    k_left_ = n < tile.shape.shape_n ? tile.end_k - k : 0;
  }

  __device__ __forceinline__ void load(uint32_t boxes) {
    Copy::load(boxes, next_, row_bytes_, [&](int pass) {
      return SourceRow{pass * Copy::kPassLines, pass * Copy::kPassLines < k_left_};
    });
    next_ += int64_t{kLine} * row_bytes_, k_left_ -= kLine;
  }

 private:
  const char* next_;
  int row_bytes_, k_left_;
};

template <class T, bool kKMajor>
struct UnquantizedFormat {
  using Element = T;
  static constexpr int kStepK = kLine, kLines = 1;
  static constexpr int kWeightBytes = kBoxes * kBoxBytes;
  static constexpr bool kQuantizesInput = false;

  using WeightCopy = std::conditional_t<kKMajor, KMajorWeightCopy<kElementBytes>, NMajorWeightCopy>;

  template <class Warp, int kGroups>
  struct Mma {
    static constexpr int kPhases = kLinePhases;
    static constexpr bool kReadsAhead = true;

    uint32_t fragments[2][Warp::kFragments][4];

    __device__ __forceinline__ void read(uint32_t stage, int phase) {
      read_fragments<kKMajor, Warp>(stage, phase, fragments[phase % 2]);
    }

    template <class Accumulators>
    __device__ __forceinline__ void multiply(int phase, const uint32_t* rows, Accumulators& acc) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
#pragma unroll
        for (int f = 0; f < Warp::kFragments; ++f)
          warp_mma<T>(acc[f] + 4 * group, fragments[phase % 2][f], rows + 2 * group);
      }
    }

    template <class Accumulators>
    __device__ __forceinline__ void finish(uint32_t /*stage*/, Accumulators&) const {}
  };
};

template <class T>
struct AmpereFormat<T, Unquantized> : UnquantizedFormat<T, false> {};

template <class T>
struct AmpereFormat<T, Transposed> : UnquantizedFormat<T, true> {};

}  // namespace paddle_moe::sm80
