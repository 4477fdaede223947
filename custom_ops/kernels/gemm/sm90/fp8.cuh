// What only FP8 has: output that is quantised again, and tiles with their rows on wgmma's M side.
//
// With rows on N a thread needs a scale for every other sum, in each step, and that costs more than
// the products. With rows on M it needs eight in all. So an expert is cut into whole tiles of 128
// rows, 64 for each math group, and only a short rest has its rows on N.
#pragma once

#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"

namespace paddle_moe::sm90 {

// Where a tile's `block`-th 128 activations begin. A gated tile has one such block, and others two.
__device__ __forceinline__ int block_column(const GemmParams& p, const Tile& tile, int block) {
  return (tile.feature_tile * (is_gated(p.activation) ? 1 : 2) + block) * kScaleBlock;
}

// With rows on N. Both math groups take part: if gated, a block of a row has a line from each.
template <class T>
__device__ __forceinline__ void store_quantized(const GemmParams& p, Shared& shared,
                                                const Tile& tile, SlotCursor end) {
  const bool gated = is_gated(p.activation);
  const int lane = threadIdx.x % kBlockLanes, line = lane / 4;
  cutlass::arch::NamedBarrier::sync(kMathThreads, kAllMathBarrier);
#pragma unroll 1
  for (int block = 0; block < (gated ? 1 : 2); ++block) {
    const auto* lines = shared.slots[staging_slot(end, gated ? line : block)].out[gated ? 0 : line];
#pragma unroll
    for (int first = 0; first < kMostFp8RowsOnN; first += kMathThreads / kBlockLanes) {
      const int row = first + threadIdx.x / kBlockLanes;
      quantize_block(read_staged<T>(lines, row, lane % 4), p.quantized_out,
                     row < tile.rows ? tile.first_row + row : -1,
                     block_column(p, tile, block) + lane * kLaneValues, p.features);
    }
  }
  cutlass::arch::NamedBarrier::sync(kMathThreads, kAllMathBarrier);
}

// With rows on M, a product covers two boxes. Thread t of a warp holds, for each 8 features j:
//   sums[box / 2][32·(box % 2) + 4j + i], i < 4:  row 16·warp + t/4 + 8·(i/2),  feature 8j +
//   2·(t%4) + i%2
constexpr int kBoxSums = kLine / 2;
using SumsOnM = float[kWeightBoxes / 2][2 * kBoxSums];

__device__ __forceinline__ void multiply_step_on_m(uint32_t slot, int group, SumsOnM& sums) {
  const StepScales& scales = at_shared<Slot>(slot).scales;
  const float* mine = scales.rows + group * kLine + thread_feature();
  const float row_scales[] = {mine[0], mine[8]};
  const uint32_t rows = (slot + offsetof(Slot, rows) + group * kLine * kLineBytes) / 16;
#pragma unroll
  for (int product = 0; product < kWeightBoxes / 2; ++product) {
    // Before the wgmma, after which another warp may free the slot.
    const float box_scales[] = {scales.weights[2 * product][0], scales.weights[2 * product + 1][0]};
    const uint32_t boxes = (slot + 2 * product * kWeightBoxBytes) / 16;
    float part[2 * kBoxSums];
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      issue<Fp8Instruction<2 * kLine>>(describe(rows + k * kAlongLine),
                                       describe(boxes + k * kAlongLine), part, k > 0,
                                       std::make_index_sequence<2 * kBoxSums>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_sums(part);
#pragma unroll
    for (int i = 0; i < 2 * kBoxSums; ++i) {
      sums[product][i] =
          fmaf(part[i], row_scales[i / 2 % 2] * box_scales[i / kBoxSums], sums[product][i]);
    }
    fence_sums(sums[product]);  // or the next product begins first, in more registers
  }
}

template <class T>
__device__ __forceinline__ void add_bias_on_m(const GemmParams& p, const Tile& tile,
                                              SumsOnM& sums) {
  const T* bias = static_cast<const T*>(p.bias.data) + tile.expert * p.columns();
#pragma unroll
  for (int index = 0; index < kWeightBoxes; ++index) {
    const WeightBox box = weight_box(is_gated(p.activation), tile.feature_tile, index);
    const int first = box.first_feature + threadIdx.x % 4 * 2;
#pragma unroll
    for (int n = 0; n < kBoxSums / 2; ++n) {
      const int feature = first + n / 2 * 8 + n % 2;
      const float value = feature < p.features ? float(bias[box.half * p.features + feature]) : 0.f;
      float* both_rows = sums[index / 2] + index % 2 * kBoxSums + n / 2 * 4 + n % 2;
      both_rows[0] += value, both_rows[2] += value;
    }
  }
}

// Writes box b's activations to the 64 lines from out[64·b]. If gated, only even boxes have any.
template <class T>
__device__ __forceinline__ void stage_on_m(Activation activation, const SumsOnM& sums,
                                           uint8_t (*out)[kLineBytes]) {
  const unsigned lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
  with_activation(activation, [&](auto constant) {
    constexpr Activation kActivation = decltype(constant)::value;
#pragma unroll
    for (int box = 0; box < kWeightBoxes; box += is_gated(kActivation) ? 2 : 1) {
#pragma unroll
      for (int j = 0; j < kLine / 8; j += 2) {
        const float *gate = sums[box / 2] + box % 2 * kBoxSums + 4 * j,
                    *up = sums[box / 2] + kBoxSums + 4 * j;
        const auto two = [&](int i) {
          return pack<T>(activate<kActivation, FastMath>(gate[i], up[i]),
                         activate<kActivation, FastMath>(gate[i + 1], up[i + 1]));
        };
        auto* chunks = reinterpret_cast<cute::uint128_t*>(out[box * kLine + row]);
        cute::SM90_U32x4_STSM_N::copy(two(0), two(2), two(4), two(6),
                                      chunks[(j + lane / 16) ^ lane % 8]);
      }
    }
  });
}

// A warp quantises the 16 rows that it has staged.
template <class T>
__device__ __forceinline__ void store_quantized_on_m(const GemmParams& p, const Tile& tile,
                                                     int group, const uint8_t (*out)[kLineBytes]) {
  const int lane = threadIdx.x % kBlockLanes;
  __syncwarp();
#pragma unroll 1
  for (int block = 0; block < (is_gated(p.activation) ? 1 : 2); ++block) {
    const auto* lines = out + (2 * block + lane / 4 * p.halves()) * kLine;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = threadIdx.x / 32 % 4 * 16 + pass * 4 + threadIdx.x % 32 / kBlockLanes;
      const int in_tile = group * kLine + row;
      quantize_block(read_staged<T>(lines, row, lane % 4), p.quantized_out,
                     in_tile < tile.rows ? tile.first_row + in_tile : -1,
                     block_column(p, tile, block) + lane * kLaneValues, p.features);
    }
  }
}

template <class T>
__device__ __forceinline__ void run_tile_with_rows_on_m(const KernelParams& p, Shared& shared,
                                                        const Tile& tile, int group,
                                                        SlotCursor& cursor) {
  SumsOnM sums = {};
  walk_depth<true>(shared, group, cursor, p.depth_steps,
                   [&](uint32_t slot, int) { multiply_step_on_m(slot, group, sums); });
  end_tile<true>(shared, group, cursor, p.depth_steps, sums);
  auto* out = shared.slots[staging_slot(cursor, group)].out[0];
  if (p.gemm.bias.data) add_bias_on_m<T>(p.gemm, tile, sums);
  stage_on_m<T>(p.gemm.activation, sums, out);
  if (p.gemm.quantized_out.values) store_quantized_on_m<T>(p.gemm, tile, group, out);
}

}  // namespace paddle_moe::sm90
