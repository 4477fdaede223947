// A math group's walk along the depth of one task. It frees each slot but the last.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "kernels/arch/sm80/mma.cuh"
#include "kernels/decode/sm90/shared.cuh"
#include "kernels/gemm/sm90/step_math.cuh"

namespace paddle_moe::sm90::decode {

using Accumulators = float[kConsumerBoxes][kMostBatchRows / 2];

__device__ __forceinline__ void release_stage(Shared& shared, int stage) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
}

template <class T, Variant kVariant>
struct Mainloop {
  static constexpr Format kFormat = format_of(kVariant);

  const ExpertsParams& p;
  const Memory& memory;
  PipelineState& pipeline;
  int group, steps;

  __device__ __forceinline__ bool has_arrived() const {
    return has_passed(memory.shared.full[pipeline.index], pipeline.parity) &
           has_passed(memory.shared.gathered[pipeline.index], pipeline.parity);
  }

  __device__ __forceinline__ Step await_step(bool arrived = false) const {
    using Layout = StageLayout<kVariant>;
    const uint32_t stage =
        cute::cast_smem_ptr_to_uint(memory.pipeline) + pipeline.index * p.stage_bytes;
    if (!arrived) {
      wait(memory.shared.full[pipeline.index], pipeline.parity);
      wait(memory.shared.gathered[pipeline.index], pipeline.parity);
    }
    return {stage, stage + Layout::kRows, uint32_t(Layout::line_bytes(p)),
            stage + Layout::scales(p)};
  }

  template <int kWidth>
  __device__ __forceinline__ void with_wgmma(Accumulators& acc) const {
    using Math = StepMath<T, kFormat, kWidth, tile_boxes(kVariant), step_lines(kVariant)>;
    // A narrow product is mostly latency, which the next step's may overlap if they need no
    // registers.
    constexpr int kUnfinished = kVariant == Variant::kNarrow;
    Math::begin(acc);
    clear_accumulators<kWidth / 2>(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline.advance()) {
      Math::issue_step(await_step(), group, step == 0, step == steps - 1, acc);
      cute::warpgroup_wait<kUnfinished>();
      if (kUnfinished ? step > 0 : step < steps - 1) {
        release_stage(memory.shared, kUnfinished ? pipeline.previous() : pipeline.index);
      }
    }
    cute::warpgroup_wait<0>();
    for (auto& product : acc) fence_accumulators<kWidth / 2>(product);
  }

  // With few rows, widening integers is all the work, and wgmma would hold it up. Each warp goes
  // its own way with mma.sync, and reads a line's weights while it widens the line before.
  template <int kWidth>
  __device__ __forceinline__ void with_mma(Accumulators& acc) const {
    static_assert(step_lines(kVariant) == 2);
    constexpr int kUsed = kWidth / 2;
    Boxes lines[2];
    Step operands = await_step();
    read_boxes(operands, 0, lines[0]);
    clear_accumulators<kUsed>(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Step current = operands;
      float scales[kConsumerBoxes][2], parts[kConsumerBoxes][kUsed] = {};
      uint32_t rows[kWidth / 8][8];
      read_rows(current, 0, rows);
      read_boxes(current, 1, lines[1]);
      read_weight_scales<T>(current, group, scales);
      const int stage = pipeline.index;
      const bool is_last = step == steps - 1;
      if (!is_last) pipeline.advance();  // the last step is read again, for nothing
      const bool arrived = has_arrived();
      multiply_line(lines[0], rows, parts);
      read_rows(current, 1, rows);
      __syncwarp();
      if (!is_last && threadIdx.x % 32 == 0) memory.shared.empty[stage].arrive();
      operands = await_step(arrived);
      read_boxes(operands, 0, lines[0]);
      multiply_line(lines[1], rows, parts);
#pragma unroll
      for (int n = 0; n < kConsumerBoxes * kUsed; ++n) {
        const int product = n / kUsed, i = n % kUsed;
        acc[product][i] = fmaf(parts[product][i], scales[product][i / 2 % 2], acc[product][i]);
      }
    }
    pipeline.advance();
  }

 private:
  using Boxes = IntegerBox<T, kFormat>[kConsumerBoxes];

  __device__ __forceinline__ void read_boxes(const Step& step, int line, Boxes& boxes) const {
#pragma unroll
    for (int product = 0; product < kConsumerBoxes; ++product) {
      const int index = line * tile_boxes(kVariant) + group * kConsumerBoxes + product;
      boxes[product].read(&at_shared<uint4>(step.boxes + index * box_bytes(kFormat)));
    }
  }

  template <int kEights>
  __device__ __forceinline__ static void read_rows(const Step& step, int line,
                                                   uint32_t (&rows)[kEights][8]) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < 2 * kEights; ++n) {
      const uint32_t address = step.rows + line * step.line_bytes +
                               (n / 2 * 8 + lane % 8) * kLineBytes +
                               16 * ((n % 2 * 4 + lane / 8) ^ lane % 8);
      uint32_t* four = rows[n / 2] + n % 2 * 4;
      cute::SM75_U32x4_LDSM_N::copy(at_shared<cute::uint128_t>(address), four[0], four[1], four[2],
                                    four[3]);
    }
  }

  template <int kEights>
  __device__ __forceinline__ static void multiply_line(
      const Boxes& boxes, const uint32_t (&rows)[kEights][8],
      float (&parts)[kConsumerBoxes][4 * kEights]) {
    using Mma = WarpMma<T>;
#pragma unroll
    for (int n = 0; n < 4 * kConsumerBoxes; ++n) {
      const int k = n / kConsumerBoxes, product = n % kConsumerBoxes;
      uint32_t w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = boxes[product].pair(4 * k + i);
#pragma unroll
      for (int j = 0; j < kEights; ++j) {
        float* d = parts[product] + 4 * j;
        Mma::fma(d[0], d[1], d[2], d[3], w[0], w[1], w[2], w[3], rows[j][2 * k], rows[j][2 * k + 1],
                 d[0], d[1], d[2], d[3]);
      }
    }
  }
};

template <class T, Variant kVariant>
__device__ __forceinline__ void multiply(const ExpertsParams& p, const Memory& memory,
                                         const Task& task, int group, PipelineState& pipeline,
                                         Accumulators& acc) {
  const int rows = uniform(task.rows), steps = uniform(task.end_step - task.first_step);
  __builtin_assume(steps > 0);
  const Mainloop<T, kVariant> mainloop{p, memory, pipeline, group, steps};
  constexpr int kMostMmaRows = uses_weight_map(format_of(kVariant)) ? 0 : 16;
  if constexpr (kMostMmaRows > 0) {
    if (rows <= kMostMmaRows) {
      return with_mma_n<8, 8, kMostMmaRows>(
          rows, [&](auto width) { mainloop.template with_mma<decltype(width)::value>(acc); });
    }
  }
  with_mma_n<kRowStep, kMostMmaRows + kRowStep, kMostBatchRows>(
      rows, [&](auto width) { mainloop.template with_wgmma<decltype(width)::value>(acc); });
}

}  // namespace paddle_moe::sm90::decode
