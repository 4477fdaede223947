// A math group's products in one depth step, in each format.
#pragma once

#include "kernels/arch/sm90/wgmma.cuh"
#include "kernels/formats/dequantize.cuh"
#include "kernels/gemm/sm90/operands.cuh"

namespace paddle_moe::sm90 {

// A step's operands, as addresses in shared memory.
struct Step {
  uint32_t boxes;       // [line][box], as WeightLoader leaves them
  uint32_t rows;        // [line][row]
  uint32_t line_bytes;  // from one line's rows to the next's
  uint32_t scales;      // StepScales
};

template <class T>
__device__ __forceinline__ const T& at_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// In the integer formats: the scales of the thread's two features in each product, for weights as
// Widener makes them.
template <class T>
__device__ __forceinline__ void read_weight_scales(const Step& step, int group,
                                                   float (&scales)[kConsumerBoxes][2]) {
  const float* mine =
      at_shared<StepScales>(step.scales).weights[group * kConsumerBoxes] + accumulator_row();
#pragma unroll
  for (int i = 0; i < 2 * kConsumerBoxes; ++i)
    scales[i / 2][i % 2] = mine[i / 2 * kLine + i % 2 * 8] / Dequantizer<T>::kUnit;
}

// A tile calls begin(), and issue_step() for each step. A warp is done with the step's slot once
// its wgmma have ended. A step has kLines lines, which share their scales.
//
// A tile's first wgmma ignores its sums. Even so, CUDA 12's ptxas serialises every wgmma if they
// have no value. So the grouped GEMM keeps its sums from tile to tile, and decode clears its few.
template <class T, Format kFormat, int kWidth, int kBoxes, int kLines, bool kTransB = false>
class StepMath {
  static_assert(kFormat == Format::kUnquantized || kLines * line_k(kFormat) <= kScaleBlock);
  static constexpr int kUsed = kWidth / 2;  // of the sums
  using Indices = std::make_index_sequence<kUsed>;

 public:
  // FP8 adds to its sums. It clears the unused ones too, or they hold registers between tiles.
  template <int kAcc>
  __device__ __forceinline__ static void begin(float (&acc)[kConsumerBoxes][kAcc]) {
    if constexpr (kFormat == Format::kFp8) clear_accumulators<kAcc>(acc);
  }

  template <class Accumulators>
  __device__ __forceinline__ static void issue_step(const Step& step, int group, bool first,
                                                    bool last, Accumulators& acc) {
    if constexpr (kFormat == Format::kUnquantized) {
      unquantized(step, group, first, acc);
    } else if constexpr (kFormat == Format::kFp8) {
      fp8(step, group, acc);
    } else {
      integers(step, group, first, last, acc);
    }
  }

 private:
  __device__ __forceinline__ static uint32_t box(const Step& step, int index, int line) {
    return step.boxes + (line * kBoxes + index) * box_bytes(kFormat);
  }

  template <class Accumulators>
  __device__ __forceinline__ static void unquantized(const Step& step, int group, bool first,
                                                     Accumulators& acc) {
    using Mma = Instruction<T, kWidth, kTransB ? gmma::Major::K : gmma::Major::MN>;
    constexpr int kAlongBox = kTransB ? kAlongLine : kLineBytes;  // MN-major: across 16 lines
    const uint32_t weights = box(step, group * kConsumerBoxes, 0) / 16;
    cute::warpgroup_arrive();
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const uint32_t rows = (step.rows + line * step.line_bytes) / 16;
#pragma unroll
      for (int k = 0; k < kLine / 16; ++k) {
#pragma unroll
        for (int product = 0; product < kConsumerBoxes; ++product) {
          issue<Mma>(describe(weights + (line * kBoxes + product) * kBoxBytes / 16 + k * kAlongBox),
                     describe(rows + k * kAlongLine), acc[product], line > 0 || k > 0 || !first,
                     Indices{});
        }
      }
    }
    cute::warpgroup_commit_batch();
  }

  // FP8's wgmma sums with few bits, and each step has scales of its own. So a step's sums are made
  // apart and then added.
  template <class Accumulators>
  __device__ __forceinline__ static void fp8(const Step& step, int group, Accumulators& acc) {
    // Before the wgmma, after which another warp may free the slot.
    const StepScales& scales = at_shared<StepScales>(step.scales);
    float2 row_scales[kWidth / 8];
    float weight_scales[kConsumerBoxes];
#pragma unroll
    for (int i = 0; i < kConsumerBoxes; ++i)
      weight_scales[i] = scales.weights[group * kConsumerBoxes + i][0];
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      row_scales[j] = reinterpret_cast<const float2*>(scales.rows)[4 * j + threadIdx.x % 4];
    }
    constexpr int kAtOnce =
        kWidth <= 48 ? kConsumerBoxes : 1;  // as many as there are registers for
#pragma unroll
    for (int first = 0; first < kConsumerBoxes; first += kAtOnce) {
      float parts[kAtOnce][kUsed];
      cute::warpgroup_arrive();
#pragma unroll
      for (int n = 0; n < 4 * kAtOnce; ++n) {
        const int k = n / kAtOnce, index = group * kConsumerBoxes + first + n % kAtOnce;
        issue<Fp8Instruction<kWidth>>(describe(box(step, index, 0) / 16 + k * kAlongLine),
                                      describe(step.rows / 16 + k * kAlongLine), parts[n % kAtOnce],
                                      k > 0, Indices{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
#pragma unroll
      for (int product = first; product < first + kAtOnce; ++product) {
        fence_accumulators(parts[product - first]);
#pragma unroll
        for (int i = 0; i < kUsed; ++i) {
          const float scale =
              (i % 2 ? row_scales[i / 4].y : row_scales[i / 4].x) * weight_scales[product];
          acc[product][i] = fmaf(parts[product - first][i], scale, acc[product][i]);
        }
        fence_accumulators<kUsed>(
            acc[product]);  // or the next product begins first, in more registers
      }
    }
  }

  // int4 is scaled as it is widened; int8, whose scale is the same in every step, after the last.
  template <class Accumulators>
  __device__ __forceinline__ static void integers(const Step& step, int group, bool first,
                                                  bool last, Accumulators& acc) {
    float scales[kConsumerBoxes][2];
    read_weight_scales<T>(step, group, scales);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const uint32_t rows = (step.rows + line * step.line_bytes) / 16;
#pragma unroll
      for (int product = 0; product < kConsumerBoxes; ++product) {
        IntegerBox<T, kFormat> integers;
        integers.read(&at_shared<uint4>(box(step, group * kConsumerBoxes + product, line)));
        uint32_t weights[4][4];
#pragma unroll
        for (int pair = 0; pair < 16; ++pair) {
          const float scale = scales[product][pair % 2];
          uint32_t& converted = weights[pair / 4][pair % 4];
          converted = integers.pair(pair);
          if (kFormat == Format::kInt4)
            converted = Dequantizer<T>::times(converted, pack<T>(scale, scale));
          cute::warpgroup_fence_operand(converted);
        }
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          issue<FromRegisters<T, kWidth>>(weights[k], describe(rows + k * kAlongLine), acc[product],
                                          line > 0 || k > 0 || !first, Indices{});
        }
        cute::warpgroup_commit_batch();
      }
    }
    if (kFormat == Format::kInt4) return;
    cute::warpgroup_wait<0>();
    if (!last) return;
#pragma unroll
    for (int product = 0; product < kConsumerBoxes; ++product) {
      fence_accumulators<kUsed>(acc[product]);
#pragma unroll
      for (int i = 0; i < kUsed; ++i) acc[product][i] *= scales[product][i / 2 % 2];
    }
  }
};

}  // namespace paddle_moe::sm90
