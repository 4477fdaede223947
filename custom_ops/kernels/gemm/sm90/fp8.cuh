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
  return (tile.n_tile * (is_gated(p.activation) ? 1 : 2) + block) * kScaleBlock;
}

// With rows on N. Both math groups take part: if gated, a block of a row has a line from each.
template <class T>
__device__ __forceinline__ void store_quantized(const GemmParams& p, Shared& shared,
                                                const Tile& tile, StageCursor end) {
  const bool gated = is_gated(p.activation);
  const int lane = threadIdx.x % kBlockLanes, line = lane / 4;
  cutlass::arch::NamedBarrier::sync(kConsumerThreads, kConsumersBarrier);
#pragma unroll 1
  for (int block = 0; block < (gated ? 1 : 2); ++block) {
    const auto* lines =
        shared.stages[output_stage(end, gated ? line : block)].out[gated ? 0 : line];
#pragma unroll
    for (int first = 0; first < kMostFp8RowsOnN; first += kConsumerThreads / kBlockLanes) {
      const int row = first + threadIdx.x / kBlockLanes;
      quantize_block(read_from_shared<T>(lines, row, lane % 4), p.quantized_out,
                     row < tile.rows ? tile.first_row + row : -1,
                     block_column(p, tile, block) + lane * kLaneValues, p.shape_n);
    }
  }
  cutlass::arch::NamedBarrier::sync(kConsumerThreads, kConsumersBarrier);
}

// With rows on M, a product covers two boxes. Thread t of a warp holds, for each 8 features j:
//   sums[box / 2][32·(box % 2) + 4j + i], i < 4:  row 16·warp + t/4 + 8·(i/2),  feature 8j +
//   2·(t%4) + i%2
constexpr int kBoxAcc = kLine / 2;
using AccumulatorsOnM = float[kWeightBoxes / 2][2 * kBoxAcc];

__device__ __forceinline__ void multiply_step_on_m(uint32_t stage, int group,
                                                   AccumulatorsOnM& acc) {
  const StepScales& scales = at_shared<Stage>(stage).scales;
  const float* mine = scales.rows + group * kLine + accumulator_row();
  const float row_scales[] = {mine[0], mine[8]};
  const uint32_t rows = (stage + offsetof(Stage, rows) + group * kLine * kLineBytes) / 16;
#pragma unroll
  for (int product = 0; product < kWeightBoxes / 2; ++product) {
    // Before the wgmma, after which another warp may free the slot.
    const float box_scales[] = {scales.weights[2 * product][0], scales.weights[2 * product + 1][0]};
    const uint32_t boxes = (stage + 2 * product * kBoxBytes) / 16;
    float part[2 * kBoxAcc];
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      issue<Fp8Instruction<2 * kLine>>(describe(rows + k * kAlongLine),
                                       describe(boxes + k * kAlongLine), part, k > 0,
                                       std::make_index_sequence<2 * kBoxAcc>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_accumulators(part);
#pragma unroll
    for (int i = 0; i < 2 * kBoxAcc; ++i) {
      acc[product][i] =
          fmaf(part[i], row_scales[i / 2 % 2] * box_scales[i / kBoxAcc], acc[product][i]);
    }
    fence_accumulators(acc[product]);  // or the next product begins first, in more registers
  }
}

template <class T>
__device__ __forceinline__ void add_bias_on_m(const GemmParams& p, const Tile& tile,
                                              AccumulatorsOnM& acc) {
  const T* bias = static_cast<const T*>(p.bias.data) + tile.expert * p.columns();
#pragma unroll
  for (int index = 0; index < kWeightBoxes; ++index) {
    const WeightBox box = weight_box(is_gated(p.activation), tile.n_tile, index);
    const int first = box.first_n + threadIdx.x % 4 * 2;
#pragma unroll
    for (int n = 0; n < kBoxAcc / 2; ++n) {
      const int column = first + n / 2 * 8 + n % 2;
      const float value = column < p.shape_n ? float(bias[box.half * p.shape_n + column]) : 0.f;
      float* both_rows = acc[index / 2] + index % 2 * kBoxAcc + n / 2 * 4 + n % 2;
      both_rows[0] += value, both_rows[2] += value;
    }
  }
}

// Writes box b's activations to the 64 lines from out[64·b]. If gated, only even boxes have any.
template <class T>
__device__ __forceinline__ void store_to_shared_on_m(Activation activation,
                                                     const AccumulatorsOnM& acc,
                                                     uint8_t (*out)[kLineBytes]) {
  const unsigned lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
  with_activation(activation, [&](auto constant) {
    constexpr Activation kActivation = decltype(constant)::value;
#pragma unroll
    for (int box = 0; box < kWeightBoxes; box += is_gated(kActivation) ? 2 : 1) {
#pragma unroll
      for (int j = 0; j < kLine / 8; j += 2) {
        const float *gate = acc[box / 2] + box % 2 * kBoxAcc + 4 * j,
                    *up = acc[box / 2] + kBoxAcc + 4 * j;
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
      quantize_block(read_from_shared<T>(lines, row, lane % 4), p.quantized_out,
                     in_tile < tile.rows ? tile.first_row + in_tile : -1,
                     block_column(p, tile, block) + lane * kLaneValues, p.shape_n);
    }
  }
}

template <class T>
__device__ __forceinline__ void run_tile_with_rows_on_m(const KernelParams& p, Shared& shared,
                                                        const Tile& tile, int group,
                                                        StageCursor& cursor) {
  AccumulatorsOnM acc = {};
  mainloop<true>(shared, group, cursor, p.k_steps,
                 [&](uint32_t stage, int) { multiply_step_on_m(stage, group, acc); });
  end_tile<true>(shared, group, cursor, p.k_steps, acc);
  auto* out = shared.stages[output_stage(cursor, group)].out[0];
  if (p.gemm.bias.data) add_bias_on_m<T>(p.gemm, tile, acc);
  store_to_shared_on_m<T>(p.gemm.activation, acc, out);
  if (p.gemm.quantized_out.values) store_quantized_on_m<T>(p.gemm, tile, group, out);
}

}  // namespace paddle_moe::sm90
