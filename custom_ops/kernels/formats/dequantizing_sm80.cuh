// The sm80 side of the formats in fragment order. A step's weights are adjacent bytes, and each
// thread dequantises its own in registers.
#pragma once

#include "kernels/formats/fragments.cuh"
#include "kernels/formats/sm80.cuh"

namespace paddle_moe::sm80 {

template <class T, class F, int kStepInputs>
struct Dequantizing {
  using Element = T;
  using Fragments = paddle_moe::Fragments<T, F>;
  using Order = typename F::Order;
  static constexpr int kStepK = kStepInputs, kLines = kStepK / kLine;
  static constexpr int kValueBytes = kLines * kBoxes * Order::kBoxBytes;
  static constexpr int kScaleRowBytes = Order::kRowScales * sizeof(typename F::Scale);
  static constexpr int kScaleBytes =
      (F::kGroupK ? ceil_div(kStepK, Order::kScaleRowK) : 1) * kScaleRowBytes;
  static constexpr int kWeightBytes = kValueBytes + kScaleBytes;
  static constexpr bool kQuantizesInput = false;
  // Then a tile's rows decide where a scale is applied, and so how the results are rounded.
  static constexpr bool kMayScaleSteps = !Fragments::kHasOneScale && kLines == 2;

  class WeightCopy {
    static constexpr int kPassBytes = kThreads * kChunkBytes;
    static_assert(kValueBytes % kPassBytes == 0 && kScaleBytes <= kPassBytes);

   public:
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile)
        : k_(tile.first_k), end_k_(tile.end_k) {
      const Order order{tile.shape};
      const int64_t in_stack = int64_t{tile.expert} * order.tiles() + tile.n_tile;
      values_ = static_cast<const char*>(tile.weights.values) + in_stack * order.tile_bytes() +
                threadIdx.x * kChunkBytes;
      scales_ = static_cast<const char*>(tile.weights.scales) +
                in_stack * order.scale_rows() * kScaleRowBytes + threadIdx.x * kChunkBytes;
    }

    __device__ __forceinline__ void load(uint32_t stage) {
      const int bytes = k_ < end_k_ ? kChunkBytes : 0;
      stage += threadIdx.x * kChunkBytes;
#pragma unroll
      for (int at = 0; at < kValueBytes; at += kPassBytes)
        copy_chunk(stage + at, values_ + at, k_, kValueBytes / kStepK, bytes);
      if (threadIdx.x < kScaleBytes / kChunkBytes) {
        copy_chunk(stage + kValueBytes, scales_, F::kGroupK ? k_ / Order::kScaleRowK : 0,
                   kScaleRowBytes, bytes);
      }
      k_ += kStepK;
    }

   private:
    const char *values_, *scales_;
    unsigned k_, end_k_;
  };

  // A scale that does not change multiplies the accumulators, after the last step. One that does
  // multiplies the weights, or with few rows each step's results, which are then fewer.
  template <class Warp, int kGroups>
  class Mma {
    static constexpr bool kScalesSteps = kMayScaleSteps && kGroups <= 2;
    static constexpr bool kScalesWeights = !Fragments::kHasOneScale && !kScalesSteps;

   public:
    static constexpr int kPhases = kLines * kLinePhases;

    // Narrow warps may have only 128 registers, and wide codes take many.
    static constexpr bool kReadsAhead = kGroups <= (std::is_same_v<Warp, Narrow> ? 2
                                                    : F::kBits > 8               ? 6
                                                                                 : 8);

    // All of a line is read at once, since a thread's words lie side by side.
    __device__ __forceinline__ void read(uint32_t stage, int phase) {
      if (phase % kLinePhases > 0) return;
#pragma unroll
      for (int f = 0; f < Warp::kFragments; ++f) {
        next_[f].words.read(source(stage, f), phase / kLinePhases, box(f));
        for (int i = 0; !Fragments::kHasOneScale && phase == 0 && i < 2; ++i)
          next_[f].scales[i] = Fragments::step_scale(source(stage, f), box(f), i);
      }
    }

    template <class Accumulators>
    __device__ __forceinline__ void multiply(int phase, const uint32_t* rows, Accumulators& acc) {
#pragma unroll
      for (int f = 0; f < Warp::kFragments; ++f) {
        if (phase % kLinePhases == 0) current_[f] = next_[f];
        const auto& [words, scales] = current_[f];
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = words.pair(phase % kLinePhases * 4 + i);
          if (kScalesWeights)
            weights[i] = Pairs<T>::times(weights[i], pack<T>(scales[i % 2], scales[i % 2]));
        }
        for (int i = 0; phase == 0 && i < 4 * kGroups; ++i) parts_[f][i] = 0.f;
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          warp_mma<T>((kScalesSteps ? parts_[f] : acc[f]) + 4 * group, weights, rows + 2 * group);
        for (int i = 0; kScalesSteps && phase == kPhases - 1 && i < 4 * kGroups; ++i)
          acc[f][i] = fmaf(parts_[f][i], scales[i / 2 % 2], acc[f][i]);
      }
    }

    template <class Accumulators>
    __device__ __forceinline__ void finish(uint32_t stage, Accumulators& acc) const {
#pragma unroll
      for (int f = 0; Fragments::kHasOneScale && f < Warp::kFragments; ++f) {
#pragma unroll
        for (int i = 0; i < 4 * kGroups; ++i)
          acc[f][i] *= Fragments::step_scale(source(stage, f), box(f), i / 2 % 2);
      }
    }

   private:
    __device__ static int box(int f) { return Warp::first_box() + f % 2; }
    // A format with variants fills its stages as the finest of them would.
    __device__ static FragmentSource source(uint32_t stage, int f) {
      return {stage,
              stage + kValueBytes,
              (Warp::first_column() / 16 + f / 2) * 32 + threadIdx.x % 32,
              {kSliceK, true}};
    }

    struct {
      Fragments words;
      float scales[2];
    } current_[Warp::kFragments], next_[Warp::kFragments];
    float parts_[Warp::kFragments][4 * kGroups];
  };
};

template <class T, class F, int kStepK>
struct AmpereFormat : Dequantizing<T, F, kStepK> {};

}  // namespace paddle_moe::sm80
